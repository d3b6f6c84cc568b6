"""Finds the model's weights in a Snapshot, and the layer that each belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from kfac_cli.model.layer import Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.layouts.models import BUFFER, COPY, MODEL_KEY, WRAPPER

# The keys that may stand between the top of a checkpoint and a parameter's own name.
MODEL_KEYS = re.compile(r"((\w*model\w*|params|state_dict|weights|net\w*)[/.])*", re.I)
# A model lies near the top of its checkpoint, as under `state_dict/model.module.`. A match after
# more keys than this would be one of a submodule's name with another module's.
MOST_LEADING_KEYS = 3


def with_weights(snapshot: Snapshot, weight_paths: Mapping[str, str]) -> Snapshot:
    """Return `snapshot` with `weights` filled in, and with the `weight` of each of its layers.

    `weight_paths` gives the path of the saved parameter for each `Layer.owner` that an optimiser's
    layout has identified. Any other layer gets the one weight that fits its `model_name`.
    """
    square_weights = [layer.covariances[0] for layer in snapshot.layers if layer.is_weight]
    by_path = {
        entry.name: entry for entry in (*snapshot.others, *snapshot.auxiliary, *square_weights)
    }
    trained = [entry for entry in by_path.values() if _is_trained_weight(entry)]
    parameters = [*trained, *_other_parameters(by_path.values(), trained)]
    by_ending = _by_ending(trained)

    layers = []
    for layer in snapshot.layers:
        weight = None
        if layer.owner in weight_paths:
            weight = by_path.get(weight_paths[layer.owner])
        if weight is None:
            weight = _weight_by_name(layer, by_ending)
        if weight is None:
            layers.append(layer)
            continue
        layers.append(replace(layer, weight=weight))
        # An optimiser also knows parameters whose names and places do not show them to be any.
        parameters.append(weight)
    return _with_modules(replace(snapshot, layers=tuple(layers), weights=_by_name(parameters)))


def _with_modules(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` with each K-FAC layer's `model_name` on its weight and on its bias."""
    modules: dict[str, str] = {}
    for layer in snapshot.layers:
        if layer.is_layer and layer.weight and layer.model_name:
            bias_name = re.sub(r"(weight|kernel)$", "bias", layer.weight.name)
            modules[layer.weight.name] = layer.model_name
            modules[bias_name] = layer.model_name
    if not modules:
        return snapshot

    # Entries go by identity, so each is replaced once, and that copy is used everywhere.
    @cache
    def named(entry: Entry) -> Entry:
        if entry.model_name or entry.name not in modules:
            return entry
        return replace(entry, model_name=modules[entry.name])

    layers = []
    for layer in snapshot.layers:
        if layer.is_weight:
            layers.append(replace(layer.mapped(named), model_name=modules.get(layer.name)))
        elif layer.weight:
            layers.append(replace(layer, weight=named(layer.weight)))
        else:
            layers.append(layer)
    return replace(
        snapshot,
        layers=tuple(layers),
        others=tuple(map(named, snapshot.others)),
        auxiliary=tuple(map(named, snapshot.auxiliary)),
        weights={name: named(entry) for name, entry in snapshot.weights.items()},
    )


def _by_name(parameters: Iterable[Entry]) -> dict[str, Entry]:
    """Return `parameters` by their names in the model, or by their paths where those are shared."""
    names = {entry: _parameter_name(entry) for entry in parameters}
    uses = Counter(names.values())
    return {name if uses[name] == 1 else entry.name: entry for entry, name in names.items()}


def _other_parameters(entries: Iterable[Entry], weights: Sequence[Entry]) -> list[Entry]:
    """Return those of `entries` that are parameters, though they are not named as `weights` are.

    They are the bias beside a weight, and the float arrays of a state dict. That is a group which
    is named like a model, or in which a weight has a dotted name.
    """
    with_weight = set()
    state_dicts = set()
    for weight in weights:
        group, _, key = weight.name.rpartition("/")
        with_weight.add(group)
        if "." in key:
            state_dicts.add(group)

    parameters = []
    for entry in entries:
        if not _may_be_parameter(entry):
            continue
        group, _, key = entry.name.rpartition("/")
        is_bias = key == "bias" and group in with_weight
        if is_bias or group in state_dicts or MODEL_KEY.fullmatch(group.rpartition("/")[2]):
            parameters.append(entry)
    return parameters


def _may_be_parameter(entry: Entry) -> bool:
    """Return whether `entry` is floats with no other role, and neither a buffer nor a copy."""
    if entry.role is not Role.UNKNOWN or "float" not in entry.array.dtype:
        return False
    # GPT-2 and nanoGPT save their causal mask [1, 1, T, T] as `attn.bias`.
    if entry.name.endswith("attn.bias") and entry.array.ndim == 4:
        return False
    return not BUFFER.search(entry.name.rpartition("/")[2]) and not _is_copy(entry)


def _is_trained_weight(entry: Entry) -> bool:
    """Return whether `entry` is a weight of the model itself, and not a copy or its momentum."""
    return entry.role is Role.WEIGHT and not _is_copy(entry)


def _is_copy(entry: Entry) -> bool:
    """Return whether `entry` only has a parameter's name, as an average or a momentum does."""
    # kfac-jax keeps its momentum as `velocities`, under the names of the parameters.
    return bool(COPY.search(entry.name)) or entry.name.startswith("velocities")


def _parameter_name(weight: Entry) -> str:
    """Return a weight's name in the model, such as `fc.weight` for `model/module.fc.weight`."""
    prefix = MODEL_KEYS.match(weight.name)
    start = prefix.end() if prefix else 0
    return WRAPPER.sub("", weight.name[start:].replace("/", "."))


def _by_ending(weights: Iterable[Entry]) -> dict[str, set[Entry]]:
    """Return the weights by their dotted paths, with and without the first few keys."""
    by_ending: dict[str, set[Entry]] = defaultdict(set)
    for weight in weights:
        keys = weight.name.replace("/", ".").split(".")
        for dropped in range(min(MOST_LEADING_KEYS + 1, len(keys))):
            by_ending[".".join(keys[dropped:])].add(weight)
    return by_ending


def _weight_by_name(layer: Layer, by_ending: Mapping[str, set[Entry]]) -> Entry | None:
    """Return the weight that is named after `layer`, or None unless there is exactly one."""
    if not layer.model_name:
        return None
    # The endings have dots for slashes, also where a slash is part of a module's own name.
    name = layer.model_name.replace("/", ".")
    fitting: set[Entry] = set()
    for ending in (name, f"{name}.weight", f"{name}.kernel"):
        fitting.update(by_ending.get(ending, ()))
    if len(fitting) > 1:
        # The module `fc` owns `fc.weight`, and not `head.fc.weight`.
        fitting = {weight for weight in fitting if _parameter_name(weight).startswith(name)}
    return fitting.pop() if len(fitting) == 1 else None
