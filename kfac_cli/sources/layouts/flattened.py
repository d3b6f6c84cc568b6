"""Puts a state dict whose keys were flattened back into its tree, where that shows a layout."""

import json
import re
from collections.abc import Callable

from kfac_cli.model.tree import Node

# As `get_optimizer_state_dict` flattens. A parameter's own name has dots too, so it is told
# from what follows by the first key that an optimiser keeps arrays under.
NESTING = r"(?:(?:rank_\d+-)?block_\d+|GG|Q)\."
DOTTED = re.compile(rf"(?:(.+?)\.)??(state|param_groups)\.(.+?)\.({NESTING}.+|[^.]+)")
# As Distributed Shampoo's `distributed_state_dict` did.
LISTED = re.compile(r'\[("[^"\\]*"|\d{1,9})(, ("[^"\\]*"|\d{1,9}))*\]')


def nest(file: Node, layouts_in: Callable[[Node], int]) -> None:
    """Arrays keep the names that they were saved under, unless the format recorded their route."""
    if not any(node.route or _is_flat(node.key) for node in file.walk()):
        return
    _copy(file, nested := file.blank(), renamed=False)
    if layouts_in(nested) > layouts_in(file):
        file.adopt(nested)


def _is_flat(key: str) -> bool:
    return bool(LISTED.fullmatch(key) or (re.search(NESTING, key) and DOTTED.fullmatch(key)))


def _copy(node: Node, into: Node, renamed: bool) -> None:
    if node.content is not None:
        into = into.add("", node.content)
        into.path = into.path if renamed else node.path
    into.take_facts(node)
    flat = any(_is_flat(key) for child in node for key in child.route or [child.key])
    for child in node:
        keys = [x for key in child.route or [child.key] for x in (_split(key) if flat else [key])]
        _copy(child, into.make("/".join(keys)), renamed or bool(child.route))


def _split(key: str) -> list[str]:
    if LISTED.fullmatch(key):
        return [str(part) for part in json.loads(key, strict=False)]
    if found := DOTTED.fullmatch(key):
        return [*filter(None, found.groups()[:3]), *found[4].split(".")]
    return [key]
