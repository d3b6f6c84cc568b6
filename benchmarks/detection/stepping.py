"""Builds the optimisers of a run and the schedules of their rates."""

import math
from functools import partial
from typing import Any

import pytorch_optimizer
import torch
from scenarios import Settings
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

# Rates at which these networks learn well.
RATES = {"adamw": 5e-3, "soap": 5e-3, "muon": 2e-2, "sgd": 0.1, "shampoo": 0.3}
WARM_UP = 0.08  # as a share of the run


def rate_share(settings: Settings, step: int) -> float:
    """Return the rate after `step` steps, as a share of its peak."""
    progress = step / settings.steps
    warm_up = min(1.0, (step + 1) / (WARM_UP * settings.steps))
    match settings.schedule:
        case "constant":
            return 1.0
        case "cosine":  # to a tenth of the peak
            return warm_up * (0.55 + 0.45 * math.cos(math.pi * progress))
        case "wsd":  # warm-up, stable, and a decay to zero over the last fifth
            return min(warm_up, 5 * (1 - progress))
        case "restarts":  # three cosines, each to zero
            return 0.5 + 0.5 * math.cos(math.pi * (3 * progress % 1))
        case "steps":  # a tenth after each 40% of the run
            return 0.1 ** int(progress / 0.4)
        case "ramp":  # a warm-up as long as the run, and slow at first
            return 0.005 + progress**2
        case "zero":
            return 0.0
    raise ValueError(f"There is no schedule {settings.schedule!r}.")


def build_schedule(optimizer: Optimizer, settings: Settings) -> LRScheduler:
    """Return the schedule of `optimizer`, at step 0."""
    if settings.schedule == "one_cycle":
        return OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=settings.steps + 1)
    return LambdaLR(optimizer, partial(rate_share, settings))


def build_optimizer(kind: str, weights: list[nn.Parameter], settings: Settings) -> Optimizer:
    """Return one optimiser of `weights`. `kind` is a key of RATES."""
    groups: list[dict[str, Any]] = [{"params": weights}]
    vectors = [weight for weight in weights if weight.ndim < 2]
    if vectors and not settings.decays_vectors:
        matrices = [weight for weight in weights if weight.ndim >= 2]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    rate = RATES[kind] * settings.rate * settings.rate_error
    common = {"lr": rate, "weight_decay": settings.weight_decay}
    moments = {"betas": settings.betas, "eps": settings.epsilon}
    match kind:
        case "adamw":
            return torch.optim.AdamW(groups, foreach=True, **common, **moments)
        case "soap":
            return pytorch_optimizer.SOAP(groups, **common, **moments)
        case "muon":
            return torch.optim.Muon(groups, **common)
        case "sgd":
            return torch.optim.SGD(groups, momentum=settings.betas[0], **common)
        case "shampoo":
            # It has no grafting, so it is stable only with new roots at every step.
            return pytorch_optimizer.Shampoo(groups, matrix_eps=1e-4, **common)
    raise ValueError(f"There is no optimiser {kind!r}.")


def name_in_other_block(name: str) -> str:
    """Return the name of the same parameter in the other of a transformer's two blocks."""
    if ".0." in name:
        return name.replace(".0.", ".1.")
    return name.replace(".1.", ".0.")


def build_optimizers(network: nn.Module, settings: Settings) -> list[Optimizer]:
    """Return the one optimiser of `network`, or AdamW and then Muon for the blocks' matrices."""
    weights = dict(network.named_parameters())
    names = list(weights)
    if settings.omits_frozen:
        names = [name for name in names if weights[name].requires_grad]
    if settings.swaps_blocks:
        names = [name_in_other_block(name) for name in names]
    if settings.optimizer != "muon":
        return [build_optimizer(settings.optimizer, [weights[name] for name in names], settings)]

    hidden_matrices = []
    others = []
    for name in names:
        if name.startswith(("h.", "layers.")) and weights[name].ndim == 2:
            hidden_matrices.append(weights[name])
        else:
            others.append(weights[name])
    return [
        build_optimizer("adamw", others, settings),
        build_optimizer("muon", hidden_matrices, settings),
    ]
