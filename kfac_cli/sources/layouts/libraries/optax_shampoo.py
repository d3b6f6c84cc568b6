"""The Distributed Shampoo for optax: `stats/<parameter>/{statistics,preconditioners}/<j>`.

It saves none of its settings, so neither a root's exponent nor its age is known.
"""

from collections.abc import Iterator

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import numbered
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number

LIBRARY = Library("optax Distributed Shampoo", "statistics as stored")


def find(tree: Node) -> Iterator[Node]:
    roots = (x for x in tree.walk() if "stats" in x.children or x.kind.endswith(".ShampooState"))
    return (root for root in roots if any(_states(root)))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    stats, blocks = _field(reader.root, "stats", 1), []
    schedule = RefreshSchedule(
        True, whole_number(_field(reader.root, "count", 0)), epsilon=None, iterative=True
    )
    for state in _states(reader.root):
        roots = _field(state, "preconditioners", 2)
        parts = tuple(
            Axis(reader.square(node), inverse=reader.square(roots[node.key]))
            for node in numbered(_field(state, "statistics", 1))
        )
        layer = stats.path_to(state).removeprefix("params/").replace("/", ".")
        reader.owners |= dict.fromkeys(state.walk(), layer) if layer else {}
        blocks.append(Layer(state.path, parts, model_name=layer or None, schedule=schedule))
    return LIBRARY, blocks


def _field(node: Node, name: str, position: int) -> Node:
    """A pickle keeps only the positions of a named tuple's fields."""
    named_tuple = node.kind.endswith((".ShampooState", ".ParameterStats")) and not node[name]
    return node[position if named_tuple else name]


def _states(root: Node) -> Iterator[Node]:
    for node in _field(root, "stats", 1).walk():
        if (
            node.children
            and _field(node, "statistics", 1)[0].content
            and _field(node, "preconditioners", 2)
        ):
            yield node
