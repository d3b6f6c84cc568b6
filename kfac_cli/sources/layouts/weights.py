"""Finds the model's weights in a Snapshot, and the layer that each belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from kfac_cli.model.layer import Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.layouts.models import COPY, WRAPPER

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
    weights = {_parameter_name(entry): entry for entry in trained}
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
        # An optimiser also knows parameters whose names do not show them to be any, such as biases.
        weights.setdefault(_parameter_name(weight), weight)
    return replace(snapshot, layers=tuple(layers), weights=weights)


def _is_trained_weight(entry: Entry) -> bool:
    """Return whether `entry` is a weight of the model itself, and not a copy or its momentum."""
    if entry.role is not Role.WEIGHT:
        return False
    # kfac-jax keeps its momentum as `velocities`, under the names of the parameters.
    return not COPY.search(entry.name) and not entry.name.startswith("velocities")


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
    name = layer.model_name
    if not name:
        return None
    fitting: set[Entry] = set()
    for ending in (name, f"{name}.weight", f"{name}.kernel"):
        fitting.update(by_ending.get(ending, ()))
    if len(fitting) > 1:
        # The module `fc` owns `fc.weight`, and not `head.fc.weight`.
        fitting = {weight for weight in fitting if _parameter_name(weight).startswith(name)}
    return fitting.pop() if len(fitting) == 1 else None
