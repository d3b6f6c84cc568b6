"""pytorch_optimizer's Shampoo, ScalableShampoo and Kron. Its other methods have modules apart."""

import re
from collections.abc import Iterator

from kfac_cli.model.arrays import Shape
from kfac_cli.model.laws import Laws
from kfac_cli.model.layer import Axis, Layer, Library, Packing
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import axes_of, numbered, rows_of, whole_number
from kfac_cli.sources.layouts.optimiser import (
    Parameter,
    momentum_shape,
    optimisers_with,
    parameters,
)
from kfac_cli.sources.layouts.reader import LayoutReader

# `pre_cond_0`, or else `precond_0` for torch-optimizer, whose exponent is twice as large.
SHAMPOO_FACTOR = re.compile(r"pre_?cond_\d+")


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser that keeps the curvature of one of the three methods."""
    return optimisers_with(tree, _has_curvature)


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each parameter that has curvature."""
    layers = []
    methods: set[str] = set()
    for parameter in parameters(reader, reader.root, _parameter_shape):
        state = parameter.state
        # Neither Shampoo records how often it refreshes its roots.
        step = whole_number(state["step"] or parameter.group["step"])
        schedule = RefreshSchedule(lags=True, step=step)
        if _shampoo_factors(state):
            methods.add("Shampoo")
            layers.append(_shampoo_layer(reader, parameter, schedule))
        elif _scalable_factors(state):
            methods.add("ScalableShampoo")
            layers.append(_scalable_layer(reader, parameter, schedule))
        elif _kron_triangles(state):
            methods.add("Kron")
            layers.append(_kron_layer(reader, parameter, schedule))
    method = " and ".join(sorted(methods))
    return Library("pytorch_optimizer", f"{method}'s state as stored"), layers


def _has_curvature(state: Node) -> bool:
    return bool(_shampoo_factors(state) or _scalable_factors(state) or _kron_triangles(state))


def _shampoo_factors(state: Node) -> list[Node]:
    """Return Shampoo's factors in a parameter's state, each of which has its root next to it."""
    factors = [node for node in state if node.content and SHAMPOO_FACTOR.fullmatch(node.key)]
    return [node for node in factors if state[f"inv_{node.key}"]]


def _shampoo_layer(reader: LayoutReader, parameter: Parameter, schedule: RefreshSchedule) -> Layer:
    """Return Shampoo's layer, whose factors are plain sums that never decay.

    It has no laws. Some versions precondition the gradient along one axis before they add it to the
    next one's factor, and nothing that is saved tells the versions apart.
    """
    state = parameter.state
    factors = _shampoo_factors(state)
    exponent = None
    # These two keys together tell pytorch_optimizer from the libraries with other exponents.
    if state["pre_cond_0"] and parameter.group["matrix_eps"]:
        exponent = -1 / (2 * len(factors))
    axes = []
    for factor in factors:
        covariance = reader.square(factor)
        inverse = reader.square(state[f"inv_{factor.key}"])
        axes.append(Axis(covariance, inverse=inverse, exponent=exponent))
    return parameter.layer(state, axes, schedule=schedule._replace(decay=1.0))


def _scalable_factors(state: Node) -> list[Node]:
    """Return ScalableShampoo's factors: a list of them, or one stack if all are of one width."""
    statistics = state["pre_conditioner/statistics"]
    return [node for node in (statistics, *numbered(statistics)) if node.content]


def _scalable_layer(reader: LayoutReader, parameter: Parameter, schedule: RefreshSchedule) -> Layer:
    """Return ScalableShampoo's layer, with the settings that its preconditioner object keeps."""
    preconditioner = parameter.state["pre_conditioner"]
    root_order = preconditioner["exponent_for_pre_conditioner"].number
    exponent = -1 / root_order if root_order else None
    inverses = preconditioner["pre_conditioners"]
    axes = []
    for factor in _scalable_factors(parameter.state):
        inverse = inverses if inverses.content else inverses[factor.key]
        axes.append(
            Axis(reader.matrices(factor), inverse=reader.matrices(inverse), exponent=exponent)
        )
    schedule = schedule._replace(
        decay=preconditioner["beta2"].number,
        relative_epsilon=preconditioner["matrix_eps"].number or 0.0,
        iterative=not preconditioner["use_svd"].value,
    )
    # The list runs through all the parameter's blocks, and only the traces of one block agree.
    start = preconditioner["matrix_eps"].number
    laws = Laws()
    if start is not None and len(axes) == preconditioner["rank"].number:
        laws = Laws(equal_traces=True, start=start)
    return parameter.layer(parameter.state, axes, schedule=schedule, laws=laws)


def _kron_triangles(state: Node) -> list[Node]:
    """Return Kron's Q for each axis. SOAP has a Q too, but with GG and no einsum expressions."""
    has_expressions = state["expressions"] or state["exprs"]
    if not has_expressions or state["GG"]:
        return []
    return [node for node in numbered(state["Q"]) if node.content]


def _kron_layer(reader: LayoutReader, parameter: Parameter, schedule: RefreshSchedule) -> Layer:
    axes = [kron_axis(reader, node) for node in _kron_triangles(parameter.state)]
    return parameter.layer(parameter.state, axes, schedule=schedule)


def kron_axis(reader: LayoutReader, triangle: Node) -> Axis:
    """Return an axis of Kron's, which has a triangle [n, n] or only its diagonal [n]."""
    packing: Packing = "square" if axes_of(triangle) > 1 else "diagonal"
    return Axis(triangle=reader.take(triangle), packing=packing)


def _parameter_shape(state: Node) -> Shape | None:
    """Return the shape of a parameter's momentum, or else the widths of Shampoo's factors."""
    widths = tuple(rows_of(node) for node in _shampoo_factors(state))
    return momentum_shape(state) or widths or None
