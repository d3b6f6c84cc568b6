"""Distributed Shampoo: `.../shampoo/factor_matrices/<j>`, and what its three modes derive."""

import math
import re
from collections.abc import Iterator

from kfac_cli.model.arrays import LazyArray, Shape, triangle_width
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Triangle
from kfac_cli.sources.layouts.optimiser import (
    Parameter,
    momentum_shape,
    numbered,
    parameters,
    shape_of,
)
from kfac_cli.sources.layouts.reader import CORRECTED, RAW, LayoutReader, whole_number

# The settings whose arithmetic is known. Any other gets only the tests that need none.
CONFIGS = re.compile(
    r"(RootInv|Eigendecomposed|EigenvalueCorrected)?(KL)?ShampooPreconditionerConfig|dict|"
)
DIRECT = re.compile(r"Eigen(Config|hEigendecompositionConfig)|Eigh\w+|dict|")


def find(tree: Node) -> Iterator[Node]:
    if any(map(_factors, tree.holding("shampoo"))):
        yield tree


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    homes = [*filter(_factors, reader.root.holding("shampoo"))]
    roots = {home.parent.parent.parent: None for home in homes if home.parent.parent.key == "state"}
    owners = {p.state: p for root in roots for p in parameters(reader, root, _shape)}
    # Earlier versions keep a group's counter with its first parameter alone.
    steps = {p.group: p.state["step"] for p in owners.values() if p.state["step"]}
    blocks = []
    for home in homes:
        owner = owners.get(home.parent) or Parameter(home.parent, Node())
        step = whole_number(owner.state["step"] or steps.get(owner.group, Node()))
        blocks.append(_block(reader, home, owner, _schedule(owner.group, step)))
    packed = sum(isinstance(e.array, Triangle) for block in blocks for e in block.covariances)
    action = f"{packed} upper triangles unpacked" if packed else "factors as stored"
    return Library("Distributed Shampoo", action), blocks


def _block(
    reader: LayoutReader, home: Node, parameter: Parameter, schedule: RefreshSchedule
) -> Layer:
    held = home["shampoo"]
    exponents, parts = _exponents(home, parameter.group) if schedule.decay else [], []
    for j, node in enumerate(_factors(home)):
        root = held["inv_factor_matrices"][node.key]
        part = Axis(
            reader.square(node, array=_unpacked(node.content)),
            eigenvectors=reader.square(held["factor_matrices_eigenvectors"][node.key]),
            eigenvalues=reader.take(held["factor_matrices_eigenvalues"][node.key]),
            inverse=reader.square(root, array=_unpacked(root.content)),
            exponent=exponents[j] if len(exponents) == len(_factors(home)) else None,
        )
        parts.append(part)
    # It multiplies gradients in their own type, however wide the sum that it adds them to.
    terms = getattr(home["filtered_grad"].content, "dtype", None)
    corrected = reader.take(held[CORRECTED])
    return parameter.block(home, parts, corrected=corrected, schedule=schedule, summed_in=terms)


def _schedule(group: Node, step: int | None) -> RefreshSchedule:
    config = group["preconditioner_config"]
    solver = config["amortized_computation_config"]
    if (
        not CONFIGS.fullmatch(_kind(config))
        or "Pseudo" in solver["rank_deficient_stability_config"].kind
    ):
        return RefreshSchedule(lags=True, step=step, epsilon=None, iterative=True)
    period = whole_number(group["precondition_frequency"])
    start = group["start_preconditioning_step"]
    # Given a tolerance, an eigensolver skips the refreshes that would change little.
    skips = "Eigen" in solver.kind and bool(solver["tolerance"].number)
    # An infinite start, which is no number here, turns preconditioning off.
    timed = not skips and (not start or start.number is not None)
    return RefreshSchedule(
        lags=True,
        step=step,
        period=period if timed else None,
        start=whole_number(start) or period or 0,
        decay=group["betas/1"].number,
        debiased=group["use_bias_correction"].value is not False
        and not config["drop_weighting_factor_on_gsquare"].value,
        epsilon=group["epsilon"].number,
        relative_epsilon=solver["rel_epsilon"].number or 0.0,
        scaled=bool(config["use_trace_scaling"].value),
        iterative=not DIRECT.fullmatch(_kind(solver)),
    )


def _exponents(home: Node, group: Node) -> list[float]:
    """One for each factor, or none where they cannot be told."""
    overrides, count = group["preconditioner_config/inverse_exponent_override"], len(_factors(home))
    # Earlier versions' ways to change the exponent.
    older = group["inv_root_override"], group["preconditioner_config/ignored_dims"]
    if any(x.value or x.children for x in older) or group["exponent_multiplier"].value not in (
        None,
        1,
    ):
        return []
    if not overrides.children:
        return [-1 / (2 * count)] * count
    if not (order := len(momentum_shape(home) or shape_of(home["adagrad"]) or ())):
        return []
    given = [overrides[order][axis] or overrides[order] for axis in range(order)]
    chosen = (1 / (2 * order) if x.number is None else x.number for x in given)
    return [-exponent for exponent in chosen if exponent]  # an axis with exponent 0 has no factor


def _kind(node: Node) -> str:
    return node.kind.rpartition(".")[2]


def _factors(block: Node) -> list[Node]:
    return [node for node in numbered(block["shampoo/factor_matrices"]) if node.content]


def _shape(state: Node) -> Shape | None:
    """That of its one block, or else the number of entries in them all."""
    shapes = []
    for home in (node for node in state if "block_" in node.key):
        factors = (
            getattr(_unpacked(node.content), "shape", None) or (0,) for node in _factors(home)
        )
        shapes.append(momentum_shape(home) or tuple(shape[0] for shape in factors))
    if not shapes or not all(shapes):
        return None
    return (sum(map(math.prod, shapes)),) if shapes[1:] else shapes[0]


def _unpacked(packed: Content | None) -> Content | None:
    if not isinstance(packed, LazyArray) or packed.ndim != 1:
        return packed
    if (width := triangle_width(packed.size)) is None:
        why = f"its {packed.size} entries are not the upper triangle of a square matrix."
        return Unreadable(f"{why} {RAW}")
    return Triangle(packed, width)
