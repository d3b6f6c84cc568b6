"""The Distributed Shampoo for optax: `stats/<parameter>/{statistics,preconditioners}/<j>`.

It saves none of its settings, so neither a root's exponent nor its age is known. Nor is the
multiple of I that its factors began as, or where one block's factors end, so it has no laws.
"""

from collections.abc import Iterator

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, whole_number
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("optax Distributed Shampoo", "statistics as stored")
# A pickle keeps only the positions of the fields of these named tuples.
NAMED_TUPLES = ".ShampooState", ".ParameterStats"
POSITIONS = {"count": 0, "stats": 1, "statistics": 1, "preconditioners": 2}


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser's state that has statistics for some parameter."""
    for node in tree.walk():
        may_be_state = "stats" in node.children or node.kind.endswith(".ShampooState")
        if may_be_state and any(_parameter_states(node)):
            yield node


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each parameter that has statistics."""
    stats = _field(reader.root, "stats")
    step = whole_number(_field(reader.root, "count"))
    schedule = RefreshSchedule(lags=True, step=step, epsilon=None, iterative=True)

    layers = []
    for state in _parameter_states(reader.root):
        inverses = _field(state, "preconditioners")
        axes = tuple(
            Axis(reader.square(factor), inverse=reader.square(inverses[factor.key]))
            for factor in numbered(_field(state, "statistics"))
        )
        name = stats.path_to(state).removeprefix("params/").replace("/", ".")
        if name:
            reader.model_names.update(dict.fromkeys(state.walk(), name))
        layers.append(Layer(state.path, axes, model_name=name or None, schedule=schedule))
    return LIBRARY, layers


def _field(node: Node, name: str) -> Node:
    """Return a field by its name, or by its position if `node` is a pickled named tuple."""
    if node.kind.endswith(NAMED_TUPLES) and not node[name]:
        return node[POSITIONS[name]]
    return node[name]


def _parameter_states(root: Node) -> Iterator[Node]:
    """Yield the state of each parameter that has both statistics and preconditioners."""
    for node in _field(root, "stats").walk():
        if not node.children:
            continue
        first_factor = _field(node, "statistics")[0]
        if first_factor.content and _field(node, "preconditioners"):
            yield node
