"""Plain files: any square matrix may be a factor, and `<layer>/A` pairs with `<layer>/G`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Axis, Entry, Layer, Role, Side
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.layouts.hessians import misnamed_factors
from kfac_cli.text import stem

ROLE = re.compile(r"(?:(?P<layer>.*)(?P<mark>[/_.]))?(?P<role>[AGag])", re.S)
# An Embedding's A, as a vector.
DIAGONAL = re.compile(r"(?:(?P<layer>.*)(?P<mark>[/_.]))?(?P<role>A)_diagonal", re.S)
DERIVED = re.compile(
    r"(?:(?P<layer>.*)(?P<mark>[/_.]))?"
    r"(?:(?P<role>Q|eigenvalues_|inverse_)(?P<side>[AG])|corrected_eigenvalues)",
    re.S,
)
FIELDS = {"Q": "eigenvectors", "eigenvalues_": "eigenvalues", "inverse_": "inverse"}
# What PyTorch's optimisers keep for each entry of a weight. Being positive, it can look symmetric.
MOMENTS = re.compile(
    r"(^|/)state/[^/]+/((max_)?exp_avg(_sq)?|exp_inf|square_avg|momentum_buffer|sum)$"
)


class LayerRole(NamedTuple):
    """An array's place in a layer of a plain file."""

    layer: tuple[str, str]  # its name, and the character that follows that in its arrays' names
    side: str | None  # "A" or "G" for a factor, and None for what is derived from one


def layer_role(name: str) -> LayerRole | None:
    """Return the place that `name` gives an array, or None if it is in no layer."""
    if named := DERIVED.fullmatch(name):
        side = None
    elif named := ROLE.fullmatch(name) or DIAGONAL.fullmatch(name):
        side = named["role"].upper()
    else:
        return None
    return LayerRole((named["layer"] or "", named["mark"] or "/"), side)


def with_blocks(snapshot: Snapshot, lone: bool) -> Snapshot:
    """`snapshot`, with the factors among its other arrays made into blocks."""
    path = snapshot.address.path or snapshot.source
    # Lone files pair with others in their folder.
    scope = os.path.dirname(path) + "/" if lone and snapshot.address.path else path
    found = [*_blocks(snapshot, scope)]
    taken, unnamed = (
        {e for block in found for e in block.entries},
        _base(scope) if snapshot.address.path else "layer",
    )
    blocks = (
        replace(block, name=block.name or unnamed, mate=block.mate or (scope, block.name, "/"))
        for block in (*snapshot.layers, *found)
    )
    others = (entry for entry in snapshot.others if entry not in taken)
    return replace(snapshot, layers=tuple(blocks), others=tuple(others))


def _base(path: str) -> str:
    return stem(os.path.basename(os.path.abspath(path)))


def _blocks(snapshot: Snapshot, scope: str) -> Iterator[Layer]:
    alone = len(snapshot.subjects) == 1
    mixed = any(entry.array.ndim and not is_square(entry.array.shape) for entry in snapshot.others)
    groups = defaultdict[tuple[str, str], dict[str, Entry]](dict)
    derived = defaultdict[tuple[str, str], dict[tuple[str, str], Entry]](dict)
    misnamed = set() if alone else misnamed_factors(snapshot)
    for entry in snapshot.others:
        square, vector = is_square(entry.array.shape), entry.array.ndim == 1 and entry.array.size
        if (named := DERIVED.fullmatch(entry.name)) and _fits(named["role"], entry):
            place = FIELDS.get(named["role"], "corrected"), named["side"] or ""
            derived[named["layer"] or "", named["mark"] or "/"][place] = entry
        elif (square or vector) and (named := (ROLE if square else DIAGONAL).fullmatch(entry.name)):
            groups[named["layer"] or "", named["mark"] or "/"][named["role"]] = entry
        elif entry in misnamed and not entry.model_name:
            yield Layer(entry.name, (Axis(entry),))
        elif (square and (alone or not _is_parameter(entry))) or (
            snapshot.named and entry.array.ndim == 2 and entry.array.size
        ):
            # A 1x1 matrix is symmetric whatever it is, so only its company can tell.
            weight = entry.role is Role.WEIGHT or (entry.array.size == 1 and mixed)
            if alone or not (weight and entry.array.size == 1):
                yield Layer(
                    entry.name, (Axis(entry),), presumed=not alone, is_weight=weight and not alone
                )
    for key, sides in groups.items():
        layer, mark = key
        for a, g in ("AG", "ag", "Ag", "aG"):
            if {a, g} <= set(sides) and sides[a].array.shape[:-2] == sides[g].array.shape[:-2]:
                yield _layer(layer, {"A": sides.pop(a), "G": sides.pop(g)}, derived.pop(key, {}))
        for role, entry in sides.items():
            if alone or not _is_parameter(entry):
                held = derived.pop(key, {})
                block = _layer(layer, {role.upper(): entry}, held)
                yield replace(block, presumed=not (alone or held), mate=(scope, layer, mark))
    yield from (_layer(layer, {}, held) for (layer, _), held in derived.items())


def _layer(name: str, factors: dict[str, Entry], derived: dict[tuple[str, str], Entry]) -> Layer:
    def part(side: Side) -> Axis:
        held: dict[str, Any] = {role: x for (role, of), x in derived.items() if of == side}
        return Axis(factors.get(side), side, **held, exponent=-1.0)

    # Nothing says what damping an inverse was taken with.
    facts: dict[str, Any] = {"model_name": name or None, "schedule": RefreshSchedule(epsilon=None)}
    return Layer(name, (part("A"), part("G")), corrected=derived.get(("corrected", "")), **facts)


def _fits(role: str | None, entry: Entry) -> bool:
    """Has it the shape that its name promises?"""
    array = entry.array
    if role in ("Q", "inverse_"):
        return is_square(array.shape)
    return array.size > 0 and array.ndim - (role is None) in (1, 2)


def _is_parameter(entry: Entry) -> bool:
    """Square, yet no factor: a known weight, moments, a mask, or a [C, 1, 1] channel scale."""
    scale = entry.array.shape[1:] == (1, 1)
    return (
        scale
        or bool(entry.model_name)
        or entry.role is Role.CONSTANT
        or bool(MOMENTS.search(entry.name))
    )
