"""The model that is saved beside an optimiser, and which of its parameters is which."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.tree import Node

PARAMETER = re.compile(r"(^|\.)(weight|bias)(_\w+)?$")
BUFFER = re.compile(r"(^|\.)(running_(mean|var)|num_batches_tracked|inv_freq)$")
# Averages and frozen copies have the model's names, but the optimiser does not move them.
COPY = re.compile(r"(^|[/_.])(ema|swa|avg|averag|teacher|target|ref|best)", re.I)
# What wrappers put in front of a module's names.
WRAPPER = re.compile(r"^(module\.|_orig_mod\.)+")


class Model(NamedTuple):
    arrays: dict[str, Node]
    ordered: bool  # safetensors, for one, sorts its keys


def models_near(root: Node, file: Node) -> list[Model]:
    """The state dicts in `file`, and in the files of its folder unless other runs lie there."""
    found, state = _models(file, root["state"]), root["state"]
    if not found and file.parent and file.origin.objects:
        beside = [x for x in file.parent if x is not file and re.search("model", x.key, re.I)]
        found = [model for node in beside for model in _models(node, state)]
        if not found and file.parent.origin.kind == "folder":
            found = _models(file.parent, state, deep=False)  # shards that an index has joined
    return found


def _models(top: Node, state: Node, deep: bool = True) -> list[Model]:
    found = []
    for node in top.walk() if deep else [top]:
        arrays = {x.key: x for x in node if _is_float(x) and not BUFFER.search(x.key)}
        if node.parent is not state and any(map(PARAMETER.search, arrays)):
            routed = any(x.route for x in arrays.values()) or node.origin.kind == "folder"
            found.append(
                (
                    bool(COPY.search(top.path_to(node))),
                    Model(arrays, node.origin.objects and not routed),
                )
            )
    return [model for copy, model in found if not copy]


def _is_float(node: Node) -> bool:
    return isinstance(node.content, LazyArray) and "float" in node.content.dtype


def weight_named(models: Iterable[Model], name: str) -> Node | None:
    """The one array that is called `name`, with or without a wrapper's prefix."""
    bare = WRAPPER.sub("", name)
    keys = name, bare, f"module.{bare}", f"_orig_mod.{bare}"
    found = {model.arrays[key] for model in models for key in keys if key in model.arrays}
    return found.pop() if len(found) == 1 else None


def identify(models: Iterable[Model], groups: Sequence[Sequence[Shape | None]]) -> list[str | None]:
    """A name for each parameter of `groups`, or None where another would fit as well.

    A parameter is known by the shape of its state, which may have merged axes, or not at all.
    """
    readings = [names for model in models if (names := _reading(model, groups))]
    if not readings:
        return [None] * sum(map(len, groups))
    return [names[0] if len(set(names)) == 1 else None for names in zip(*readings, strict=True)]


def _reading(model: Model, groups: Sequence[Sequence[Shape | None]]) -> list[str | None] | None:
    names, by_size = list(model.arrays), defaultdict[int, list[tuple[int, set[int]]]](list)
    for place, node in enumerate(model.arrays.values()):
        shape = getattr(node.content, "shape", ())
        by_size[math.prod(shape)].append((place, {1, *accumulate(shape, mul)}))

    def fitting(shape: Shape | None) -> set[int]:
        if shape is None:
            return set(range(len(names)))
        return {
            i for i, cuts in by_size[math.prod(shape)] if cuts.issuperset(accumulate(shape, mul))
        }

    options = [[fitting(shape) for shape in group] for group in groups]
    flat, left = [places for group in options for places in group], math.inf
    while left > (left := sum(map(len, flat))):
        for group in options:
            _keep_order(group) if model.ordered else _keep_biases(group, names)
        settled = [place for places in flat if len(places) == 1 for place in places]
        if not all(flat) or len(taken := set(settled)) < len(settled):
            return None
        for places in flat:
            places -= taken if len(places) > 1 else set()
    return [names[min(places)] if len(places) == 1 else None for places in flat]


def _keep_order(group: list[set[int]]) -> None:
    """A group lists its parameters as the model does, though it may leave some out."""
    for sign, chain in ((1, group), (-1, group[::-1])):
        last = -math.inf
        for places in chain:
            places -= {place for place in places if sign * place <= last}
            last = min((sign * place for place in places), default=math.inf)


def _keep_biases(group: list[set[int]], names: list[str]) -> None:
    """Where the model's order is lost, a bias still follows its weight."""
    for weight, after in pairwise(group):
        if len(weight) == 1 and (name := names[min(weight)]).endswith("weight"):
            bias = {place for place in after if names[place] == f"{name[:-6]}bias"}
            after &= bias or after
