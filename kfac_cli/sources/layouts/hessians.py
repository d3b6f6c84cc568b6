"""Tells a Hessian that is saved under its weight's name from the weight itself.

Quantisers keep each layer's Hessian as `q_proj.weight` and the like, so the name cannot decide.
A trained weight is almost never symmetric, and a Hessian always is.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from kfac_cli.errors import KfacError
from kfac_cli.model.arrays import Floats, LazyArray, is_square, upper_tiles
from kfac_cli.model.layer import Entry, Role
from kfac_cli.model.snapshot import Snapshot

# The keys, and the files of a folder, that a model's state is saved under.
MODEL_STATE = re.compile(
    r"(^|/)((pytorch_|ema_)?model(_state|_state_dict|_\d+)?|module|params|state_dict|ema|net)/",
    re.I,
)
CURVATURE_WORD = re.compile(r"(?<![a-z])(hess|cov|fisher|gram(?![a-z])|curvature)", re.I)
BIAS = re.compile(r"(^|[/._])bias$")
# Reading one tile of this width nearly always settles the question.
TILE = 256
# ||M - M^T|| over the norm of M off its diagonal is about 1.4 for a random matrix. A few entries
# can agree by chance, so only from this many pairs of them does a rough agreement count.
MANY_PAIRS = 28
ROUGHLY = 0.5
UNRELATED = 1.1
TO_ROUNDING = 2.0**-6  # two steps of bfloat16


class Form(Enum):
    SYMMETRIC = auto()  # and not diagonal
    ASYMMETRIC = auto()
    UNDECIDED = auto()  # it is diagonal, in between, not finite, or cannot be read


def misnamed_factors(snapshot: Snapshot) -> set[Entry]:
    """Return the square arrays that are named like weights or masks, and yet are factors."""
    file_name = os.path.basename(snapshot.address.path.rstrip("/"))
    groups = defaultdict[tuple[str, bool], list[Entry]](list)
    for entry in snapshot.others:
        called_curvature = bool(CURVATURE_WORD.search(f"{file_name}/{entry.name}"))
        if called_curvature or not MODEL_STATE.search(entry.name):
            groups[_state_dict_of(entry), called_curvature].append(entry)
    found = set[Entry]()
    for (_, called_curvature), entries in groups.items():
        found |= _factors_among(entries, called_curvature)
    return found


def _state_dict_of(entry: Entry) -> str:
    """Return the group that would hold the other modules, were `entry` a model's parameter."""
    group, _, key = entry.name.rpartition("/")
    if key in ("weight", "bias", "kernel", "embedding"):
        return group.rpartition("/")[0]
    return group


def _factors_among(entries: list[Entry], called_curvature: bool) -> set[Entry]:
    """A group is a model's state unless its symmetric matrices outnumber its other parameters."""
    candidates = [entry for entry in entries if _is_candidate(entry)]
    parameters = sum(_can_only_be_a_parameter(entry) for entry in entries)
    if len(candidates) <= parameters and not called_curvature:
        return set()
    forms = {entry: _form(entry) for entry in candidates}
    symmetric = {entry for entry, form in forms.items() if form is Form.SYMMETRIC}
    weights = {entry: form for entry, form in forms.items() if entry.role is Role.WEIGHT}
    parameters += sum(form is Form.ASYMMETRIC for form in weights.values())
    if len(symmetric) <= parameters:
        return symmetric if called_curvature else set()
    # Among Hessians, one that is all zeros belongs to a layer that saw no data.
    return symmetric | {entry for entry, form in weights.items() if form is Form.UNDECIDED}


def _is_candidate(entry: Entry) -> bool:
    shape = entry.array.shape
    named_otherwise = entry.role in (Role.WEIGHT, Role.CONSTANT)
    return named_otherwise and is_square(shape) and shape[-1] > 1


def _can_only_be_a_parameter(entry: Entry) -> bool:
    """A vector under a weight's name may be a norm layer's diagonal Hessian, so it is no sign."""
    array = entry.array
    if entry.role is Role.WEIGHT:
        return array.ndim > 1 and not is_square(array.shape)
    return array.ndim == 1 and bool(BIAS.search(entry.name))


def _form(entry: Entry) -> Form:
    """Judge by the first tile that has something off the diagonal."""
    try:
        for tile, mirror in _off_diagonal_tiles(entry.array):
            peak = max(np.abs(tile).max(), np.abs(mirror).max())
            if not peak:
                continue
            if not (np.isfinite(tile).all() and np.isfinite(mirror).all()):
                return Form.UNDECIDED
            # A mask is symmetric too, but holds only two values.
            if entry.role is Role.CONSTANT and len(np.unique(tile[tile != 0])) < 2:
                return Form.UNDECIDED
            tile, mirror = tile / peak, mirror / peak
            tolerance = ROUGHLY if np.count_nonzero(tile) >= 2 * MANY_PAIRS else TO_ROUNDING
            asymmetry = np.linalg.norm(tile - mirror) / np.linalg.norm(tile)
            if asymmetry <= tolerance:
                return Form.SYMMETRIC
            # Only entries that have nothing to do with their mirrors are a sign of a weight.
            return Form.ASYMMETRIC if asymmetry >= UNRELATED else Form.UNDECIDED
    except KfacError:
        # The command that reads it reports the cause.
        pass
    return Form.UNDECIDED


def _off_diagonal_tiles(array: LazyArray) -> Iterator[tuple[Floats, Floats]]:
    """Yield tiles of M and the same tiles of M^T, with zeros for the diagonal. M may be a stack."""
    width = array.shape[-1]
    members: list[tuple[slice, ...]] = [()]
    if array.ndim == 3:
        depth = max(1, TILE**2 // width**2)
        members = [(slice(k, k + depth),) for k in range(0, array.shape[0], depth)]
    for member in members:
        for rows, columns in upper_tiles(width, TILE):
            tile = array.read((*member, rows, columns)).astype(np.float64)
            if rows == columns:
                tile = np.where(np.eye(tile.shape[-1], dtype=bool), 0.0, tile)
                yield tile, tile.mT
            else:
                yield tile, array.read((*member, columns, rows)).astype(np.float64).mT
