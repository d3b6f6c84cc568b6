"""kfac-jax: an optimiser's state, whose `estimator_state` has a block for each layer.

A pickle keeps the names of its fields. Orbax gives their positions instead. With
`multi_device`, every array has a leading axis of devices, and what is read is the mean over them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.layer import Axis, Layer, Library, Side
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Content, Node
from kfac_cli.model.views import Mean, Member
from kfac_cli.sources.layouts.nodes import numbered, rows_of, shape_of, whole_number
from kfac_cli.sources.layouts.reader import LayoutReader
from kfac_cli.text import count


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
    devices = rows_of(root[keys.step])  # 0 where there is no such axis
    step = whole_number(_scalar(root[keys.step]))
    # Its inverses are of factors that it has rescaled and damped in ways that it does not record.
    schedule = RefreshSchedule(lags=True, step=step, epsilon=None, scaled=True)
    blocks = numbered(root[keys.blocks])
    names = reader.names_for(len(blocks))
    damping = _scalar(root[keys.damping]).number

    action = f"factors averaged over {count(devices, 'device')}" if devices else "factors as stored"
    settings = {}
    if damping is not None:
        action += f"; it records damping {damping:g}, but not l2_reg, nor a convolution's locations"
        settings["damping"] = damping

    layers = []
    for index, block in enumerate(blocks):
        factors = _factors(block, keys, devices)
        axes = _axes(reader, factors, block[keys.cache], devices)
        name = names[index] if names else _module_name(factors, root[keys.velocities], devices)
        layers.append(
            Layer(block.path, axes, model_name=name, schedule=schedule, settings=settings)
        )
    return Library("kfac-jax", action, DampingMode.PI, damping), layers


def _keys(root: Node) -> Keys | None:
    """Return the keys by which `root` has factors and a step, or None if it has by neither."""
    for keys in (NAMED, POSITIONAL):
        devices = rows_of(root[keys.step])
        has_factors = any(_factors(block, keys, devices) for block in root[keys.blocks])
        if has_factors and root[keys.step].content:
            return keys
    return None


def _scalar(node: Node) -> Node:
    """Return a node with the number at `node`, of which each device may have a copy."""
    if not isinstance(node.content, LazyArray) or not rows_of(node):
        return node
    node.content.name_as(node.label)
    first = Node(node.key)
    first.content = Member(node.content, 0)
    return first


def _over_devices(node: Node, devices: int) -> Content | None:
    """Return the array at `node`, as its mean over the `devices` if there is an axis of them.

    Each device averages its own batches, and the library takes this mean before it inverts.
    """
    if devices and isinstance(node.content, LazyArray) and rows_of(node) == devices:
        return Mean(node.content)
    return node.content


def _factors(block: Node, keys: Keys, devices: int) -> list[Node]:
    """Return the values of a block's moving averages that are square, and have a scalar weight."""
    scalar = (devices,) if devices else ()
    factors = []
    for average in numbered(block[keys.factors]):
        value = average[keys.value]
        shape = shape_of(value) or ()
        if shape_of(average[keys.weight]) == scalar and is_square(shape[len(scalar) :]):
            factors.append(value)
    return factors


def _axes(reader: LayoutReader, factors: list[Node], cache: Node, devices: int) -> tuple[Axis, ...]:
    """Return an axis for each factor, with what `cache` holds of it. Two factors are A and G."""
    sides: list[Side | None] = ["A", "G"] if len(factors) == 2 else [None] * len(factors)
    axes = []
    for index, factor in enumerate(factors):
        # The cache files each power of a factor under its exponent, as the user wrote that.
        inverse = cache[f"-1.0/{index}_factor"] or cache[f"-1/{index}_factor"]
        vectors = cache[f"{index}_factor_eigen_vectors"]
        values = cache[f"{index}_factor_eigenvalues"]
        axis = Axis(
            reader.square(factor, array=_over_devices(factor, devices)),
            sides[index],
            eigenvectors=reader.square(vectors, array=_over_devices(vectors, devices)),
            eigenvalues=reader.take(values, array=_over_devices(values, devices)),
            inverse=reader.square(inverse, array=_over_devices(inverse, devices)),
            exponent=-1.0,
        )
        axes.append(axis)
    return tuple(axes)


def _module_name(factors: list[Node], velocities: Node, devices: int) -> str | None:
    """Return the one module whose parameters make an [in, out] matrix that fits A and G, or None.

    `velocities` has an array for each of the model's parameters, under that parameter's name.
    """
    if len(factors) != 2:
        return None
    inputs, outputs = ((shape_of(factor) or (0,))[-1] for factor in factors)
    entries = inputs * outputs * max(1, devices)
    fitting = []
    for module in velocities.walk():
        arrays = [node.content for node in module if isinstance(node.content, LazyArray)]
        has_those_outputs = all(array.shape[-1:] == (outputs,) for array in arrays)
        if has_those_outputs and sum(array.size for array in arrays) == entries:
            fitting.append(module)
    if len(fitting) != 1:
        return None
    return velocities.path_to(fitting[0]).removeprefix("params/").replace("/", ".") or None
