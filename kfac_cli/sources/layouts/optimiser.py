"""What the state dicts of PyTorch's optimisers share: `state` and `param_groups`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.layer import Axis, Layer
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.identify import identify
from kfac_cli.sources.layouts.models import weight_named
from kfac_cli.sources.layouts.nodes import shape_of, whole_number
from kfac_cli.sources.layouts.reader import LayoutReader

# The keys of the running averages that have their parameter's shape.
MOMENTA = "exp_avg", "filtered_grad", "momentum_buffer", "momentum"
# The hyperparameters that are kept as a Layer's `settings`.
SETTINGS = (
    "lr",
    "initial_lr",
    "max_lr",
    "weight_decay",
    "epsilon",
    "eps",
    "momentum",
    "damping",
    "precondition_frequency",
)

# Gives a parameter's shape from its state, if it can. Neighbouring axes may be merged.
ShapeFromState = Callable[[Node], Shape | None]


class Parameter(NamedTuple):
    """One parameter of an optimiser."""

    state: Node
    group: Node  # its item of `param_groups`, which is empty where those were not saved
    name: str | None = None  # in the user's model

    def layer(self, home: Node, axes: Iterable[Axis], **fields: Any) -> Layer:
        """Return the Layer for the curvature at `home`, which is this state or a piece of it.

        `fields` are further fields of the Layer.
        """
        return Layer(
            home.path,
            tuple(axes),
            model_name=self.name,
            owner=self.state.path,
            settings=settings(self.group),
            **fields,
        )


class _Group(NamedTuple):
    """An item of `param_groups`."""

    node: Node
    keys: list[str]  # of its parameters in `state`


def settings(group: Node) -> dict[str, float]:
    """Return the betas and those of SETTINGS that `group` records as finite numbers."""
    numbers = {key: group[key].number for key in SETTINGS}
    numbers["beta1"] = (group["betas/0"] or group["beta1"]).number
    numbers["beta2"] = (group["betas/1"] or group["beta2"]).number
    betas = group["betas"].content
    # Formats for arrays keep the pair as one.
    if isinstance(betas, LazyArray) and betas.shape in ((2,), (3,)):
        numbers["beta1"], numbers["beta2"] = betas.read()[:2].tolist()
    return {key: number for key, number in numbers.items() if number is not None}


def optimisers_with(tree: Node, is_marked: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the optimisers at or under `tree` in which some parameter's state `is_marked`."""
    for node in tree.holding("state"):
        if any(is_marked(state) for state in node["state"]):
            yield node


def momentum_shape(state: Node) -> Shape | None:
    """Return the shape of the momentum in a parameter's state, or None if it has none."""
    for key in MOMENTA:
        shape = shape_of(state[key])
        if shape is not None:
            return shape
    return None


def parameters(
    reader: LayoutReader, optimiser: Node, shape_from: ShapeFromState = momentum_shape
) -> list[Parameter]:
    """Return the optimiser's parameters that have a state, named where that is beyond doubt.

    This also tells `reader` which nodes belong to each named parameter, and where its weight is.
    """
    return [x for x in all_parameters(reader, optimiser, shape_from) if x.state]


def all_parameters(
    reader: LayoutReader, optimiser: Node, shape_from: ShapeFromState
) -> list[Parameter]:
    """Return what `parameters` does, and then those that a group lists and that have no state."""
    states = optimiser["state"]
    groups = _groups(optimiser)
    names = _names_by_key(reader, states, groups, shape_from)
    group_nodes: dict[str, Node] = {}
    for group in groups:
        group_nodes.update(dict.fromkeys(group.keys, group.node))

    found = []
    for key in dict.fromkeys([*states.children, *group_nodes]):
        state = states[key]
        name = names.get(key) or None
        if name is None and not key.isdecimal():
            name = key
        if name and state:
            _record_name(reader, state, name)
        found.append(Parameter(state, group_nodes.get(key) or Node(), name))
    return found


def _record_name(reader: LayoutReader, state: Node, name: str) -> None:
    """Tell `reader` that `state`, and the model's weight of that name, belong to `name`."""
    reader.model_names.update(dict.fromkeys(state.walk(), name))
    weight = weight_named(reader.models, name)
    if weight:
        reader.model_names[weight] = name
        reader.weight_paths[state.path] = weight.path


def _groups(optimiser: Node) -> list[_Group]:
    """Return the parameter groups, or one empty group of every state where none was saved."""
    saved = optimiser["param_groups"]
    groups = []
    for node in saved.holding("params", "lr"):
        if node["params"]:
            groups.append(_Group(node, _members(node["params"])))
        elif not node.parent["lr"]:
            # A flattened dict files a group's settings under its parameters' names.
            keys = saved.path_to(node).split("/")
            # A number that no state goes by is the group's own, whose list of names was dropped.
            if not node.key.isdecimal() or optimiser["state"][node.key]:
                groups.append(_Group(node, keys))
    return groups or [_Group(Node(), [state.key for state in optimiser["state"]])]


def _members(params: Node) -> list[str]:
    """Return the keys that a group lists. A format for arrays keeps them as one, or one each."""
    if isinstance(params.content, LazyArray) and params.content.ndim == 1:
        return [str(key) for key in params.content.read().tolist()]
    keys = []
    for member in params:
        number = whole_number(member)
        keys.append(str(member.value if number is None else number))
    return keys


def _names_by_key(
    reader: LayoutReader, states: Node, groups: list[_Group], shape_from: ShapeFromState
) -> dict[str, str | None]:
    """Return each parameter's name: the user's, or else the saved one, or else by its shape."""
    keys = [key for group in groups for key in group.keys]
    names: Sequence[str | None] = reader.names_for(len(keys)) or _saved_names(groups, keys)
    if len(names) != len(keys):
        shapes = [[shape_from(states[key]) for key in group.keys] for group in groups]
        names = identify(reader.models, shapes)
    return dict(zip(keys, names, strict=True))


def _saved_names(groups: list[_Group], keys: list[str]) -> list[str]:
    """Return the `keys` themselves if they are names, or else whatever `param_names` lists."""
    if not any(key.isdecimal() for key in keys):
        return keys
    return [str(name.value) for group in groups for name in group.node["param_names"]]
