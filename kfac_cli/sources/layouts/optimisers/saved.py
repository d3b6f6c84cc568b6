"""One parameter of an optimiser, as it lies in the tree."""

from collections.abc import Mapping
from typing import NamedTuple

from kfac_cli.model.tree import Node


class SavedParameter(NamedTuple):
    """A parameter, or one of the pieces that its optimiser has cut it into."""

    path: str
    owner: str  # the path of the whole parameter's state
    state: Mapping[str, Node]  # what is kept for it, by key. It is empty if nothing is
    group: Node  # the settings that it shares with others, which may be an empty node
    group_path: str
    step: Node  # its counter, which may be an empty node
    model_name: str | None = None
    weight: Node | None = None
    # The name of its optimiser, where the way in which it is saved gives that away.
    method: str | None = None
