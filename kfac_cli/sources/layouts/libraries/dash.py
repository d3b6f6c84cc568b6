"""pytorch_optimizer's DASH: `state/<i>/blocks/<k>/{statistics,inverse_roots}/<j>`, as stacks.

It is Shampoo, with the blocks of one shape stacked. Each such set of blocks is a Layer here. It has
a stack [blocks, n, n] for each axis, or one of twice the length if the blocks are square.
"""

from collections.abc import Iterator

from kfac_cli.model.arrays import Shape
from kfac_cli.model.laws import Laws
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, whole_number
from kfac_cli.sources.layouts.optimiser import Parameter, optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("pytorch_optimizer", "DASH's stacks as stored")
LAWS = Laws(equal_traces=True)


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which some parameter has blocks with statistics."""
    return optimisers_with(tree, lambda state: bool(_blocks(state)))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each set of blocks of each parameter."""
    every = parameters(reader, reader.root, _parameter_shape)
    layers = []
    for parameter in every:
        schedule = _schedule(parameter.group, len(every))
        for blocks in _blocks(parameter.state):
            axes = [
                Axis(
                    reader.matrices(stack),
                    inverse=reader.matrices(blocks["inverse_roots"][stack.key]),
                    exponent=_exponent(parameter),
                )
                for stack in numbered(blocks["statistics"])
            ]
            layers.append(parameter.layer(blocks, axes, schedule=schedule, laws=LAWS))
    return LIBRARY, layers


def _blocks(state: Node) -> list[Node]:
    if not state["one_sided"]:
        return []
    return [node for node in numbered(state["blocks"]) if node["statistics/0"].content]


def _is_exact(group: Node) -> bool:
    """Return whether the roots come from `eigh`. Newton's method makes a fixed number of steps."""
    return group["inverse_root_method"].value == "eigh"


def _exponent(parameter: Parameter) -> float | None:
    """Return the roots' exponent, or None where the solver may have stopped far short of it."""
    if not _is_exact(parameter.group):
        return None
    return -1 / 2 if parameter.state["one_sided"].value else -1 / 4


def _schedule(group: Node, parameter_count: int) -> RefreshSchedule:
    epsilon = group["matrix_eps"].number
    return RefreshSchedule(
        lags=True,
        step=whole_number(group["step"]),
        period=whole_number(group["precondition_frequency"]),
        start=whole_number(group["start_preconditioning_step"]) or 1,
        decay=group["betas/1"].number,
        # It adds its epsilon to the factor, and then again to the eigenvalues.
        epsilon=None if epsilon is None else 2 * epsilon,
        iterative=not _is_exact(group),
        shared_by=parameter_count,
    )


def _parameter_shape(state: Node) -> Shape | None:
    """Return the shape of the matrix that a parameter was taken for, or (n,) for a vector."""
    shape = tuple(whole_number(length) or 0 for length in numbered(state["shape"]))
    if state["one_sided"].value:
        shape = shape[:1]
    return shape or None
