"""Laplace: a state dict whose `H` lists `[G, A]` for a weight and `[G]` for a bias."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.layouts.claim import Claim
from kfac_cli.model.snapshot import Block, Library
from kfac_cli.model.tree import Node

# The prior precision is added to the product's eigenvalues, which is exact damping.
LIBRARY = Library("Laplace", "factors as stored, named by their place in H", DampingMode.EXACT)


def find(tree: Node) -> Iterator[Node]:
    for node in tree.holding("H"):
        sides = {x.key for item in _items(node) for x in item if x.content and x.key.isdecimal()}
        if sides and sides <= {"0", "1"}:
            yield node


def read(claim: Claim) -> tuple[Library, list[Block]]:
    blocks = []
    for item in _items(claim.root):
        g, a = (claim.square(item[i], name=f"{item.key}/{side}") for i, side in enumerate("GA"))
        blocks.append(claim.layer(item.key, a, g))
    return LIBRARY, blocks


def _items(root: Node) -> list[Node]:
    return [item for item in root["H"] if item.key.isdecimal()]
