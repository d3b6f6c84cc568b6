"""Distributed Shampoo: `.../shampoo/factor_matrices/<j>`, square or a packed upper triangle."""

import math
from collections.abc import Iterator

from kfac_cli.layouts.claim import RAW, Claim
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Block, Library, Part
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Triangle


def find(tree: Node) -> Iterator[Node]:
    if any(map(_factors, tree.holding("shampoo"))):
        yield tree


def read(claim: Claim) -> tuple[Library, list[Block]]:
    blocks, packed = [], 0
    for block in filter(_factors, claim.root.holding("shampoo")):
        arrays = {node: _unpacked(node.content) for node in _factors(block)}
        packed += sum(array is not node.content for node, array in arrays.items())
        blocks.append(
            Block(block.path, tuple(Part(claim.square(n, array=x)) for n, x in arrays.items()))
        )
    action = f"{packed} upper triangles unpacked" if packed else "factors as stored"
    return Library("Distributed Shampoo", action), blocks


def _factors(block: Node) -> list[Node]:
    return [
        node for node in block["shampoo/factor_matrices"] if node.content and node.key.isdecimal()
    ]


def _unpacked(packed: Content | None) -> Content | None:
    if not isinstance(packed, LazyArray) or packed.ndim != 1:
        return packed
    width = (math.isqrt(8 * packed.size + 1) - 1) // 2
    if width * (width + 1) // 2 != packed.size:
        why = f"its {packed.size} entries are not the upper triangle of a square matrix."
        return Unreadable(f"{why} {RAW}")
    return Triangle(packed, width)
