"""PyTorch's way to save an optimiser: `state/<parameter>/<key>`, beside `param_groups`."""

import re
from collections.abc import Iterator, Mapping

from kfac_cli.model.arrays import Shape
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts import optimiser
from kfac_cli.sources.layouts.models import weight_named
from kfac_cli.sources.layouts.nodes import shape_of
from kfac_cli.sources.layouts.optimisers.keys import FIRST, KNOWN, SECOND, plain_key
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter
from kfac_cli.sources.layouts.reader import LayoutReader


def find(tree: Node) -> Iterator[Node]:
    """Yield the state dict of each optimiser under `tree`."""
    return filter(_is_optimiser, tree.holding("state"))


def _is_optimiser(node: Node) -> bool:
    if node["param_groups"].children:
        return True
    # A format for arrays alone drops the groups, and then only the keys can tell.
    states = [state for state in node["state"] if state.key not in KNOWN]
    return any(
        "exp_avg" in state.children or "momentum_buffer" in state.children for state in states
    )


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
