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
from kfac_cli.sources.layouts.optimiser import numbered, shape_of
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number


class Keys(NamedTuple):
    blocks: str
    factors: str
    value: str  # already divided by its `weight`
    weight: str
    cache: str
    damping: str
    step: str
    velocities: str


NAMED = Keys(
    "estimator_state/blocks_states",
    "factors",
    "value",
    "weight",
    "cache",
    "damping",
    "step_counter",
    "velocities",
)
POSITIONAL = Keys("1/1", "1", "1", "0", "0", "2", "4", "0")


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding("estimator_state", "4") if _keys(node))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    root, keys, blocks = reader.root, _keys(reader.root) or NAMED, []
    # Its inverses are of factors that it has rescaled and damped in ways that it does not record.
    schedule = RefreshSchedule(True, whole_number(root[keys.step]), epsilon=None, scaled=True)
    states = numbered(root[keys.blocks])
    names, damping = reader.named(len(states)), root[keys.damping].number
    for i, state in enumerate(states):
        factors, cache = _factors(state, keys), state[keys.cache]
        sides: list[Side | None] = ["A", "G"] if len(factors) == 2 else [None] * len(factors)
        parts = [
            Axis(
                reader.square(node),
                side,
                reader.square(cache[f"{j}_factor_eigen_vectors"]),
                reader.take(cache[f"{j}_factor_eigenvalues"]),
                reader.square(cache[f"-1.0/{j}_factor"] or cache[f"-1/{j}_factor"]),
                exponent=-1.0,
            )
            for j, (node, side) in enumerate(zip(factors, sides, strict=True))
        ]
        layer = names[i] if names else _module(factors, root[keys.velocities])
        settings = {} if damping is None else {"damping": damping}
        blocks.append(
            Layer(state.path, tuple(parts), model_name=layer, schedule=schedule, settings=settings)
        )
    action = "factors as stored"
    if damping is not None:
        action += f"; it records damping {damping:g}, but not l2_reg, nor a convolution's locations"
    return Library("kfac-jax", action, DampingMode.PI, damping), blocks


def _keys(root: Node) -> Keys | None:
    for keys in (NAMED, POSITIONAL):
        if any(_factors(state, keys) for state in root[keys.blocks]) and root[keys.step].content:
            return keys
    return None


def _factors(state: Node, keys: Keys) -> list[Node]:
    averages = [x for x in numbered(state[keys.factors]) if shape_of(x[keys.weight]) == ()]
    return [x[keys.value] for x in averages if is_square(shape_of(x[keys.value]) or ())]


def _module(factors: list[Node], velocities: Node) -> str | None:
    """The one module whose parameters make an [in, out] matrix that fits the two factors."""
    widths, fitting = [(shape_of(node) or (0,))[0] for node in factors], []
    for module in velocities.walk() if len(widths) == 2 else ():
        arrays = [x.content for x in module if isinstance(x.content, LazyArray)]
        outputs = all(array.shape[-1:] == (widths[1],) for array in arrays)
        if outputs and sum(array.size for array in arrays) == widths[0] * widths[1]:
            fitting.append(velocities.path_to(module).removeprefix("params/").replace("/", "."))
    return fitting[0] or None if len(fitting) == 1 else None
