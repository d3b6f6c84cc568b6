"""pytorch_optimizer's Shampoo, ScalableShampoo and Kron. Its SOAP is laid out as the original."""

import re
from collections.abc import Iterator

from kfac_cli.model.arrays import Shape
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import (
    Parameter,
    momentum_shape,
    numbered,
    parameters,
    shape_of,
    states_with,
)
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number

# The second spelling is that of torch-optimizer, whose exponent is twice as large.
FACTOR = re.compile(r"pre(_?)cond_\d+")


def find(tree: Node) -> Iterator[Node]:
    return states_with(tree, lambda state: _sums(state) or _statistics(state) or _triangles(state))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    blocks = {}
    for parameter in parameters(reader, reader.root, _shape):
        state = parameter.state
        # Neither Shampoo records how often it refreshes its roots.
        schedule = RefreshSchedule(
            lags=True, step=whole_number(state["step"] or parameter.group["step"])
        )
        if _sums(state):
            blocks[_shampoo(reader, parameter, schedule)] = "Shampoo"
        elif _statistics(state):
            blocks[_scalable(reader, parameter, schedule)] = "ScalableShampoo"
        elif _triangles(state):
            parts = [
                Axis(
                    triangle=reader.take(q),
                    packing="square" if (shape_of(q) or ())[1:] else "diagonal",
                )
                for q in _triangles(state)
            ]
            blocks[parameter.block(state, parts, schedule=schedule)] = "Kron"
    return Library("pytorch_optimizer", f"{max(blocks.values())}'s state as stored"), [*blocks]


def _shampoo(reader: LayoutReader, parameter: Parameter, schedule: RefreshSchedule) -> Layer:
    state, sums = parameter.state, _sums(parameter.state)
    exponent = (
        -1 / (2 * len(sums)) if state["pre_cond_0"] and parameter.group["matrix_eps"] else None
    )
    parts = [
        Axis(
            reader.square(node), inverse=reader.square(state[f"inv_{node.key}"]), exponent=exponent
        )
        for node in sums
    ]
    return parameter.block(state, parts, schedule=schedule._replace(decay=1.0))


def _scalable(reader: LayoutReader, parameter: Parameter, schedule: RefreshSchedule) -> Layer:
    held = parameter.state["pre_conditioner"]
    power, roots = held["exponent_for_pre_conditioner"].number, held["pre_conditioners"]
    parts = [
        Axis(
            reader.matrices(node),
            inverse=reader.matrices(roots if roots.content else roots[node.key]),
            exponent=-1 / power if power else None,
        )
        for node in _statistics(parameter.state)
    ]
    schedule = schedule._replace(
        decay=held["beta2"].number,
        relative_epsilon=held["matrix_eps"].number or 0.0,
        iterative=not held["use_svd"].value,
    )
    return parameter.block(parameter.state, parts, schedule=schedule)


def _sums(state: Node) -> list[Node]:
    return [x for x in state if x.content and FACTOR.fullmatch(x.key) and state[f"inv_{x.key}"]]


def _statistics(state: Node) -> list[Node]:
    """A list, or one stack where all are of one width."""
    held = state["pre_conditioner/statistics"]
    return [node for node in (held, *numbered(held)) if node.content]


def _triangles(state: Node) -> list[Node]:
    marked = (state["expressions"] or state["exprs"]) and not state["GG"]
    return [node for node in numbered(state["Q"]) if node.content] if marked else []


def _shape(state: Node) -> Shape | None:
    widths = tuple((shape_of(node) or (0,))[0] for node in _sums(state))
    return momentum_shape(state) or widths or None
