"""Distributed Shampoo: `.../shampoo/factor_matrices/<j>`, and what its three modes derive.

It cuts a large parameter into blocks, `state/<parameter>/block_<i>`. Each block is a Layer here.
"""

import math
import re
from collections.abc import Iterator

from kfac_cli.model.arrays import LazyArray, Shape, triangle_width
from kfac_cli.model.laws import Laws
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Triangle
from kfac_cli.sources.layouts.models import weight_named
from kfac_cli.sources.layouts.nodes import numbered, shape_of, whole_number
from kfac_cli.sources.layouts.optimiser import Parameter, momentum_shape, parameters
from kfac_cli.sources.layouts.reader import CORRECTED, RAW_ADVICE, LayoutReader

# The classes of config whose arithmetic is known. Any other gets only the tests that need none.
# A config that was saved as a dict, or not at all, is taken for the default.
KNOWN_CONFIGS = re.compile(
    r"(RootInv|Eigendecomposed|EigenvalueCorrected)?(KL)?ShampooPreconditionerConfig|dict|"
)
# Those that add plain outer products to the factors. KL-Shampoo has the same keys, so only the
# config's class can tell.
PLAIN_CONFIGS = re.compile(
    r"(RootInv|Eigendecomposed|EigenvalueCorrected)?ShampooPreconditionerConfig"
)
# The classes of solver that reach their answer in one refresh.
DIRECT_SOLVERS = re.compile(r"Eigen(Config|hEigendecompositionConfig)|Eigh\w+|dict|")


def find(tree: Node) -> Iterator[Node]:
    """Yield `tree` itself if any block lies under it, as blocks may be saved with no optimiser."""
    if _blocks(tree):
        yield tree


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each block of each parameter."""
    blocks = _blocks(reader.root)
    by_state = _parameters_by_state(reader, blocks)
    # Earlier versions keep a group's counter with its first parameter alone.
    group_steps: dict[Node, Node] = {}
    for parameter in by_state.values():
        if parameter.state["step"]:
            group_steps[parameter.group] = parameter.state["step"]

    parameter_count = len({block.parent for block in blocks})
    layers = []
    for block in blocks:
        parameter = by_state.get(block.parent) or Parameter(block.parent, Node())
        step = parameter.state["step"] or group_steps.get(parameter.group, Node())
        schedule = _schedule(parameter.group, whole_number(step))
        schedule = schedule._replace(shared_by=parameter_count)
        layers.append(_layer(reader, block, parameter, schedule))

    factors = [entry for layer in layers for entry in layer.covariances]
    packed = [entry for entry in factors if isinstance(entry.array, Triangle)]
    action = f"{len(packed)} upper triangles unpacked" if packed else "factors as stored"
    return Library("Distributed Shampoo", action), layers


def _blocks(tree: Node) -> list[Node]:
    """Return the blocks at or under `tree` that have factors."""
    return [node for node in tree.holding("shampoo") if _factors(node)]


def _factors(block: Node) -> list[Node]:
    return [node for node in numbered(block["shampoo/factor_matrices"]) if node.content]


def _parameters_by_state(reader: LayoutReader, blocks: list[Node]) -> dict[Node, Parameter]:
    """Return the parameters of every optimiser that one of `blocks` lies in."""
    containers = [block.parent.parent for block in blocks]
    optimisers = dict.fromkeys(node.parent for node in containers if node.key == "state")
    by_state = {}
    for optimiser in optimisers:
        for parameter in parameters(reader, optimiser, _parameter_shape):
            by_state[parameter.state] = parameter
    return by_state


def _layer(
    reader: LayoutReader, block: Node, parameter: Parameter, schedule: RefreshSchedule
) -> Layer:
    """Return the layer of one block, with an axis for each of its factors."""
    shampoo = block["shampoo"]
    factors = _factors(block)
    # The decay is known only where the settings were saved and understood.
    exponents = _exponents(block, parameter.group) if schedule.decay else []
    knows_exponents = len(exponents) == len(factors)

    axes = []
    for index, factor in enumerate(factors):
        inverse = shampoo["inv_factor_matrices"][factor.key]
        axis = Axis(
            reader.square(factor, array=_unpacked(factor.content)),
            eigenvectors=reader.square(shampoo["factor_matrices_eigenvectors"][factor.key]),
            eigenvalues=reader.take(shampoo["factor_matrices_eigenvalues"][factor.key]),
            inverse=reader.square(inverse, array=_unpacked(inverse.content)),
            exponent=exponents[index] if knows_exponents else None,
        )
        axes.append(axis)

    # It multiplies gradients in their own type, however wide the sum that it adds them to.
    summed_in = _gradient_type(reader, block, parameter)
    corrected = reader.take(shampoo[CORRECTED])
    laws = Laws()
    if PLAIN_CONFIGS.fullmatch(_class_name(parameter.group["preconditioner_config"])):
        laws = Laws(equal_traces=True, moment_sums_to_trace=corrected is not None)
    return parameter.layer(
        block, axes, corrected=corrected, schedule=schedule, laws=laws, summed_in=summed_in
    )


def _gradient_type(reader: LayoutReader, block: Node, parameter: Parameter) -> str | None:
    """Return the type of a block's gradients, if anything that has that type was saved.

    The block's own arrays have it, whichever of them the settings call for, and so has the weight.
    """
    nodes = [block["filtered_grad"], *block]
    if parameter.name and (weight := weight_named(reader.models, parameter.name)):
        nodes.append(weight)
    for node in nodes:
        if isinstance(node.content, LazyArray) and node.content.ndim:
            return node.content.dtype
    return None


def _schedule(group: Node, step: int | None) -> RefreshSchedule:
    """Return the schedule that a parameter group's settings describe."""
    config = group["preconditioner_config"]
    solver = config["amortized_computation_config"]
    uses_pseudo_inverse = "Pseudo" in solver["rank_deficient_stability_config"].kind
    if uses_pseudo_inverse or not KNOWN_CONFIGS.fullmatch(_class_name(config)):
        return RefreshSchedule(lags=True, step=step, epsilon=None, iterative=True)

    period = whole_number(group["precondition_frequency"])
    start = group["start_preconditioning_step"]
    # Given a tolerance, an eigensolver skips the refreshes that would change little.
    skips_refreshes = "Eigen" in solver.kind and bool(solver["tolerance"].number)
    # An infinite start, which is no number here, turns preconditioning off.
    never_starts = bool(start) and start.number is None
    corrects_bias = group["use_bias_correction"].value is not False
    # The higher-order solver adds an epsilon of its own, where earlier versions add the group's.
    epsilon = group["epsilon"].number
    if own_epsilon := solver["abs_epsilon"].number:
        epsilon = max(own_epsilon, epsilon or 0.0)
    return RefreshSchedule(
        lags=True,
        step=step,
        period=None if skips_refreshes or never_starts else period,
        start=whole_number(start) or period or 0,
        decay=group["betas/1"].number,
        debiased=corrects_bias and not config["drop_weighting_factor_on_gsquare"].value,
        epsilon=epsilon,
        relative_epsilon=solver["rel_epsilon"].number or 0.0,
        scaled=bool(config["use_trace_scaling"].value),
        iterative=not DIRECT_SOLVERS.fullmatch(_class_name(solver)),
    )


def _class_name(node: Node) -> str:
    return node.kind.rpartition(".")[2]


def _exponents(block: Node, group: Node) -> list[float]:
    """Return the exponent of each of a block's roots, or nothing where they cannot be told.

    For a block with k axes it is -1 / (2 k), unless the settings override it.
    """
    if _uses_earlier_overrides(group):
        return []
    overrides = group["preconditioner_config/inverse_exponent_override"]
    if not overrides.children:
        order = len(_factors(block))
        return [-1 / (2 * order)] * order

    # An override is given by the block's order, and then for all of its axes or for each.
    order = len(momentum_shape(block) or shape_of(block["adagrad"]) or ())
    exponents = []
    for axis in range(order):
        override = overrides[order][axis] or overrides[order]
        magnitude = 1 / (2 * order) if override.number is None else override.number
        # An axis whose exponent is 0 has no factor.
        if magnitude:
            exponents.append(-magnitude)
    return exponents


def _uses_earlier_overrides(group: Node) -> bool:
    """Return whether the exponents are changed by a setting that only earlier versions have."""
    for setting in (group["inv_root_override"], group["preconditioner_config/ignored_dims"]):
        if setting.value or setting.children:
            return True
    return group["exponent_multiplier"].value not in (None, 1)


def _parameter_shape(state: Node) -> Shape | None:
    """Return the shape of a parameter's one block, or else the number of entries in them all."""
    shapes = [_block_shape(node) for node in state if "block_" in node.key]
    if not shapes or not all(shapes):
        return None
    if len(shapes) == 1:
        return shapes[0]
    return (sum(math.prod(shape) for shape in shapes),)


def _block_shape(block: Node) -> Shape:
    """Return the shape of a block's momentum, or else the widths of its factors, 0 if unknown."""
    if shape := momentum_shape(block):
        return shape
    widths = []
    for node in _factors(block):
        factor = _unpacked(node.content)
        shape = factor.shape if isinstance(factor, LazyArray | Unreadable) else None
        widths.append(shape[0] if shape else 0)
    return tuple(widths)


def _unpacked(content: Content | None) -> Content | None:
    """Return an upper triangle [n (n + 1) / 2] as a matrix [n, n], and anything else as it is."""
    if not isinstance(content, LazyArray) or content.ndim != 1:
        return content
    width = triangle_width(content.size)
    if width is None:
        reason = f"its {content.size} entries are not the upper triangle of a square matrix."
        return Unreadable(f"{reason} {RAW_ADVICE}")
    return Triangle(content, width)
