"""Distributed Shampoo: `.../shampoo/factor_matrices/<j>`, square or a packed upper triangle."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from kfac_cli.layouts.claim import RAW, Claim
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Block, Library, Part
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Triangle

# `distributed_state_dict` flattens the same path into a JSON list.
FACTOR = re.compile(
    r'((?:.*/)?)shampoo/factor_matrices/\d+|(.*\[[^/]*)"shampoo", "factor_matrices", "?\d+"?\]',
    re.S,
)


def find(tree: Node) -> Iterator[Node]:
    if any(map(FACTOR.fullmatch, tree.leaves())):
        yield tree


def read(claim: Claim) -> tuple[Library, list[Block]]:
    parts, packed = defaultdict[str, list[Part]](list), 0
    for node in claim.root.leaves().values():
        if found := FACTOR.fullmatch(node.path):
            array = _unpacked(node.content)
            packed += array is not node.content
            parts[(found[1] or found[2] or "").rstrip("/")].append(
                Part(claim.square(node, array=array))
            )
    action = f"{packed} upper triangles unpacked" if packed else "factors as stored"
    return Library("Distributed Shampoo", action), [Block(k, tuple(v)) for k, v in parts.items()]


def _unpacked(packed: Content | None) -> Content | None:
    if not isinstance(packed, LazyArray) or packed.ndim != 1:
        return packed
    width = (math.isqrt(8 * packed.size + 1) - 1) // 2
    if width * (width + 1) // 2 != packed.size:
        why = f"its {packed.size} entries are not the upper triangle of a square matrix."
        return Unreadable(f"{why} {RAW}")
    return Triangle(packed, width)
