"""timm's Kron: `state/<i>/Q/<axis>`, PSGD's triangle or its diagonal, beside `update_counter`."""

from collections.abc import Iterator

from kfac_cli.model.layer import Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.libraries.pytorch_optimizer import kron_axis
from kfac_cli.sources.layouts.nodes import numbered, whole_number
from kfac_cli.sources.layouts.optimiser import optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("timm", "Kron's triangular Q as stored")


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which some parameter has triangles."""
    return optimisers_with(tree, lambda state: bool(_triangles(state)))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each parameter."""
    layers = []
    for parameter in parameters(reader, reader.root):
        state = parameter.state
        axes = [kron_axis(reader, node) for node in _triangles(state)]
        # It refreshes at a rate that changes, by a function that is not saved.
        schedule = RefreshSchedule(lags=True, step=whole_number(state["step"]))
        layers.append(parameter.layer(state, axes, schedule=schedule))
    return LIBRARY, layers


def _triangles(state: Node) -> list[Node]:
    """Return Q for each axis. The other libraries' Kron saves its einsum expressions too."""
    if not state["update_counter"] or state["exprs"] or state["expressions"]:
        return []
    return [node for node in numbered(state["Q"]) if node.content]
