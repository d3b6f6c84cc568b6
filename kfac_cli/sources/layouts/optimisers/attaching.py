"""Makes a Layer of each saved parameter, with its moments and its weight."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Bound, Entry, Layer, Moments
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts import optimiser
from kfac_cli.sources.layouts.nodes import whole_number
from kfac_cli.sources.layouts.optimisers import keys
from kfac_cli.sources.layouts.optimisers.by_parameter import is_stacked
from kfac_cli.sources.layouts.optimisers.required import absent_array
from kfac_cli.sources.layouts.optimisers.saved import SavedParameter

Entries = Mapping[LazyArray, Entry]


def with_parameters(snapshot: Snapshot, saved: Sequence[SavedParameter]) -> Snapshot:
    """Return `snapshot` with its `parameters`. A layer that has curvature gains its moments.

    A parameter is left out if none of its arrays is in `snapshot`, which its address may narrow.
    """
    entries = {entry.array: entry for entry in (*snapshot.arrays, *snapshot.auxiliary)}
    with_curvature = {layer.name: layer for layer in snapshot.layers if layer.library}
    curvature = {entry for layer in snapshot.layers for entry in layer.entries}
    # nanochat and L-BFGS keep a whole group's state with its first parameter. The rest lack none.
    stacked = {x.group_path for x in saved if is_stacked(x.state) or x.group["history_size"]}
    sharing = Counter(x.step.path for x in saved if x.step)
    parameters = []
    completed: dict[Layer, Layer] = {}
    for parameter in saved:
        moments = _moments(parameter, entries, curvature)
        has_arrays = any(node.arrays for node in parameter.state.values())
        if has_arrays and moments is None:
            continue
        if not has_arrays and (snapshot.address.name or parameter.group_path in stacked):
            continue
        weight = _entry(parameter.weight, entries)
        if layer := with_curvature.get(parameter.path):
            completed[layer] = replace(layer, moments=moments, group=parameter.group_path)
            parameters.append(completed[layer])
        else:
            shared_by = sharing[parameter.step.path] if parameter.step else 1
            parameters.append(_without_curvature(parameter, moments, weight, shared_by))
    layers = [completed.get(layer, layer) for layer in snapshot.layers]
    weights = _weights(snapshot, parameters)
    return replace(snapshot, layers=tuple(layers), parameters=tuple(parameters), weights=weights)


def _weights(snapshot: Snapshot, parameters: Sequence[Layer]) -> dict[str, Entry]:
    """Return the snapshot's weights with those of `parameters`, and without any of their moments.

    optax files a moment under its weight's own name, so by that alone it would be one.
    """
    moments: set[Entry | None] = set()
    for layer in parameters:
        if layer.moments:
            moments.update([*layer.moments.judged, *layer.moments.rest, layer.moments.counter])
    weights = {name: entry for name, entry in snapshot.weights.items() if entry not in moments}
    known = set(weights.values())
    for layer in parameters:
        if layer.weight and layer.weight not in known:
            weights.setdefault(layer.model_name or layer.weight.name, layer.weight)
    return weights


def _without_curvature(
    parameter: SavedParameter, moments: Moments | None, weight: Entry | None, shared_by: int
) -> Layer:
    method = _method(parameter)
    return Layer(
        parameter.path,
        (),
        library=keys.library_of(method) if method else None,
        model_name=parameter.model_name,
        schedule=RefreshSchedule(step=whole_number(parameter.step), shared_by=shared_by),
        owner=parameter.owner,
        weight=weight,
        moments=moments,
        group=parameter.group_path,
        settings=optimiser.settings(parameter.group),
    )


def _method(parameter: SavedParameter) -> str | None:
    arrays = [key for key, node in parameter.state.items() if node.arrays]
    return parameter.method or keys.method_of(arrays, parameter.group)


def _moments(parameter: SavedParameter, entries: Entries, curvature: set[Entry]) -> Moments | None:
    """Return the roles of the arrays in a parameter's state, or None if it has no array."""
    everything = [
        entry
        for node in parameter.state.values()
        for inner in node.walk()
        if (entry := _entry(inner, entries))
    ]
    if not everything:
        return None
    # Quantised moments are integers, whose values mean something else.
    by_key = {
        keys.plain_key(key): entry
        for key, node in parameter.state.items()
        if (entry := _entry(node, entries)) and "float" in entry.array.dtype and entry.array.size
    }
    group = parameter.group
    betas = _betas(group)
    method = _method(parameter)
    bound = keys.bound_of(method, parameter.state, has_betas=betas is not None)
    like_weight = keys.keys_like_weight(method, bound, parameter.state)
    moments = Moments(
        first=_first_of(keys.FIRST, by_key),
        second=_first_of(keys.SECOND, by_key),
        squares=tuple(by_key[key] for key in keys.SQUARES if key in by_key),
        master=_first_of(keys.MASTER, by_key),
        counter=_entry(parameter.step, entries),
        peak=by_key.get("exp_inf") if method == keys.ADAMAX else None,
        like_weight=tuple(by_key[key] for key in like_weight if key in by_key),
        reduced=tuple(by_key[key] for key in keys.REDUCED if method and key in by_key),
        absent=absent_array(parameter.state, group),
        bound=bound,
        betas=betas,
        epsilon=group["eps"].number if bound in (Bound.BY_ENTRY, Bound.IN_SUM) else None,
    )
    known = {*moments.judged, moments.counter}
    rest = tuple(x for x in everything if x not in known and x not in curvature)
    return replace(moments, rest=rest)


def _first_of(wanted: Iterable[str], by_key: Mapping[str, Entry]) -> Entry | None:
    """Return the array under the first of the `wanted` keys. A scalar there is a setting."""
    for key in wanted:
        if key in by_key and (by_key[key].array.ndim or key.startswith("exp_avg")):
            return by_key[key]
    return None


def _betas(group: Node) -> tuple[float, float] | None:
    settings = optimiser.settings(group)
    first = settings.get("beta1", -1)
    second = settings.get("beta2", -1)
    return (first, second) if 0 <= first < 1 and 0 < second <= 1 else None


def _entry(node: Node | None, entries: Entries) -> Entry | None:
    if node is None or not isinstance(node.content, LazyArray):
        return None
    return entries.get(node.content)
