"""Tells a Hessian that is saved under its weight's name from the weight itself.

Quantisers keep each layer's Hessian as `q_proj.weight` and the like, so the name cannot decide.
A trained weight is almost never symmetric, and a Hessian always is.
"""

import os
import re
from collections import defaultdict

from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Entry, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.layouts.symmetry import Form, form_of
from kfac_cli.text import some

# The keys, and the files of a folder, that a model's state is saved under.
MODEL_STATE = re.compile(
    r"(^|/)((pytorch_|ema_)?model(_state|_state_dict|_\d+)?|module|params|state_dict|ema|net)/",
    re.I,
)
CURVATURE_WORD = re.compile(r"(?<![a-z])(hess|cov|fisher|gram(?![a-z])|curvature)", re.I)
BIAS = re.compile(r"(^|[/._])bias$")


def misnamed_factors(snapshot: Snapshot) -> set[Entry]:
    """Return the square arrays that are named like weights or masks, and yet are factors."""
    file_name = os.path.basename(snapshot.address.path.rstrip("/"))
    groups: dict[tuple[str, bool], list[Entry]] = defaultdict(list)
    for entry in snapshot.others:
        called_curvature = bool(CURVATURE_WORD.search(f"{file_name}/{entry.name}"))
        if called_curvature or not MODEL_STATE.search(entry.name):
            groups[_state_dict_of(entry), called_curvature].append(entry)

    factors: set[Entry] = set()
    for (_, called_curvature), entries in groups.items():
        factors |= _factors_among(entries, called_curvature)
    return factors


def symmetric_weight_notes(snapshot: Snapshot) -> list[str]:
    """Return one note on the symmetric matrices that were taken for weights, if there are any.

    Such a matrix may be a Hessian that only lies among weights, and then it would go unjudged.
    """
    weights = [layer.covariances[0] for layer in snapshot.layers if layer.is_weight]
    names = [weight.name for weight in weights if form_of(weight) is Form.SYMMETRIC]
    if not names:
        return []

    if len(names) == 1:
        finding = (
            f"{names[0]} is symmetric, but lies in a model's state, so it is taken for a weight"
        )
        advice = "To have it judged as a factor, give it as a source of its own"
    else:
        finding = (
            f"{some(names)} are symmetric, but lie in a model's state, "
            "so they are taken for weights"
        )
        advice = "To have one judged as a factor, give it as a source of its own"
    if snapshot.address.path:
        advice += f", as in {snapshot.address.path}:{names[0]}"
    return [f"{snapshot.source}: {finding}. {advice}."]


def _state_dict_of(entry: Entry) -> str:
    """Return the group that would hold the other modules, were `entry` a model's parameter."""
    group, _, key = entry.name.rpartition("/")
    if key in ("weight", "bias", "kernel", "embedding"):
        return group.rpartition("/")[0]
    return group


def _factors_among(entries: list[Entry], called_curvature: bool) -> set[Entry]:
    """Return the misnamed factors among the `entries` of one group.

    The group is a model's state, and has none, unless its symmetric matrices outnumber its other
    parameters. If it is `called_curvature`, its symmetric matrices are factors in any case.
    """
    candidates = [entry for entry in entries if _is_candidate(entry)]
    parameters = [entry for entry in entries if _can_only_be_a_parameter(entry)]
    if len(candidates) <= len(parameters) and not called_curvature:
        return set()

    symmetric: set[Entry] = set()
    undecided: set[Entry] = set()
    for entry in candidates:
        form = form_of(entry)
        if form is Form.SYMMETRIC:
            symmetric.add(entry)
        elif entry.role is Role.WEIGHT and form is Form.ASYMMETRIC:
            parameters.append(entry)
        elif entry.role is Role.WEIGHT:
            undecided.add(entry)

    if len(symmetric) > len(parameters):
        # Among Hessians, one that is all zeros belongs to a layer that saw no data.
        return symmetric | undecided
    return symmetric if called_curvature else set()


def _is_candidate(entry: Entry) -> bool:
    """Return whether `entry` is named like a weight or a mask, and is shaped like a factor."""
    shape = entry.array.shape
    named_otherwise = entry.role in (Role.WEIGHT, Role.CONSTANT)
    return named_otherwise and is_square(shape) and shape[-1] > 1


def _can_only_be_a_parameter(entry: Entry) -> bool:
    """Return whether `entry` is a bias, or a weight matrix that is not square.

    A vector under a weight's name may be a norm layer's diagonal Hessian, so it is no sign.
    """
    array = entry.array
    if entry.role is Role.WEIGHT:
        return array.ndim > 1 and not is_square(array.shape)
    return array.ndim == 1 and bool(BIAS.search(entry.name))
