"""Finds attention's query and key weights among a model's, by their usual names."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kfac_cli.model.layer import Entry

# What a module for the queries is called, with the name of its fellow for the keys.
SEPARATE = {
    "q_proj": "k_proj",
    "query": "key",
    "wq": "wk",
    "q": "k",
    "to_q": "to_k",
    "q_lin": "k_lin",
}
# A module for the queries, the keys and the values, in that order.
FUSED = re.compile(r"c_attn|w?qkv(_proj)?|query_key_value|to_qkv|in_proj", re.I)
WEIGHT = re.compile(r"(?P<parent>.*?\.|)(?P<module>\w+?)[._]weight")
# The norm before attention, in the block that holds both.
INPUT_NORMS = (
    "ln_1",
    "ln1",
    "norm1",
    "input_layernorm",
    "attention_norm",
    "attn_norm",
    "layernorm_before",
    "self_attn_layer_norm",
    "layer_norm",
)
# Where queries and keys are normalised, their weights say nothing of the logits.
QUERY_NORMS = "q_norm", "q_layernorm", "query_norm", "q_ln", "ln_q"


class Attention(NamedTuple):
    """One attention layer's weights. A fused module has one entry for both."""

    query: Entry
    key: Entry
    gain: Entry | None  # [width], of the norm before it


def attention_layers(weights: Mapping[str, Entry]) -> Iterator[Attention]:
    """Yield each attention layer among `weights`, which are by their names in the model."""
    for name, entry in weights.items():
        match = WEIGHT.fullmatch(name)
        if not match or entry.array.ndim != 2:
            continue
        parent, module = match["parent"], match["module"]
        key = entry if FUSED.fullmatch(module) else None
        if module in SEPARATE:
            key = weights.get(f"{parent}{SEPARATE[module]}.weight")
        # Mamba has an `in_proj` too, as a module. PyTorch's attention has `in_proj_weight`.
        if key is None or key.array.ndim != 2 or name.endswith("in_proj.weight"):
            continue
        if not any(f"{parent}{norm}.weight" in weights for norm in QUERY_NORMS):
            yield Attention(entry, key, _gain(weights, parent))


def _gain(weights: Mapping[str, Entry], parent: str) -> Entry | None:
    """Return the input norm's weight, which lies beside the module or up to two levels above."""
    keys = parent.split(".")[:-1]
    for depth in range(len(keys), max(len(keys) - 3, -1), -1):
        for norm in INPUT_NORMS:
            gain = weights.get(".".join([*keys[:depth], norm, "weight"]))
            if gain and gain.array.ndim == 1:
                return gain
    return None
