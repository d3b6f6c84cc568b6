"""What is known of the order of modules that share a parent, from their names alone.

A row of CONVENTIONS must hold in every architecture of transformers that it applies to, unless the
shapes there contradict it. The rows were held against 584 architectures of transformers 5.27.
Many plausible ones fail: Llama makes its projections in the order q, k, v, and CLIP in k, v, q.
"""

from functools import lru_cache
from typing import NamedTuple

from kfac_cli.sources.layouts.naming.modules import Module


class Convention(NamedTuple):
    """An order of sibling modules. It applies only where all of them are present."""

    order: str  # their keys, with spaces between
    parent: str = ""  # the key that their parent must have
    near: str = ""  # keys that must each be a child of their parent, or of a module above it
    unless_near: str = ""  # keys of which none may be

    def applies_to(self, module: Module) -> bool:
        """Return whether `module`, which has all the keys of `order`, lies where this holds."""
        if self.parent and self.parent != module.key:
            return False
        if any(module.is_near(key) for key in self.unless_near.split()):
            return False
        return all(module.is_near(key) for key in self.near.split())


CONVENTIONS = (
    # MobileBERT's own norm layer makes its bias first.
    Convention("weight bias", unless_near="mobilebert bottleneck embedding_transformation"),
    Convention("lora_A lora_B"),
    # Llama and its kin.
    Convention("model lm_head"),
    Convention("embed_tokens layers", unless_near="patcher"),
    Convention("embed_tokens layers norm", parent="model"),
    Convention(
        "q_proj k_proj v_proj o_proj", parent="self_attn", near="input_layernorm embed_tokens"
    ),
    Convention("q_proj k_proj v_proj o_proj", parent="self_attn", near="base_model mlp"),
    Convention("q_norm k_norm"),
    Convention("gate_proj up_proj"),
    Convention("input_layernorm post_attention_layernorm", near="embed_tokens"),
    Convention("post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm"),
    # GPT-2 and GPT-NeoX.
    Convention("wte wpe"),
    Convention("ln_1 ln_2"),
    Convention("ln_1 attn ln_2 mlp", near="wte wpe"),
    Convention("gpt_neox embed_out"),
    Convention("embed_in layers final_layer_norm"),
    Convention("input_layernorm post_attention_layernorm attention mlp", near="embed_in"),
    # BERT and ViT.
    Convention("embeddings encoder"),
    Convention("word_embeddings position_embeddings"),
    Convention("query key value"),
    Convention("self output"),
    Convention("dense LayerNorm", parent="output"),
    Convention("dense LayerNorm", parent="transform"),
    Convention("bert cls"),
    Convention("embeddings encoder pooler", unless_near="emb_ln"),
    Convention("attention output"),
    Convention("attention intermediate output"),
    Convention("layernorm_before layernorm_after"),
    Convention("norm1 norm2"),
    Convention("layer_norm1 layer_norm2"),
    Convention("fc1 fc2"),
    # Dinov2 and ConvNeXt.
    Convention("norm1 attention layer_scale1 norm2 mlp layer_scale2"),
    Convention("embeddings encoder layernorm"),
    Convention("patch_embeddings layernorm"),
    Convention("dwconv layernorm pwconv1 pwconv2"),
    Convention("downsampling_layer layers"),
    # T5, BART and Whisper.
    Convention("encoder decoder"),
    Convention("q k v o"),
    Convention("wi_0 wi_1"),
    Convention("k_proj v_proj q_proj out_proj", near="self_attn_layer_norm"),
    Convention("self_attn encoder_attn"),
    Convention("self_attn self_attn_layer_norm fc1 fc2 final_layer_norm"),
    Convention("self_attn_layer_norm encoder_attn encoder_attn_layer_norm fc1"),
)


def predecessors(module: Module) -> dict[str, set[str]]:
    """Return, for the key of each child of `module`, the keys that are known to come before it.

    Apart from CONVENTIONS, PyTorch lists a module's own parameters before its submodules'.
    """
    parameters = {key for key, child in module.children.items() if not child.children}
    before: dict[str, set[str]] = {key: set() for key in module.children}
    for key in module.children.keys() - parameters:
        before[key].update(parameters)
    for convention in _with_keys(frozenset(module.children)):
        if convention.applies_to(module):
            order = convention.order.split()
            for position, key in enumerate(order):
                before[key].update(order[:position])
    return before


@lru_cache
def _with_keys(keys: frozenset[str]) -> list[Convention]:
    """Return the conventions that order only `keys`. A model's blocks repeat a few such sets."""
    return [convention for convention in CONVENTIONS if keys.issuperset(convention.order.split())]
