"""Finds the state dict of the model that is saved with an optimiser."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.binary.strided import Strided
from kfac_cli.sources.layouts.nodes import shape_of

PARAMETER = re.compile(r"(^|\.)(weight|bias)(_\w+)?$")
BUFFER = re.compile(r"(^|\.)(running_(mean|var)|num_batches_tracked|inv_freq)$")
# Averages and frozen copies have the model's names, but the optimiser does not move them.
COPY = re.compile(r"(^|[/_.])(ema|swa|avg|averag|teacher|target|ref|best)", re.I)
# What a state dict is saved as, under a key or as a file. Its parameters may have any names.
MODEL_KEY = re.compile(r"(\w*_)?(model|net|network)(_state)?(_dict|_\d+)?(\.\w+)?|state_dict", re.I)
# The step in a file's name, as in nanochat's `optim_000050_rank0.pt`. A shorter number may count
# ranks or optimisers.
STEP = re.compile(r"(?<=[_-])\d{3,}")
RANK = re.compile(r"(?<![a-z])(?:rank|shard)[-_=]?\d+", re.I)
# What wrappers put in front of a module's names.
WRAPPER = re.compile(r"^(module\.|_orig_mod\.)+")


class Model(NamedTuple):
    """A model's state dict, less its buffers and whatever is not floats."""

    arrays: dict[str, Node]  # by parameter name
    ordered: bool  # they are in the model's own order. safetensors, for one, sorts its keys

    def parameter_shapes(self) -> dict[str, Shape]:
        """Return each parameter's shape by its name. Tied weights count once, by the first name."""
        shapes = {}
        places = set()
        for name, node in self.arrays.items():
            place = _place(node)
            if place not in places:
                places.add(place)
                shapes[name] = shape_of(node) or ()
        return shapes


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

    for neighbour in _model_files(file):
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


def _model_files(file: Node) -> list[Node]:
    """Return the neighbours of `file` with "model" in their names, of its step and rank if any."""
    named = [node for node in file.parent if node is not file and "model" in node.key.lower()]
    for mark in STEP, RANK:
        own = mark.findall(file.key)
        alike = [node for node in named if own and mark.findall(node.key) == own]
        named = alike or named
    return named


def _models_under(top: Node, states: Node) -> list[Model]:
    """Return the models at or under `top`, other than averaged or frozen copies."""
    models = []
    for node in top.walk():
        model = _as_model(node, states)
        if model is not None and not COPY.search(top.path_to(node)):
            models.append(model)
    return models


def _as_model(node: Node, states: Node) -> Model | None:
    """Return the children of `node` as a model, or None if nothing shows them to be one.

    That takes a child that is named like a parameter, or a `node` that is named like a model.
    An item of the optimiser's `states` is no model, whatever its arrays are called.
    """
    arrays = {
        child.key: child for child in node if _is_float(child) and not BUFFER.search(child.key)
    }
    if not arrays or node.parent is states:
        return None
    if not MODEL_KEY.fullmatch(node.key) and not any(PARAMETER.search(key) for key in arrays):
        return None
    # A format that joins keys, or that spreads them over files, does not keep their order.
    rearranged = node.origin.kind == "folder" or any(array.route for array in arrays.values())
    return Model(arrays, ordered=node.origin.objects and not rearranged)


def _place(node: Node) -> Hashable:
    """Return a value that two nodes share only if they are the same bytes of a file."""
    array = node.content
    if isinstance(array, Strided) and array.size:
        return id(array.data), array.offset, array.shape, array.strides
    return node


def _is_float(node: Node) -> bool:
    return isinstance(node.content, LazyArray) and "float" in node.content.dtype
