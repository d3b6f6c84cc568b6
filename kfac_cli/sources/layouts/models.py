"""Finds the state dict of the model that is saved with an optimiser."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import Node

PARAMETER = re.compile(r"(^|\.)(weight|bias)(_\w+)?$")
BUFFER = re.compile(r"(^|\.)(running_(mean|var)|num_batches_tracked|inv_freq)$")
# Averages and frozen copies have the model's names, but the optimiser does not move them.
COPY = re.compile(r"(^|[/_.])(ema|swa|avg|averag|teacher|target|ref|best)", re.I)
# What wrappers put in front of a module's names.
WRAPPER = re.compile(r"^(module\.|_orig_mod\.)+")


class Model(NamedTuple):
    """A model's state dict, less its buffers and whatever is not floats."""

    arrays: dict[str, Node]  # by parameter name
    ordered: bool  # they are in the model's own order. safetensors, for one, sorts its keys


def models_near(optimiser: Node, file: Node) -> list[Model]:
    """Return the models that the state dict at `optimiser`, which lies in `file`, may belong to.

    They are sought in `file`, then in the neighbouring files that have "model" in their names,
    and last in the folder itself.
    """
    states = optimiser["state"]
    models = _models_under(file, states)
    folder = file.parent
    if models or not folder or not file.origin.objects:
        return models

    for neighbour in folder:
        if neighbour is not file and "model" in neighbour.key.lower():
            models += _models_under(neighbour, states)
    if not models and folder.origin.kind == "folder":
        # The shards that an index has joined lie directly under their folder.
        model = _as_model(folder, states)
        if model is not None:
            models.append(model)
    return models


def weight_named(models: Iterable[Model], name: str) -> Node | None:
    """Return the one array that is called `name`, with or without a wrapper's prefix, or None."""
    bare = WRAPPER.sub("", name)
    spellings = name, bare, f"module.{bare}", f"_orig_mod.{bare}"
    matches: set[Node] = set()
    for model in models:
        matches.update(model.arrays[key] for key in spellings if key in model.arrays)
    return matches.pop() if len(matches) == 1 else None


def _models_under(top: Node, states: Node) -> list[Model]:
    """Return the models at or under `top`, other than averaged or frozen copies."""
    models = []
    for node in top.walk():
        model = _as_model(node, states)
        if model is not None and not COPY.search(top.path_to(node)):
            models.append(model)
    return models


def _as_model(node: Node, states: Node) -> Model | None:
    """Return the children of `node` as a model, or None if none is named like a parameter.

    An item of the optimiser's `states` is no model, whatever its arrays are called.
    """
    arrays = {
        child.key: child for child in node if _is_float(child) and not BUFFER.search(child.key)
    }
    if node.parent is states or not any(PARAMETER.search(key) for key in arrays):
        return None
    # A format that joins keys, or that spreads them over files, does not keep their order.
    rearranged = node.origin.kind == "folder" or any(array.route for array in arrays.values())
    return Model(arrays, ordered=node.origin.objects and not rearranged)


def _is_float(node: Node) -> bool:
    return isinstance(node.content, LazyArray) and "float" in node.content.dtype
