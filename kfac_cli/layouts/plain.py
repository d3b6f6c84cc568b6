"""Plain files: any square matrix may be a factor, and `<layer>/A` pairs with `<layer>/G`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kfac_cli.model.arrays import is_square
from kfac_cli.model.snapshot import Block, Entry, Nature, Part, Snapshot
from kfac_cli.text import stem

ROLE = re.compile(r"(?:(?P<layer>.*)(?P<mark>[/_.]))?(?P<role>[AGag])", re.S)
# What PyTorch's optimisers keep for each entry of a weight. Being positive, it can look symmetric.
MOMENTS = re.compile(
    r"(^|/)state/[^/]+/((max_)?exp_avg(_sq)?|exp_inf|square_avg|momentum_buffer|sum)$"
)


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
        for block in (*snapshot.blocks, *found)
    )
    others = (entry for entry in snapshot.others if entry not in taken)
    return replace(snapshot, blocks=tuple(blocks), others=tuple(others))


def _base(path: str) -> str:
    return stem(os.path.basename(os.path.abspath(path)))


def _blocks(snapshot: Snapshot, scope: str) -> Iterator[Block]:
    alone = len(snapshot.subjects) == 1
    mixed = any(entry.array.ndim and not is_square(entry.array.shape) for entry in snapshot.others)
    groups = defaultdict[tuple[str, str], dict[str, Entry]](dict)
    for entry in snapshot.others:
        square = is_square(entry.array.shape)
        if square and (named := ROLE.fullmatch(entry.name)):
            groups[named["layer"] or "", named["mark"] or "/"][named["role"]] = entry
        elif (square and (alone or not _is_parameter(entry))) or (
            snapshot.named and entry.array.ndim == 2 and entry.array.size
        ):
            # A 1x1 matrix is symmetric whatever it is, so only its company can tell.
            weight = entry.nature is Nature.WEIGHT or (entry.array.size == 1 and mixed)
            if alone or not (weight and entry.array.size == 1):
                yield Block(
                    entry.name, (Part(entry),), presumed=not alone, weight=weight and not alone
                )
    for (layer, mark), sides in groups.items():
        for a, g in ("AG", "ag", "Ag", "aG"):
            if {a, g} <= set(sides) and sides[a].array.shape[:-2] == sides[g].array.shape[:-2]:
                yield Block(layer, (Part(sides.pop(a), "A"), Part(sides.pop(g), "G")))
        for role, entry in sides.items():
            if alone or not _is_parameter(entry):
                part = Part(entry, "A" if role in "Aa" else "G")
                yield Block(layer, (part,), presumed=not alone, mate=(scope, layer, mark))


def _is_parameter(entry: Entry) -> bool:
    """Square, yet no factor: an optimiser's moments, a mask, or a [C, 1, 1] channel scale."""
    scale = entry.array.shape[1:] == (1, 1)
    return scale or entry.nature is Nature.CONSTANT or bool(MOMENTS.search(entry.name))
