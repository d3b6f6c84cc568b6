"""SOAP: an optimiser's state dict, with a factor for each axis in `state/<i>/GG/<axis>`."""

from collections.abc import Iterator

from kfac_cli.layouts.claim import Claim
from kfac_cli.model.snapshot import Block, Library, Part
from kfac_cli.model.tree import Node

LIBRARY = Library("SOAP", "the GG matrices as stored; Q holds eigenvectors")


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding("state") if any(map(_factors, node["state"])))


def read(claim: Claim) -> tuple[Library, list[Block]]:
    return LIBRARY, [
        Block(state.path, tuple(Part(claim.square(node)) for node in _factors(state)))
        for state in claim.root["state"]
    ]


def _factors(state: Node) -> list[Node]:
    return [node for node in state["GG"] if node.content and node.key.isdecimal()]
