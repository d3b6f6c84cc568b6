"""Finds an optimiser's settings that are NaN or Inf. No search of the arrays sees them."""

import math
from collections.abc import Sequence

import numpy as np

from kfac_cli.model.arrays import InMemory
from kfac_cli.model.infinite_settings import may_be_infinite
from kfac_cli.model.layer import Entry, Role
from kfac_cli.model.store import Store
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import SETTINGS
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter
from kfac_cli.sources.layouts.roles import IN_PARAM_GROUPS

# What a K-FAC library keeps at the top of its state, where a trainer may have put its scores too.
LIBRARY_SETTINGS = *SETTINGS, "factor_decay", "kl_clip"


def spoilt_settings(
    store: Store, roots: Sequence[Node], parameters: Sequence[SavedParameter]
) -> list[Entry]:
    """Return an entry of shape [] for each setting in `store` that is NaN or an unmeant Inf.

    Settings lie in `param_groups`, at the `roots` of libraries' dumps, and in the states of
    `parameters`.
    """
    model_names: dict[Node, str | None] = {}
    for node in filter(_is_spoilt, store.tree.walk()):
        if IN_PARAM_GROUPS.search(node.path):
            model_names[node] = None
    for root in roots:
        for node in filter(_is_spoilt, (root[key] for key in LIBRARY_SETTINGS)):
            model_names[node] = None
    for parameter in parameters:
        for node in filter(_is_spoilt, parameter.state.values()):
            model_names[node] = parameter.model_name
    return [_as_entry(store, node, name) for node, name in model_names.items()]


def _is_spoilt(node: Node) -> bool:
    if not isinstance(node.value, float) or math.isfinite(node.value):
        return False
    return math.isnan(node.value) or not may_be_infinite(node.path)


def _as_entry(store: Store, node: Node, model_name: str | None) -> Entry:
    array = InMemory(np.array(node.value), node.label)
    return Entry(
        store.address.text, node.path, array, (node.path,), role=Role.SETTING, model_name=model_name
    )
