"""Puts a state dict whose keys were flattened back into its tree, where that shows a layout."""

import json
import re
from collections.abc import Callable, Sequence

from kfac_cli.model.tree import Node

# `state.fc1.weight.block_0.shampoo...`, as `get_optimizer_state_dict` flattens. A parameter's own
# name has dots too, so it is told from what follows by the first key that an optimiser keeps arrays
# under.
NESTING = r"(?:(?:rank_\d+-)?block_\d+|GG|Q)\."
DOTTED = re.compile(
    r"(?:(?P<prefix>.+?)\.)??(?P<section>state|param_groups)\."
    rf"(?P<parameter>.+?)\.(?P<rest>{NESTING}.+|[^.]+)"
)
# `["block_0", "shampoo", 0]`, as Distributed Shampoo's `distributed_state_dict` flattens.
LISTED = re.compile(r'\[("[^"\\]*"|\d{1,9})(, ("[^"\\]*"|\d{1,9}))*\]')


def nest(file: Node, count_layouts: Callable[[Node], int]) -> None:
    """Split the flattened keys under `file` in place, if `count_layouts` then finds more layouts.

    Arrays keep the names that they were saved under, unless the format recorded their route.
    """
    if not any(node.route or _is_flat(node.key) for node in file.walk()):
        return
    nested = file.blank()
    _copy_nested(file, nested, renamed=False)
    if count_layouts(nested) > count_layouts(file):
        file.adopt(nested)


def _is_flat(key: str) -> bool:
    """Return whether `key` is surely several keys of an optimiser's state, joined."""
    if LISTED.fullmatch(key):
        return True
    return bool(re.search(NESTING, key) and DOTTED.fullmatch(key))


def _copy_nested(node: Node, target: Node, renamed: bool) -> None:
    """Copy `node` to `target`, with a level for each part of a flattened key.

    An array takes the path of its new place if it is `renamed`, and otherwise keeps its own.
    """
    if node.content is not None:
        target = target.add("", node.content)
        if not renamed:
            target.path = node.path
    target.take_facts(node)

    # One key that is surely flattened shows that its siblings are too.
    is_flattened = any(_is_flat(key) for child in node for key in _saved_keys(child))
    for child in node:
        keys = _saved_keys(child)
        if is_flattened:
            keys = [part for key in keys for part in _split(key)]
        _copy_nested(child, target.make("/".join(keys)), renamed or bool(child.route))


def _saved_keys(node: Node) -> Sequence[str]:
    """Return the keys that the format joined into the node's own, or else just that."""
    return node.route or [node.key]


def _split(key: str) -> list[str]:
    """Return the keys that were flattened into `key`."""
    if LISTED.fullmatch(key):
        return [str(part) for part in json.loads(key, strict=False)]
    dotted = DOTTED.fullmatch(key)
    if not dotted:
        return [key]
    keys = [dotted["section"], dotted["parameter"], *dotted["rest"].split(".")]
    if dotted["prefix"]:
        keys.insert(0, dotted["prefix"])
    return keys
