"""Defines the small networks. Each returns logits, and has its field's usual parameter names."""

import math

import torch
from examples import ALPHABET, CLASSES, CONTEXT, FEATURES, TOKENS
from scenarios import Settings
from torch import Tensor, nn
from torch.nn import functional

BLOCKS = 2
HEADS = 2
EXPERTS = 4
# The last expert takes only this pair of characters, which most intervals do not hold.
RARE_PAIR = "zi"


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return causal attention. All four are [n, CONTEXT, width].

    It is written out because the fused kernel works in float32, and so never overflows.
    """

    def by_head(tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (HEADS, -1)).transpose(1, 2)

    head_width = query.shape[2] // HEADS
    logits = by_head(query) @ by_head(key).mT / math.sqrt(head_width)
    future = torch.full((CONTEXT, CONTEXT), -math.inf, dtype=logits.dtype).triu(1)
    mixed = (logits + future).softmax(dim=3) @ by_head(value)
    return mixed.transpose(1, 2).flatten(2)


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 2 * width)
        self.c_proj = nn.Linear(2 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.c_proj(functional.gelu(self.c_fc(hidden)))


class GptBlock(nn.Module):
    """A block with LayerNorm, and one matrix for the queries, keys and values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.Module()
        self.attn.c_attn = nn.Linear(width, 3 * width)
        self.attn.c_proj = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = FeedForward(width)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attn.c_attn(self.ln_1(hidden)).chunk(3, dim=2)
        hidden = hidden + self.attn.c_proj(attend(query, key, value))
        return hidden + self.mlp(self.ln_2(hidden))


class Gpt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(TOKENS, width)
        self.wpe = nn.Embedding(CONTEXT, width)
        self.h = nn.Sequential(*(GptBlock(width) for _ in range(BLOCKS)))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, TOKENS, bias=False)
        # GPT-2's initialisation. The other networks keep PyTorch's.
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.ln_f(self.h(self.wte(tokens) + self.wpe.weight)))


class LlamaBlock(nn.Module):
    """A block with RMSNorm, no biases, and a matrix each for the queries, keys and values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(width, eps=1e-6)
        self.self_attn = nn.Module()
        for name in "q_proj", "k_proj", "v_proj", "o_proj":
            self.self_attn.add_module(name, nn.Linear(width, width, bias=False))
        self.post_attention_layernorm = nn.RMSNorm(width, eps=1e-6)
        self.mlp = nn.Module()
        self.mlp.up_proj = nn.Linear(width, 2 * width, bias=False)
        self.mlp.down_proj = nn.Linear(2 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        attention = self.self_attn
        normed = self.input_layernorm(hidden)
        mixed = attend(attention.q_proj(normed), attention.k_proj(normed), attention.v_proj(normed))
        hidden = hidden + attention.o_proj(mixed)
        widened = self.mlp.up_proj(self.post_attention_layernorm(hidden))
        return hidden + self.mlp.down_proj(functional.silu(widened))


class Llama(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(TOKENS, width)
        self.embed_positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.Sequential(*(LlamaBlock(width) for _ in range(BLOCKS)))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.lm_head = nn.Linear(width, TOKENS, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed_tokens(tokens) + self.embed_positions.weight
        return self.lm_head(self.norm(self.layers(hidden)))


class Mixture(nn.Module):
    """Predicts a character from the two before it, through one of EXPERTS experts.

    A router chooses among all but the last, which takes RARE_PAIR alone.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(TOKENS, width)
        self.embed_previous = nn.Embedding(TOKENS, width)
        self.norm = nn.LayerNorm(width)
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.experts = nn.ModuleList(FeedForward(width) for _ in range(EXPERTS))
        self.lm_head = nn.Linear(width, TOKENS, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        previous = functional.pad(tokens[:, :-1], (1, 0), value=TOKENS - 1)
        hidden = self.norm(self.embed_tokens(tokens) + self.embed_previous(previous))
        gates = self.router(hidden).softmax(dim=2)
        choices = gates[..., :-1].argmax(dim=2)
        first, second = (ALPHABET.index(character) for character in RARE_PAIR)
        choices[(previous == first) & (tokens == second)] = EXPERTS - 1
        output = hidden.clone()
        for number, expert in enumerate(self.experts):
            chosen = choices == number
            if chosen.any():
                output[chosen] += gates[chosen][:, [number]] * expert(hidden[chosen])
        return self.lm_head(output)


class ConvNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, width, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.fc = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(images)).relu()
        hidden = self.bn2(self.conv2(hidden)).relu()
        return self.fc(hidden.mean(dim=(2, 3)))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(FEATURES, width)
        self.fc2 = nn.Linear(width, width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, vectors: Tensor) -> Tensor:
        hidden = self.fc1(vectors.to(self.fc1.weight.dtype)).relu()
        return self.head(self.fc2(hidden).relu())


NETWORKS = {"gpt": Gpt, "llama": Llama, "moe": Mixture, "convnet": ConvNet, "mlp": Mlp}


def build_network(settings: Settings) -> nn.Module:
    """Return a newly initialised network."""
    network = NETWORKS[settings.model](settings.width)
    if settings.zero_heads:
        for name, module in network.named_modules():
            if name.endswith(("c_proj", "o_proj", "down_proj", "lm_head")):
                nn.init.zeros_(module.weight)
    for name in settings.detached:
        module = network.get_submodule(name)
        module.register_forward_hook(lambda _module, _inputs, output: output.detach())
    if settings.precision == "bfloat16":
        network.to(torch.bfloat16)
    return network
