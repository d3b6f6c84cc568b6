"""SOAP, the original and pytorch_optimizer's: `state/<i>/{GG,Q}/<axis>` and `exp_avg_sq`."""

from collections.abc import Iterator

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, whole_number
from kfac_cli.sources.layouts.optimiser import Parameter, optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("SOAP", "the GG matrices as stored; Q holds eigenvectors")


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which some parameter has a list `GG` of arrays."""
    return optimisers_with(tree, lambda state: any(node.content for node in numbered(state["GG"])))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each parameter."""
    layers = []
    for parameter in parameters(reader, reader.root):
        state = parameter.state
        axes = [
            Axis(reader.square(factor), eigenvectors=reader.square(state["Q"][factor.key]))
            for factor in numbered(state["GG"])
        ]
        # Adam's second moment is kept in the eigenbasis, so it serves as corrected eigenvalues.
        corrected = reader.take(state["exp_avg_sq"]) if state["GG"] else None
        schedule = _schedule(parameter)
        layers.append(parameter.layer(state, axes, corrected=corrected, schedule=schedule))
    return LIBRARY, layers


def _schedule(parameter: Parameter) -> RefreshSchedule:
    """Return the schedule. The original keeps it in the state, pytorch_optimizer in the group."""
    state = parameter.state
    group = parameter.group
    step = whole_number(state["step"])
    if step is None and (calls := whole_number(group["step"])):
        # The first call only sets up the basis, and the original does not count it.
        step = calls - 1
    return RefreshSchedule(
        lags=True,
        step=step,
        period=whole_number(state["precondition_frequency"] or group["precondition_frequency"]),
        decay=state["shampoo_beta"].number,
        iterative=True,
    )
