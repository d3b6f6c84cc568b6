"""curvlinops: a K-FAC operator's state dict, with `{input,gradient}_covariances/<module>`."""

from collections.abc import Iterator

from kfac_cli.layouts.claim import Claim
from kfac_cli.model.snapshot import Block, Entry, Library
from kfac_cli.model.tree import Node
from kfac_cli.text import join

SIDES = {"A": "input_covariances", "G": "gradient_covariances"}


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding(SIDES["A"]) if node[SIDES["G"]])


def read(claim: Claim) -> tuple[Library, list[Block]]:
    def factor(module: str, side: str) -> Entry | None:
        return claim.square(claim.root[SIDES[side]][module], name=join(module, side))

    # A model that is itself one layer has the empty name.
    modules = {module for key in SIDES.values() for module in claim.root[key].leaves()}
    action = "factors as stored, A per sample and G per example"
    if not modules:
        action = "its covariances are empty, as after EKFAC, which keeps only eigenvectors"
    blocks = [claim.layer(module, factor(module, "A"), factor(module, "G")) for module in modules]
    return Library("curvlinops", action), blocks
