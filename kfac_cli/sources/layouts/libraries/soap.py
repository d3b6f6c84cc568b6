"""SOAP, the original and pytorch_optimizer's: `state/<i>/{GG,Q}/<axis>` and `exp_avg_sq`."""

from collections.abc import Iterator

from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import Parameter, numbered, parameters, states_with
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number

LIBRARY = Library("SOAP", "the GG matrices as stored; Q holds eigenvectors")


def find(tree: Node) -> Iterator[Node]:
    return states_with(tree, lambda state: any(node.content for node in numbered(state["GG"])))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    blocks = []
    for parameter in parameters(reader, reader.root):
        state = parameter.state
        parts = [
            Axis(reader.square(node), eigenvectors=reader.square(state["Q"][node.key]))
            for node in numbered(state["GG"])
        ]
        corrected = reader.take(state["exp_avg_sq"]) if state["GG"] else None
        blocks.append(
            parameter.block(state, parts, corrected=corrected, schedule=_schedule(parameter))
        )
    return LIBRARY, blocks


def _schedule(parameter: Parameter) -> RefreshSchedule:
    state, group = parameter.state, parameter.group
    step = whole_number(state["step"])
    if step is None and (calls := whole_number(group["step"])):
        step = (
            calls - 1
        )  # the first call only sets up the basis, and the original does not count it
    period = whole_number(state["precondition_frequency"] or group["precondition_frequency"])
    return RefreshSchedule(True, step, period, decay=state["shampoo_beta"].number, iterative=True)
