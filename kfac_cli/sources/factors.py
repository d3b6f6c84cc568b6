"""Finds the factors, layers and derived arrays that a command works on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.limits import MAX_ARRAYS
from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.report.remarks import Message, Remark, Skipped, troubled
from kfac_cli.sources.opening import passed_over
from kfac_cli.sources.selection import Selection, joined_layers, selectable, vast_stack
from kfac_cli.text import dims, natural, some

FACTOR = "factor (a square matrix)"
LAYER = "layer (a pair <layer>/A and <layer>/G)"


class Factor(NamedTuple):
    """One covariance [n, n], and the layer that it belongs to."""

    entry: Entry
    layer: Layer
    layer_names: tuple[str, ...] = ()  # if it has a partner: its stack of layers', and its layer's


class Found(NamedTuple):
    """What is selected in some sources. A stack is taken apart into its members."""

    factors: list[Factor]
    layers: list[Layer]  # those whose A and G are both selected
    halves: list[Factor]  # selected factors whose partner is not
    remarks: list[Remark]  # the errors of selected factors that cannot be read
    derived: dict[Entry, Layer]  # the selected derived arrays

    def warn_of_halves(self, damps_layers: Callable[[Factor], bool]) -> list[Remark]:
        """Warn of the `halves` whose damping was meant for their whole layer."""
        names = [factor.entry.name for factor in self.halves if damps_layers(factor)]
        if not names:
            return []
        why = "the other factor of the layer is not selected, so this one is taken alone"
        return [Message("warning", f"{some(names)}: {why}, as M + L I.")]


def find_factors(
    snapshots: Sequence[Snapshot], selection: Selection, by_layer: bool, must_match: bool = True
) -> Found:
    """Return what is selected, in the order of the sources and then of the names.

    With `by_layer`, a glob that matches a layer's name selects its arrays. With `must_match`, one
    that matches nothing is an error.
    """
    if must_match:
        selection.require_matches(selectable(snapshots, by_layer), snapshots)
    found = Found([], [], [], [], {})
    for snapshot in snapshots:
        for problem in filter(selection.covers, _unreadable_factors(snapshot)):
            found.remarks.append(Message("error", problem.message))
    stack_names: dict[Layer, str] = {}
    for layer in joined_layers(snapshots):
        if stack := vast_stack(layer):
            why = f"a stack of {dims(stack.array.shape)} is past the limit of {MAX_ARRAYS:,}."
            for entry in filter(selection.covers, layer.entries):
                found.remarks.append(Message("error", f"{entry.array.label}: {why}"))
                found.remarks.append(Skipped(*entry.key, why))
            continue
        aliases = [layer.name] if by_layer and layer.is_layer else []
        for entry in layer.derived:
            if selection.covers(entry, *aliases):
                found.derived[entry] = layer
        for member in layer.members():
            stack_names[member] = layer.name
            _add_member(found, member, layer.name, selection, by_layer)
    place = {snapshot.source: i for i, snapshot in enumerate(snapshots)}
    found.factors.sort(key=lambda f: (place[f.entry.source], natural(f.entry.whole.name)))
    found.layers.sort(key=lambda layer: (place[layer.a.source], natural(stack_names[layer])))
    return found


def _add_member(
    found: Found, layer: Layer, stack_name: str, selection: Selection, by_layer: bool
) -> None:
    """Add to `found` the selected factors of `layer`, which holds no stack."""
    is_pair = len(layer.sides) == 2
    names = (stack_name, layer.name) if is_pair else ()
    aliases = names if by_layer else ()
    factors = [
        Factor(entry, layer, names)
        for entry in layer.covariances
        if selection.covers(entry, entry.whole.name, *aliases)
    ]
    found.factors.extend(factors)
    if is_pair and len(factors) == 2:
        found.layers.append(layer)
    elif is_pair:
        found.halves.extend(factors)


def require_factors(snapshots: Sequence[Snapshot], selection: Selection, by_layer: bool) -> Found:
    """Return what `find_factors` does, with notes on what is passed over.

    Its remarks hold an error if nothing is left, and one for each source that has no factors.
    """
    snapshots = [_as_matrix(snapshot) for snapshot in snapshots]
    found = find_factors(snapshots, selection, by_layer)
    unpaired: defaultdict[str, list[str]] = defaultdict(list)
    if by_layer:
        paired = set(found.layers)
        for factor in found.factors:
            if factor.layer not in paired:
                unpaired[factor.entry.source].append(factor.entry.name)
    for snapshot in snapshots:
        source = snapshot.source
        found.remarks.extend(passed_over(source, _no_factors(snapshot, selection), "not factors"))
        found.remarks.extend(passed_over(source, unpaired[source], "factors with no partner"))

    has_work = bool(found.factors)
    if by_layer:
        has_corrected = any(layer.corrected in found.derived for layer in found.derived.values())
        has_work = bool(found.layers) or has_corrected
    if has_work:
        # One source with no factors must not hide behind another that has some.
        for snapshot in snapshots:
            if not _may_hold_factors(snapshot, by_layer):
                found.remarks.append(Selection().nothing_matched([snapshot], FACTOR))
    elif snapshots and not troubled(found.remarks):
        found.remarks.append(selection.nothing_matched(snapshots, LAYER if by_layer else FACTOR))
    return found


def _no_factors(snapshot: Snapshot, selection: Selection) -> list[str]:
    """Return the names of the selected things that lie among the factors, and are none."""
    unreadable = set(_unreadable_factors(snapshot))
    items: list[Entry | Problem | Text] = [*snapshot.others]
    items += [text for text in snapshot.texts if not text.auxiliary]
    items += [p for p in snapshot.problems if not p.auxiliary and p not in unreadable]
    return sorted((item.name for item in items if selection.covers(item)), key=natural)


def _may_hold_factors(snapshot: Snapshot, by_layer: bool) -> bool:
    """Return whether it has curvature, might have, or is one of several files of one array each."""
    if any(layer.covariances or (by_layer and layer.corrected) for layer in snapshot.layers):
        return True
    return bool(_unreadable_factors(snapshot)) or (snapshot.named and not snapshot.address.name)


def _as_matrix(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot`, with a derived array that its address names taken for a factor."""
    derived = [entry for layer in snapshot.layers for entry in layer.derived]
    if not (snapshot.named and derived):
        return snapshot
    entry = derived[0]
    if entry.array.ndim != 2 and not is_square(entry.array.shape):
        return snapshot
    return replace(snapshot, layers=(Layer(entry.name, (Axis(entry),)),))


def only_layer(snapshot: Snapshot) -> Layer:
    """Return the one K-FAC layer that `snapshot` holds, or raise SourceError."""
    layers = [x for x in snapshot.layers if len(x.sides) == 2 or (x.is_layer and x.corrected)]
    layers.sort(key=lambda layer: natural(layer.name))
    if len(layers) > 1:
        how = "Give a mapping with that layer's arrays alone"
        if snapshot.address.path:
            how = f"Name it, as in {snapshot.address.path}:{layers[0].name}"
        raise SourceError(
            f"{snapshot.source} holds {len(layers)} layers ({some(x.name for x in layers)}), but "
            f"one is needed. {how}, or give A and G."
        )
    unreadable = _unreadable_factors(snapshot)
    # What cannot be read may be the layer, or the rest of a second one.
    has_second = any(layer.library or layer.sides for layer in snapshot.layers[1:])
    if unreadable and (has_second or not layers):
        raise SourceError(unreadable[0].message)
    if not layers:
        raise Selection().nothing_matched([snapshot], LAYER)
    return layers[0]


def _unreadable_factors(snapshot: Snapshot) -> list[Problem]:
    """Return the problems that may be factors: all whose shape or place does not rule it out."""
    problems = [problem for problem in snapshot.problems if not problem.auxiliary]
    if len(snapshot.subjects) == 1:
        return problems
    return [p for p in problems if p.shape is None or is_square(p.shape)]
