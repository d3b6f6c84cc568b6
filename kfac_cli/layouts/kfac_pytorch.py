"""kfac-pytorch: a preconditioner's state dict, with `layers/<module>/{A,G}` and `damping`."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.layouts.claim import Claim
from kfac_cli.model.snapshot import Block, Library
from kfac_cli.model.tree import Node
from kfac_cli.text import join, some

# One of these tells the layout from someone's own dict of layers. Any but `steps` may be absent,
# because the library does not save a hyperparameter that is given as a function.
SIBLINGS = "steps", "damping", "factor_decay", "factor_update_steps"


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding(*SIBLINGS) if any(node["layers"].holding("A", "G")))


def read(claim: Claim) -> tuple[Library, list[Block]]:
    layers, blocks, unset = claim.root["layers"], [], list[str]()
    for node in layers.holding("A", "G"):
        module = layers.path_to(node)
        a, g = (claim.square(node[side], name=join(module, side)) for side in "AG")
        blocks.append(claim.layer(module, a, g))
        unset += [join(module, side) for side in "AG" if node[side] and not node[side].content]
    damping, action = claim.root["damping"].number, "factors as stored"
    damping = damping if damping is not None and damping >= 0 else None
    if damping is not None:
        action += f"; it records damping {damping:g}"
    if unset:
        action += f"; not computed yet (None): {some(unset)}"
    return Library("kfac-pytorch", action, DampingMode.EXACT, damping), blocks
