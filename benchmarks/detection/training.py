"""Trains a tiny network under one optimiser, and saves the run if it learns."""

import io
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from optimizers import STEPS, Recipe
from torch import Tensor, nn
from torch.optim import Optimizer

SAVED_STEPS = 1, 2, 5, 20, 60, 120, STEPS
FEATURES = 12
WIDTH = 8
CLASSES = 3
TOKENS = 24
BATCH = 32
HELD_OUT = 512
# From the richest to the plainest. A run takes the first that its optimiser accepts.
NETWORKS = "full", "mlp", "matrices"
# Tried in turn. The first suits Adam's kin, the next SGD's, and 1 those that find their own rate.
RATES = 3e-3, 1e-1, 1.0, 3e-4
# A run has learned if its held-out loss ends under this share of the first.
LEARNED = 0.95
# An optimiser is given up once all its attempts together have taken so many seconds.
PATIENCE = 6


class NotTrainedError(Exception):
    """An optimiser failed, took too long or did not learn."""


class Batch(NamedTuple):
    features: Tensor  # [n, FEATURES]
    tokens: Tensor  # [n]
    labels: Tensor  # [n]


class Run(NamedTuple):
    losses: dict[int, float]  # held out, at step 0 and at each saved step
    checkpoints: dict[int, bytes]


class Network(nn.Module):
    """Three dense layers, the second square. `kind` is one of NETWORKS.

    "matrices" has no biases. In "full" an embedding is added to the input, a convolution stands
    for the first layer, and a LayerNorm comes before the last.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        has_bias = kind != "matrices"
        self.embedding = None
        if kind == "full":
            self.embedding = nn.Embedding(TOKENS, FEATURES)
            nn.init.normal_(self.embedding.weight, std=0.1)
            self.first = nn.Sequential(nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 4, 2), nn.Flatten())
        else:
            self.first = nn.Linear(FEATURES, WIDTH, bias=has_bias)
        self.hidden = nn.Linear(WIDTH, WIDTH, bias=has_bias)
        self.norm = nn.LayerNorm(WIDTH) if kind == "full" else nn.Identity()
        self.head = nn.Linear(WIDTH, CLASSES, bias=has_bias)

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean cross-entropy on `batch`."""
        inputs = batch.features.to(self.head.weight.dtype)
        if self.embedding is not None:
            inputs = inputs + self.embedding(batch.tokens)
        hidden = self.hidden(self.first(inputs).tanh()).tanh()
        logits = self.head(self.norm(hidden))
        return nn.functional.cross_entropy(logits.float(), batch.labels)


def draw_batch(size: int, generator: torch.Generator) -> Batch:
    """Return `size` examples, each labelled by the largest of its first CLASSES features.

    Each token is half as common as the one before, so the last rows of an embedding go unused.
    """
    features = torch.randn(size, FEATURES, generator=generator)
    frequencies = 0.5 ** torch.arange(TOKENS)
    tokens = torch.multinomial(frequencies, size, replacement=True, generator=generator)
    return Batch(features, tokens, features[:, :CLASSES].argmax(dim=1))


def build_optimizer(recipe: Recipe, network: Network, rate: float) -> Optimizer:
    """Return the optimiser, with the matrices in a group of their own if it refuses one list."""
    if recipe.takes_model:
        return recipe.build(network, lr=rate)
    parameters = list(network.parameters())
    try:
        return recipe.build(parameters, lr=rate)
    except (ValueError, RuntimeError):
        matrices = [weight for weight in parameters if weight.ndim >= 2]
        vectors = [weight for weight in parameters if weight.ndim < 2]
        groups: list[dict[str, Any]] = [{"params": matrices, "use_muon": True}]
        if vectors:
            groups.append({"params": vectors, "use_muon": False})
        return recipe.build(groups, lr=rate)


def take_step(network: Network, optimizer: Optimizer, batch: Batch) -> None:
    """Update the network once."""
    name = type(optimizer).__name__.lower()
    # These differentiate the gradient again, to estimate the Hessian's diagonal.
    needs_graph = name in ("adahessian", "sophiah")

    @torch.enable_grad()
    def closure() -> Tensor:
        network.zero_grad()
        loss = network(batch)
        loss.backward(create_graph=needs_graph)
        return loss

    # These evaluate the loss themselves.
    if name in ("lbfgs", "alig") or getattr(optimizer, "hessian_approx", False):
        optimizer.step(closure)
    else:
        closure()
        optimizer.step()


def attempt(recipe: Recipe, kind: str, rate: float, deadline: float) -> Run:
    """Train one kind of network at one rate. Raise TimeoutError after `deadline`."""
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    held_out = draw_batch(HELD_OUT, generator)
    network = Network(kind).to(recipe.dtype)
    optimizer = build_optimizer(recipe, network, rate)
    if hasattr(optimizer, "train"):  # schedule-free optimisers have two modes
        optimizer.train()
    schedule = None
    if recipe.one_cycle:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, STEPS + 1)

    run = Run(losses={0: network(held_out).item()}, checkpoints={})
    for step in range(1, STEPS + 1):
        if time.process_time() > deadline:
            raise TimeoutError(f"it took over {PATIENCE} s")
        take_step(network, optimizer, draw_batch(BATCH, generator))
        if schedule is not None:
            schedule.step()
        if step in SAVED_STEPS:
            run.losses[step] = network(held_out).item()
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
            buffer = io.BytesIO()
            torch.save({**state, "step": step}, buffer)
            run.checkpoints[step] = buffer.getvalue()
    return run


def train(recipe: Recipe, folder: Path) -> None:
    """Save the first run of `recipe` that learns in `folder`, or raise NotTrainedError."""
    deadline = time.process_time() + PATIENCE
    reason = ""
    for kind in NETWORKS:
        for rate in RATES:
            try:
                run = attempt(recipe, kind, rate, deadline)
            except TimeoutError as error:
                raise NotTrainedError(str(error)) from error
            except Exception as error:  # each library refuses in a way of its own
                reason = f"{type(error).__name__}: {error}"
                break
            if run.losses[STEPS] < LEARNED * run.losses[0]:
                save(run, folder, kind, rate)
                return
        else:
            raise NotTrainedError("it did not learn at any rate")
    raise NotTrainedError(reason)


def save(run: Run, folder: Path, kind: str, rate: float) -> None:
    """Write the checkpoints into `folder`, and the losses into a JSON file next to it."""
    folder.mkdir(exist_ok=True)
    for step, content in run.checkpoints.items():
        (folder / f"step_{step}.pt").write_bytes(content)
    record = {"network": kind, "lr": rate, "losses": run.losses}
    (folder.parent / f"{folder.name}.json").write_text(json.dumps(record, indent=1))
