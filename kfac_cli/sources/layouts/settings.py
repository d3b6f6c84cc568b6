"""Gathers the settings that an optimiser or a curvature library saved with its arrays."""

import os
import re
from collections.abc import Sequence
from typing import Any

from kfac_cli.model.snapshot import SavedSettings
from kfac_cli.model.store import Store
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.records import json_object
from kfac_cli.text import join

PARAM_GROUPS = "param_groups"
# The file in which kronfluence keeps its FactorArguments.
KRONFLUENCE_ARGUMENTS = "factor_arguments.json"
# A group's members, and the results that curvlinops caches among its arguments.
NO_SETTINGS = re.compile(r"params|param_names|trace|det|logdet|frobenius_norm")


def settings_in(store: Store, roots: Sequence[tuple[str, Node]]) -> SavedSettings:
    """Return the settings in `store`. `roots` has each dump's library and the node it starts at.

    Where a source has several optimisers, or dumps of one library, names start with their paths.
    """
    places: dict[str, dict[str, dict[str, Any]]] = {}
    for optimiser in store.tree.holding(PARAM_GROUPS):
        places.setdefault(PARAM_GROUPS, {})[optimiser.path] = _of_groups(optimiser[PARAM_GROUPS])
    for library, root in roots:
        arguments = _kronfluence(store, root) if library == "kronfluence" else _arguments(root)
        if arguments:
            places.setdefault(library, {})[root.path] = arguments

    saved: SavedSettings = {}
    for keeper, by_path in places.items():
        saved[keeper] = {}
        for path, settings in by_path.items():
            prefix = path if len(by_path) > 1 else ""
            saved[keeper].update({join(prefix, name): value for name, value in settings.items()})
    return saved


def _of_groups(groups: Node) -> dict[str, Any]:
    """Return each setting of an optimiser: one value, or one for each group where they differ."""
    by_group = [_values_under(group) for group in groups]
    settings = {}
    for name in dict.fromkeys(name for group in by_group for name in group):
        values = [group.get(name) for group in by_group]
        is_shared = all(value == values[0] for value in values)
        settings[name] = values[0] if is_shared else values
    return settings


def _arguments(root: Node) -> dict[str, Any]:
    """Return the plain values that lie directly in a library's state."""
    plain = [node for node in root if not node.arrays and _is_one_value(node)]
    return {node.key: _value(node) for node in plain if not NO_SETTINGS.fullmatch(node.key)}


def _kronfluence(store: Store, root: Node) -> dict[str, Any]:
    """Return the arguments in the folder of the dump at `root`, if it has their file."""
    return json_object(os.path.join(store.address.path, root.path, KRONFLUENCE_ARGUMENTS))


def _values_under(parent: Node) -> dict[str, Any]:
    """Return the values at any depth under `parent`, by their dotted paths."""
    values = {}
    for node in parent:
        if NO_SETTINGS.fullmatch(node.key):
            continue
        if _is_one_value(node):
            values[node.key] = _value(node)
        else:
            values.update({f"{node.key}.{key}": item for key, item in _values_under(node).items()})
    return values


def _is_one_value(node: Node) -> bool:
    """Return whether `node` is a plain value, or a list of them such as `betas`."""
    return all(child.key.isdecimal() and not child.children for child in node)


def _value(node: Node) -> Any:
    """Return the value of a node that `_is_one_value`. A number may be saved as a tensor."""
    items = [_value(child) for child in node]
    if node.kind and len(items) == 1:  # an enumeration is pickled as a list of its one value
        return items[0]
    if items:
        return items
    return node.value if node.content is None else node.number
