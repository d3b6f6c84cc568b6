"""Makes batches of text, images and vectors from what comes with Python. Nothing is downloaded."""

import argparse
import inspect
import string
from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Generator, Tensor

TEXT_MODELS = "gpt", "llama", "moe"
ALPHABET = string.ascii_lowercase + " .,:()_=\"'-*[]0"
TOKENS = len(ALPHABET) + 1  # the last stands for every other character
CONTEXT = 16
CLASSES = 10
IMAGE_SIDE = 8
FEATURES = 16
BATCH = 16
HELD_OUT = 256
HELD_OUT_SHARE = 0.1  # of a text, at its end
LITTLE_TEXT = 600  # characters: few enough to be learned by heart


class Batch(NamedTuple):
    inputs: Tensor  # tokens [n, CONTEXT], images [n, 1, side, side] or vectors [n, FEATURES]
    labels: Tensor  # [n, CONTEXT] for text, and [n] otherwise


def class_count(model: str) -> int:
    """Return the number of classes that `model` chooses among."""
    return TOKENS if model in TEXT_MODELS else CLASSES


@cache
def corpus(name: str, held_out: bool) -> Tensor:
    """Return the training or the held-out tokens of Python's documentation ("docs") or "code"."""
    text = " ".join(topics.values()) if name == "docs" else inspect.getsource(argparse)
    text = " ".join(text.lower().split())
    numbers = {character: number for number, character in enumerate(ALPHABET)}
    tokens = torch.tensor([numbers.get(character, TOKENS - 1) for character in text])
    split = int(len(tokens) * (1 - HELD_OUT_SHARE))
    return tokens[split:] if held_out else tokens[:split]


def draw_passages(tokens: Tensor, size: int, generator: Generator) -> Batch:
    """Return `size` passages of `tokens`, each token labelled with the next."""
    starts = torch.randint(len(tokens) - CONTEXT, (size, 1), generator=generator)
    positions = starts + torch.arange(CONTEXT)
    return Batch(tokens[positions], tokens[positions + 1])


@cache
def fixed_noise(*shape: int) -> Tensor:
    """Return normal noise that is the same in every run."""
    return torch.randn(shape, generator=Generator().manual_seed(0))


def draw_images(size: int, generator: Generator) -> Batch:
    """Return noisy images, each with its class's 4 x 4 pattern at a random place."""
    patterns = fixed_noise(CLASSES, 4, 4)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    images = 0.7 * torch.randn(size, IMAGE_SIDE, IMAGE_SIDE, generator=generator)
    corners = torch.randint(IMAGE_SIDE - 3, (2, size, 1, 1), generator=generator)
    rows = corners[0] + torch.arange(4).view(4, 1)
    columns = corners[1] + torch.arange(4)
    images[torch.arange(size).view(size, 1, 1), rows, columns] += patterns[labels]
    return Batch(images.unsqueeze(1), labels)


def draw_vectors(size: int, generator: Generator) -> Batch:
    """Return normal vectors, labelled by a fixed random network."""
    vectors = torch.randn(size, FEATURES, generator=generator)
    hidden = torch.tanh(vectors @ fixed_noise(FEATURES, 24) / 2)
    return Batch(vectors, (hidden @ fixed_noise(24, CLASSES)).argmax(dim=1))


def draw_text(data: str, generator: Generator) -> Batch:
    """Return a training batch of the text that `data` names."""
    docs = corpus("docs", held_out=False)
    code = corpus("code", held_out=False)
    if data == "code":
        return draw_passages(code, BATCH, generator)
    if data == "little_code":
        return draw_passages(code[-LITTLE_TEXT:], BATCH, generator)
    if data == "mixed":
        from_docs = draw_passages(docs, BATCH // 4, generator)
        from_code = draw_passages(code, BATCH - BATCH // 4, generator)
        inputs = torch.cat([from_docs.inputs, from_code.inputs])
        return Batch(inputs, torch.cat([from_docs.labels, from_code.labels]))
    if data == "corrupt":
        noise = torch.randint(TOKENS, (BATCH * CONTEXT,), generator=generator)
        return draw_passages(noise, BATCH, generator)
    return draw_passages(docs, BATCH, generator)


def draw_batch(model: str, data: str, generator: Generator) -> Batch:
    """Return a training batch for `model`.

    For text, `data` is "usual" (documentation), "code", "little_code", "mixed" (three quarters
    code) or "corrupt" (random tokens). The other models have only their usual data.
    """
    if model == "convnet":
        return draw_images(2 * BATCH, generator)
    if model == "mlp":
        return draw_vectors(2 * BATCH, generator)
    return draw_text(data, generator)


def held_out_batch(model: str, data: str) -> Batch:
    """Return examples that are never trained on, of the kind that a run on `data` starts with."""
    generator = Generator().manual_seed(1)
    if model == "convnet":
        return draw_images(2 * HELD_OUT, generator)
    if model == "mlp":
        return draw_vectors(4 * HELD_OUT, generator)
    name = "code" if data in ("code", "little_code") else "docs"
    return draw_passages(corpus(name, held_out=True), HELD_OUT, generator)
