"""kfac-jax: an optimiser's state, whose `estimator_state` has a block for each layer.

A pickle keeps the names of its fields. Orbax gives their positions instead.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.layer import Axis, Layer, Library, Side
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, rows_of, shape_of, whole_number
from kfac_cli.sources.layouts.reader import LayoutReader


class Keys(NamedTuple):
    """The paths of the fields that are read."""

    # In the optimiser's state.
    blocks: str
    damping: str
    step: str
    velocities: str
    # In a block's state.
    factors: str
    cache: str
    # In a factor's moving average, whose `value` is already divided by its `weight`.
    value: str
    weight: str


NAMED = Keys(
    blocks="estimator_state/blocks_states",
    damping="damping",
    step="step_counter",
    velocities="velocities",
    factors="factors",
    cache="cache",
    value="value",
    weight="weight",
)
POSITIONAL = Keys(
    blocks="1/1",
    damping="2",
    step="4",
    velocities="0",
    factors="1",
    cache="0",
    value="1",
    weight="0",
)


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser's state, whether its fields have names or positions."""
    for node in tree.holding("estimator_state", POSITIONAL.step):
        if _keys(node):
            yield node


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each of the estimator's blocks."""
    root = reader.root
    keys = _keys(root) or NAMED
    # Its inverses are of factors that it has rescaled and damped in ways that it does not record.
    schedule = RefreshSchedule(
        lags=True, step=whole_number(root[keys.step]), epsilon=None, scaled=True
    )
    blocks = numbered(root[keys.blocks])
    names = reader.names_for(len(blocks))
    damping = root[keys.damping].number

    action = "factors as stored"
    settings = {}
    if damping is not None:
        action += f"; it records damping {damping:g}, but not l2_reg, nor a convolution's locations"
        settings["damping"] = damping

    layers = []
    for index, block in enumerate(blocks):
        factors = _factors(block, keys)
        axes = _axes(reader, factors, block[keys.cache])
        name = names[index] if names else _module_name(factors, root[keys.velocities])
        layers.append(
            Layer(block.path, axes, model_name=name, schedule=schedule, settings=settings)
        )
    return Library("kfac-jax", action, DampingMode.PI, damping), layers


def _keys(root: Node) -> Keys | None:
    """Return the keys by which `root` has factors and a step, or None if it has by neither."""
    for keys in (NAMED, POSITIONAL):
        has_factors = any(_factors(block, keys) for block in root[keys.blocks])
        if has_factors and root[keys.step].content:
            return keys
    return None


def _factors(block: Node, keys: Keys) -> list[Node]:
    """Return the values of a block's moving averages that are square, and have a scalar weight."""
    factors = []
    for average in numbered(block[keys.factors]):
        value = average[keys.value]
        if shape_of(average[keys.weight]) == () and is_square(shape_of(value) or ()):
            factors.append(value)
    return factors


def _axes(reader: LayoutReader, factors: list[Node], cache: Node) -> tuple[Axis, ...]:
    """Return an axis for each factor, with what `cache` holds of it. Two factors are A and G."""
    sides: list[Side | None] = ["A", "G"] if len(factors) == 2 else [None] * len(factors)
    axes = []
    for index, factor in enumerate(factors):
        # The cache files each power of a factor under its exponent, as the user wrote that.
        inverse = cache[f"-1.0/{index}_factor"] or cache[f"-1/{index}_factor"]
        axis = Axis(
            reader.square(factor),
            sides[index],
            eigenvectors=reader.square(cache[f"{index}_factor_eigen_vectors"]),
            eigenvalues=reader.take(cache[f"{index}_factor_eigenvalues"]),
            inverse=reader.square(inverse),
            exponent=-1.0,
        )
        axes.append(axis)
    return tuple(axes)


def _module_name(factors: list[Node], velocities: Node) -> str | None:
    """Return the one module whose parameters make an [in, out] matrix that fits A and G, or None.

    `velocities` has an array for each of the model's parameters, under that parameter's name.
    """
    if len(factors) != 2:
        return None
    inputs = rows_of(factors[0])
    outputs = rows_of(factors[1])
    fitting = []
    for module in velocities.walk():
        arrays = [node.content for node in module if isinstance(node.content, LazyArray)]
        has_those_outputs = all(array.shape[-1:] == (outputs,) for array in arrays)
        if has_those_outputs and sum(array.size for array in arrays) == inputs * outputs:
            fitting.append(module)
    if len(fitting) != 1:
        return None
    return velocities.path_to(fitting[0]).removeprefix("params/").replace("/", ".") or None
