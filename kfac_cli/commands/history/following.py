"""Chooses the layers and the arrays of one checkpoint that `history` follows. No value is read."""

from collections.abc import Sequence
from dataclasses import replace

from kfac_cli import globs
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.sources.selection import Selection, names_of, selectable


def followed_layers(snapshot: Snapshot) -> list[Layer]:
    """Return what `history` follows in a checkpoint. Each weight is in one of these at most.

    First come the layers with curvature, then the optimisers' other parameters, and then the
    weights that belong to neither. A matrix that only its shape made a factor counts only where
    there is nothing else.
    """
    curved = [layer for layer in snapshot.layers if layer.entries and not layer.is_weight]
    layers = [layer for layer in curved if not layer.presumed]
    if not layers and not snapshot.parameters:
        layers = curved
    owners = {layer.owner for layer in layers}
    weights = {layer.weight for layer in layers if layer.weight}
    for parameter in snapshot.parameters:
        is_followed = parameter.owner in owners or parameter.weight in weights
        if not is_followed and (parameter.moments or parameter.weight):
            layers.append(parameter)
    taken = {entry for layer in layers for entry in (layer.weight, *layer.entries)}
    for name, weight in snapshot.weights.items():
        if weight not in taken and weight.array.size:
            layers.append(Layer(weight.name, (), model_name=name, weight=weight))
    return layers


def selected_part(layer: Layer, selection: Selection) -> Layer | None:
    """Return `layer` without the arrays that are not selected, or None if none is left."""

    def kept(entry: Entry) -> Entry | None:
        return entry if selection.globs.cover(_names_in(layer, entry)) else None

    chosen = layer.mapped(kept)
    own = layer.entries or [*moments_of(layer), *filter(None, [layer.weight])]
    if not any(map(kept, own)):
        return None
    # A layer that is selected brings its weight, unless that is excluded by name.
    excluding = globs.Globs(exclude=selection.exclude)
    if layer.weight and not excluding.cover(names_of(layer.weight)):
        return replace(chosen, weight=None)
    return chosen


def idle_globs(given: Sequence[str], snapshot: Snapshot, layers: Sequence[Layer]) -> set[str]:
    """Return the `given` globs that match nothing in `snapshot`, or in its followed `layers`."""
    if not given:
        return set()
    held = list(selectable([snapshot], by_layer=True))
    for layer in layers:
        entries = [*layer.entries, *moments_of(layer), *filter(None, [layer.weight])]
        held += [_names_in(layer, entry) for entry in entries]
    return set(globs.unmatched(given, held))


def moments_of(layer: Layer) -> list[Entry]:
    """Return the arrays of the optimiser's state for `layer`, but for curvature and counter."""
    return [*layer.moments.judged, *layer.moments.rest] if layer.moments else []


def _names_in(layer: Layer, entry: Entry) -> globs.Names:
    """Return an array's names as in `check`. Its owners include the name that its row has here."""
    names = names_of(entry, layer.name) if layer.is_layer else names_of(entry)
    return names._replace(owners=[*names.owners, layer.name, layer.owner, layer.model_name])
