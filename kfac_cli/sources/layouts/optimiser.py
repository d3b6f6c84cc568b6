"""What the state dicts of PyTorch's optimisers share: `state` and `param_groups`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.layer import Axis, Layer
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.models import identify, weight_named
from kfac_cli.sources.layouts.reader import LayoutReader

MOMENTA = "exp_avg", "filtered_grad", "momentum_buffer", "momentum"
SETTINGS = "lr", "weight_decay", "epsilon", "eps", "damping", "precondition_frequency"


class Parameter(NamedTuple):
    state: Node
    group: Node  # empty where the settings were not saved
    layer: str | None = None

    def block(self, home: Node, parts: Iterable[Axis], **more: Any) -> Layer:
        """The curvature at `home`, which is this parameter's state or a piece of it."""
        more |= {"model_name": self.layer}
        return Layer(
            home.path, tuple(parts), settings=settings(self.group), owner=self.state.path, **more
        )


def settings(group: Node) -> dict[str, float]:
    return {key: number for key in SETTINGS if (number := group[key].number) is not None}


def states_with(tree: Node, marked: Callable[[Node], object]) -> Iterator[Node]:
    """The optimisers in which some parameter's state is `marked`."""
    return (node for node in tree.holding("state") if any(map(marked, node["state"])))


def momentum_shape(state: Node) -> Shape | None:
    return next((shape for key in MOMENTA if (shape := shape_of(state[key])) is not None), None)


def shape_of(node: Node) -> Shape | None:
    return node.content.shape if isinstance(node.content, LazyArray) else None


def parameters(
    reader: LayoutReader, root: Node, shape: Callable[[Node], Shape | None] = momentum_shape
) -> list[Parameter]:
    """Those that have a state, named if that can be done beyond doubt.

    `shape` gives a parameter's shape from its state. It may have neighbouring axes merged.
    """
    states, groups = root["state"], _groups(root)
    keys = [key for _, members in groups for key in members]
    names: list[str | None] = [*(reader.named(len(keys)) or _recorded(groups))]
    if len(names) != len(keys):
        shapes = [[shape(states[key]) for key in members] for _, members in groups]
        names = identify(reader.models, shapes)
    named = dict(zip(keys, names, strict=True))
    homes, found = {key: group for group, members in groups for key in members}, []
    for state in states:
        name = named.get(state.key) or (None if state.key.isdecimal() else state.key)
        weight = weight_named(reader.models, name) if name else None
        if name:
            reader.owners |= dict.fromkeys([*state.walk(), *([weight] if weight else [])], name)
        if weight:
            reader.weight_paths[state.path] = weight.path
        group = homes.get(state.key) or Node()
        found.append(Parameter(state, group, name))
    return found


def _groups(root: Node) -> list[tuple[Node, list[str]]]:
    """Each group's settings, with the keys of its parameters in `state`."""
    found, top = [], root["param_groups"]
    for group in top.holding("params", "lr"):
        if group["params"]:
            found.append((group, [str(member.value) for member in group["params"]]))
        elif not group.parent["lr"]:  # a flattened dict files it under its parameters' names
            found.append((group, top.path_to(group).split("/")))
    return found or [(Node(), [state.key for state in root["state"]])]


def _recorded(groups: list[tuple[Node, list[str]]]) -> list[str]:
    if not any(key.isdecimal() for _, members in groups for key in members):
        return [key for _, members in groups for key in members]
    return [str(name.value) for group, _ in groups for name in group["param_names"]]


def numbered(node: Node) -> list[Node]:
    """The items of a list."""
    return [item for item in node if item.key.isdecimal()]
