"""Puts a state dict whose keys were flattened back into its tree, where that shows a layout."""

import json
import re
from collections.abc import Callable, Sequence, Sized

from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimisers import by_parameter
from kfac_cli.sources.layouts.optimisers.keys import KNOWN

# `state.fc1.weight.exp_avg`, as `get_optimizer_state_dict` flattens.
SECTION = r"(?:(?P<prefix>.+?)\.)??(?P<section>state|param_groups)\."
# A parameter's own name has dots too. Its learning rate shows where that name ends.
RATE = re.compile(r"(?:.+\.)?param_groups\.(?P<parameter>.+)\.lr")
# Without that, it ends before a key that is known to hold more keys, or else before the last key
# and any indices into a list.
NESTING = r"(?:(?:rank_\d+-)?block_\d+\.|(?:GG|Q)\.\d)"
DOTTED = re.compile(
    rf"{SECTION}(?P<parameter>.+?)\.(?P<rest>{NESTING}.*|[^.\d][^.]*(?:\.\d+)+|[^.]+)"
)
# `["block_0", "shampoo", 0]`, as Distributed Shampoo's `distributed_state_dict` flattens.
LISTED = re.compile(r'\[("[^"\\]*"|\d{1,9})(, ("[^"\\]*"|\d{1,9}))*\]')


def nest(file: Node, layouts_in: Callable[[Node], Sized]) -> None:
    """Split the flattened keys under `file` in place, if that shows more layouts or optimisers.

    Arrays keep the names that they were saved under. Only where it shows a library's layout, and
    the format recorded their routes, do they go by their new paths.
    """
    if not any(node.route or _are_flat(_keys_under(node)) for node in file.walk()):
        return
    nested = file.blank()
    _copy_nested(file, nested, renamed=False, by_route=True)
    if len(layouts_in(nested)) > len(layouts_in(file)):
        file.adopt(nested)
    elif _count_optimisers(nested) > _count_optimisers(file):
        nested = file.blank()
        _copy_nested(file, nested, renamed=False, by_route=False)
        file.adopt(nested)


def _count_optimisers(file: Node) -> int:
    """Return how many optimisers `file` holds, were its keys split as they are.

    Among plain arrays, a state with a key that is not known does not count. It may hold factors,
    which would then go unjudged.
    """
    optimisers = list(by_parameter.find(file))
    if file.origin.objects:
        return len(optimisers)
    return sum(map(_has_only_known_keys, optimisers))


def _has_only_known_keys(optimiser: Node) -> bool:
    keys = {node.key for state in optimiser["state"] for node in state}
    return keys <= {*KNOWN, "step"}


def _keys_under(node: Node) -> list[str]:
    return [key for child in node for key in _saved_keys(child)]


def _are_flat(keys: list[str]) -> bool:
    """Return whether some of these sibling `keys` are surely several of an optimiser's, joined."""
    if any(LISTED.fullmatch(key) for key in keys):
        return True
    candidates = (key for key in keys if "state." in key or "param_groups." in key)
    matches = [match for key in candidates if (match := DOTTED.fullmatch(key))]
    if any(RATE.fullmatch(match[0]) or re.match(NESTING, match["rest"]) for match in matches):
        return True
    # A model may have a module called `state`, and Megatron puts the parameter's name last.
    in_optimiser = [match for match in matches if "optim" in (match["prefix"] or "optim").lower()]
    ends_in_parameter = any(match["rest"] in ("weight", "bias") for match in in_optimiser)
    return bool(in_optimiser) and not ends_in_parameter


def _copy_nested(node: Node, target: Node, renamed: bool, by_route: bool) -> None:
    """Copy `node` to `target`, with a level for each part of a flattened key.

    An array takes the path of its new place if it is `renamed`, and otherwise keeps its own. With
    `by_route`, all that lies under a key with a route is renamed.
    """
    if node.content is not None:
        target = target.add("", node.content)
        if not renamed:
            target.path = node.path
    target.take_facts(node)

    # One key that is surely flattened shows that its siblings are too.
    siblings = _keys_under(node)
    is_flattened = _are_flat(siblings)
    parameters = {match["parameter"] for key in siblings if (match := RATE.fullmatch(key))}
    for child in node:
        keys = _saved_keys(child)
        if is_flattened:
            keys = [part for key in keys for part in _split(key, parameters)]
        is_renamed = renamed or (by_route and bool(child.route))
        _copy_nested(child, target.make("/".join(keys)), is_renamed, by_route)


def _saved_keys(node: Node) -> Sequence[str]:
    """Return the keys that the format joined into the node's own, or else just that."""
    return node.route or [node.key]


def _split(key: str, parameters: set[str]) -> list[str]:
    """Return the keys that were flattened into `key`. `parameters` are the names that are known."""
    if LISTED.fullmatch(key):
        return [str(part) for part in json.loads(key, strict=False)]
    dotted = DOTTED.fullmatch(key)
    if not dotted:
        return [key]
    parts = f"{dotted['parameter']}.{dotted['rest']}".split(".")
    known = [length for length in range(1, len(parts)) if ".".join(parts[:length]) in parameters]
    length = max(known, default=dotted["parameter"].count(".") + 1)
    keys = [dotted["section"], ".".join(parts[:length]), *parts[length:]]
    if dotted["prefix"]:
        keys.insert(0, dotted["prefix"])
    return keys
