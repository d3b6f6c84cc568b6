"""PyTorch's way to save an optimiser: `state/<parameter>/<key>`, beside `param_groups`."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kfac_cli.model.arrays import Shape
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts import optimiser
from kfac_cli.sources.layouts.models import weight_named
from kfac_cli.sources.layouts.nodes import shape_of
from kfac_cli.sources.layouts.optimisers.keys import FIRST, KNOWN, SECOND, plain_key
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter
from kfac_cli.sources.layouts.reader import LayoutReader

# `optimizer.param_groups.fc1.weight.lr`, as `get_optimizer_state_dict` flattens a group.
FLAT_RATE = re.compile(r"(?P<prefix>(?:.*\.)?)param_groups\.(?P<parameter>.+)\.lr")


class Place(NamedTuple):
    """An optimiser's state dict, and the file that holds it."""

    root: Node  # for a flattened one, a nested copy
    file: Node


def find(tree: Node) -> Iterator[Place]:
    """Yield each optimiser under `tree`."""
    for node in tree.walk():
        if not node.children:
            continue
        if _is_optimiser(node):
            yield Place(node, node.top)
        prefixes = {match["prefix"] for child in node if (match := _flat_rate(child.key))}
        for prefix in sorted(prefixes):
            yield Place(_nested(node, prefix), node.top)


def _is_optimiser(node: Node) -> bool:
    if "state" not in node.children:
        return False
    if node["param_groups"].children:
        return True
    # A format for arrays alone drops the groups, and then only the keys can tell.
    states = [state for state in node["state"] if state.key not in KNOWN]
    return any(
        "exp_avg" in state.children or "momentum_buffer" in state.children for state in states
    )


def _flat_rate(key: str) -> re.Match[str] | None:
    return FLAT_RATE.fullmatch(key) if key.endswith(".lr") else None


def _nested(container: Node, prefix: str) -> Node:
    """Return the optimiser whose flattened keys in `container` start with `prefix`, as a tree.

    It shares the arrays with `container`, which stays as it is.
    """
    matches = filter(None, (_flat_rate(child.key) for child in container))
    names = {match["parameter"] for match in matches if match["prefix"] == prefix}
    root = container.blank().make(prefix.rstrip(".") or "optimizer")
    for child in container:
        if not child.key.startswith(prefix):
            continue
        section, _, rest = child.key.removeprefix(prefix).partition(".")
        # A parameter's own name has dots too, so it is the longest start that has a group.
        cuts = [dot.start() for dot in re.finditer(r"\.", rest) if rest[: dot.start()] in names]
        if section in ("state", "param_groups") and cuts:
            key = rest[cuts[-1] + 1 :].replace(".", "/")
            root.make(f"{section}/{rest[: cuts[-1]]}/{key}").graft(child)
    return root


def read(reader: LayoutReader, known_names: Mapping[Node, str]) -> Iterator[SavedParameter]:
    """Yield the parameters of the optimiser at `reader.root`, also those that have no state.

    `known_names` are those that a library's layout has given to states. They stand, since it
    knows better what shape its states imply.
    """
    for parameter in optimiser.all_parameters(reader, reader.root, _parameter_shape):
        state = parameter.state
        if _is_shared_state(parameter):
            continue
        name = known_names.get(state) or parameter.name
        # A flattened dict gives each parameter a group of its own.
        is_shared = bool(parameter.group["params"])
        whole = SavedParameter(
            path=state.path,
            owner=state.path,
            state={},
            group=parameter.group,
            group_path=parameter.group.path if is_shared else reader.root.path,
            step=state["step"] or parameter.group["step"],
            model_name=name,
            weight=weight_named(reader.models, name) if name else None,
        )
        for piece in _pieces(state):
            yield whole._replace(
                path=piece.path, state=piece.children, step=piece["step"] or whole.step
            )


def _is_shared_state(parameter: optimiser.Parameter) -> bool:
    """Return whether it is something that the optimiser keeps in `state` for all, as a count."""
    state = parameter.state
    is_listed = bool(parameter.group) or state.key.isdecimal()
    return not is_listed and not any(plain_key(key) in KNOWN for key in state.children)


def _pieces(state: Node) -> list[Node]:
    """Return the blocks that a parameter's state is cut into, or else the state itself."""
    if any(plain_key(key) in KNOWN for key in state.children):
        return [state]
    containers = [state, state["blocks"]]
    pieces = [
        piece
        for container in containers
        for piece in container
        if piece.arrays and piece.children and re.fullmatch(r"(.*block_)?\d+", piece.key)
    ]
    return pieces or [state]


def _parameter_shape(state: Node) -> Shape | None:
    """Return the shape of the parameter whose state this is, as far as its moments give it."""
    pieces = _pieces(state)
    if len(pieces) > 1:
        return None
    shapes = {plain_key(node.key): shape_of(node) for node in pieces[0]}
    for key in (*FIRST, *SECOND):
        if shape := shapes.get(key):
            return shape[1:] if is_stacked(pieces[0].children) else shape
    return None


def is_stacked(state: Mapping[str, Node]) -> bool:
    """Return whether it is nanochat's Muon, which stacks a whole group's state [c, m, n] in one."""
    second = state.get("second_momentum_buffer")
    return second is not None and len(shape_of(second) or ()) == 3
