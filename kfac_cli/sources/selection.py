"""Which arrays, factors and layers a command works on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kfac_cli.errors import NothingFoundError, SourceError
from kfac_cli.globs import Globs, Names, unmatched
from kfac_cli.limits import MAX_ARRAYS
from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.model.store import Stray
from kfac_cli.report.remarks import Message, Remark, Skipped, troubled
from kfac_cli.sources.opening import passed_over
from kfac_cli.spelling import option
from kfac_cli.text import dims, natural, some

FACTOR, LAYER = "factor (a square matrix)", "layer (a pair <layer>/A and <layer>/G)"


Item = Entry | Problem | Text | Stray | Layer


def names_of(item: Item, *aliases: str) -> Names:
    """Return what a glob may call `item`, which also goes by `aliases`."""
    own = [item.name, *aliases]
    owners = [item.model_name] if isinstance(item, Entry | Layer) else []
    return Names(own, owners, unopened=isinstance(item, Problem) and item.container)


def selectable(snapshots: Sequence[Snapshot], by_layer: bool) -> Iterator[Names]:
    """Yield the names of every array. With `by_layer`, a factor also goes by its layer's name."""
    for snapshot in snapshots:
        yield from map(names_of, (*snapshot.others, *snapshot.auxiliary))
        yield from map(names_of, snapshot.problems)
    for block in _joined(snapshots):
        if by_layer and (block.is_layer or block.absent):
            yield names_of(block, *block.absent)
        yield from map(names_of, block.entries)
        for member in () if _vast_stacks(block) else block.members():
            aliases = [member.name] if by_layer and member.is_layer else []
            yield from (names_of(entry, *aliases) for entry in member.covariances)


def _vast_stacks(block: Layer) -> list[Entry]:
    return [entry for entry in block.covariances if entry.array.shape[:-2] > (MAX_ARRAYS,)]


class Selection(NamedTuple):
    select: Sequence[str] = ()
    exclude: Sequence[str] = ()
    raw: bool = False
    precision: str | None = None
    config: Any = None  # for the layouts that it declares

    @property
    def globs(self) -> Globs:
        return Globs(self.select, self.exclude)

    def covers(self, item: Item, *aliases: str) -> bool:
        """Is it selected by any of its names? So is a broken file that such an array may lie in."""
        if not (self.select or self.exclude):
            return True
        return self.globs.cover(names_of(item, *aliases))

    def require_matches(self, held: Iterable[Names], snapshots: Sequence[Snapshot]) -> None:
        """Raise NothingFoundError if a `select` glob chooses none of `held`.

        Beside a glob that does match, a mistyped one would leave its layers unjudged in silence.
        """
        if not (self.select and snapshots):
            return
        if idle := unmatched(self.select, list(held)):
            raise Selection(idle).nothing_matched(snapshots, "array")

    def nothing_matched(self, snapshots: Sequence[Snapshot], what: str) -> NothingFoundError:
        globs = [option(key, glob) for key in ("select", "exclude") for glob in getattr(self, key)]
        where, first = some(snapshot.source for snapshot in snapshots), snapshots[0]
        problem = f"no {what} in {where} matched {' '.join(globs)}" if globs else ""
        detail = f"It holds {first.listing()}."
        if first.libraries and set(first.subjects) <= first.applied:
            name, action = first.libraries[0][:2]
            detail = f"It is a {name} dump: {action}. {option('raw', True)} shows what is stored."
            detail += " `kfac check` judges what it applies." * bool(first.applied)
        return NothingFoundError(f"{problem or f'found no {what} in {where}'}. {detail}")


class Factor(NamedTuple):
    entry: Entry
    block: Layer
    layer_names: tuple[str, ...] = ()  # if it has a partner: its layer's, and the stack's of those


class Pair(NamedTuple):
    """A layer."""

    name: str
    a: Factor
    g: Factor


class Found(NamedTuple):
    factors: list[Factor]
    layers: list[Pair]
    halves: list[Factor]  # selected factors whose partner is not
    remarks: list[Remark]  # the errors of selected factors that cannot be read
    derived: dict[Entry, Layer]  # the selected derived arrays

    def warn_of_halves(self, damps_layers: Callable[[Factor], bool]) -> list[Remark]:
        names = [factor.entry.name for factor in self.halves if damps_layers(factor)]
        why = "the other factor of the layer is not selected, so this one is taken alone"
        return [Message("warning", f"{some(names)}: {why}, as M + L I.")] if names else []


def find_factors(snapshots: Sequence[Snapshot], selection: Selection, by_layer: bool) -> Found:
    """The selected factors and layers. With `by_layer`, a glob may also match a layer's name."""
    selection.require_matches(selectable(snapshots, by_layer), snapshots)
    found = Found([], [], [], [], {})
    for snapshot in snapshots:
        found.remarks.extend(
            Message("error", p.message) for p in _lost(snapshot) if selection.covers(p)
        )
    for block in _joined(snapshots):
        if vast := _vast_stacks(block):
            why = f"a stack of {dims(vast[0].array.shape)} is past the limit of {MAX_ARRAYS:,}."
            for e in filter(selection.covers, block.entries):
                found.remarks.extend(
                    [Message("error", f"{e.array.label}: {why}"), Skipped(*e.key, why)]
                )
            continue
        for entry in block.derived:
            if selection.covers(entry, *[block.name] * (by_layer and block.is_layer)):
                found.derived[entry] = block
        for member in block.members():
            names = (block.name, member.name) if len(member.sides) == 2 else ()
            kept = [
                Factor(entry, member, names)
                for entry in member.covariances
                if selection.covers(entry, entry.whole.name, *(names if by_layer else ()))
            ]
            found.factors.extend(kept)
            if names and len(kept) == 2:
                found.layers.append(Pair(member.name, *kept))
            elif names:
                found.halves.extend(kept)
    order = {snapshot.source: i for i, snapshot in enumerate(snapshots)}
    found.factors.sort(key=lambda f: (order[f.entry.source], natural(f.entry.whole.name)))
    found.layers.sort(key=lambda x: (order[x.a.entry.source], natural(x.a.layer_names[0])))
    return found


def require_factors(snapshots: Sequence[Snapshot], selection: Selection, by_layer: bool) -> Found:
    """As `find_factors`, with a note on what is passed over, and an error if nothing is left."""
    snapshots = [_as_matrix(snapshot) for snapshot in snapshots]
    found, lone = find_factors(snapshots, selection, by_layer), defaultdict[str, list[str]](list)
    paired = {side.entry for pair in found.layers for side in (pair.a, pair.g)}
    for entry in (f.entry for f in found.factors if by_layer and f.entry not in paired):
        lone[entry.source].append(entry.name)
    for s in snapshots:
        rest: list[Entry | Problem | Text] = [*s.others, *(x for x in s.texts if not x.auxiliary)]
        rest += {p for p in s.problems if not p.auxiliary} - set(_lost(s))
        names = sorted((item.name for item in rest if selection.covers(item)), key=natural)
        found.remarks.extend(passed_over(s.source, names, "not factors"))
        found.remarks.extend(passed_over(s.source, lone[s.source], "factors with no partner"))
    corrected = by_layer and any(b.corrected in found.derived for b in found.derived.values())
    if snapshots and not (found.layers or corrected if by_layer else found.factors):
        if not troubled(found.remarks):
            found.remarks.append(
                selection.nothing_matched(snapshots, LAYER if by_layer else FACTOR)
            )
        return found
    # One source with no factors must not hide behind another that has some.
    found.remarks.extend(
        Selection().nothing_matched([s], FACTOR)
        for s in snapshots
        if not (
            any(b.covariances or (by_layer and b.corrected) for b in s.layers)
            or _lost(s)
            or (s.named and not s.address.name)
        )
    )
    return found


def _as_matrix(snapshot: Snapshot) -> Snapshot:
    """A derived array that is named directly can be measured, as any matrix can."""
    derived = [entry for block in snapshot.layers if snapshot.named for entry in block.derived]
    if not derived or not (derived[0].array.ndim == 2 or is_square(derived[0].array.shape)):
        return snapshot
    return replace(snapshot, layers=(Layer(derived[0].name, (Axis(derived[0]),)),))


def only_layer(snapshot: Snapshot) -> Layer:
    """The one layer that `snapshot` must hold."""
    layers = sorted(
        (b for b in snapshot.layers if len(b.sides) == 2 or (b.is_layer and b.corrected)),
        key=lambda b: natural(b.name),
    )
    if len(layers) > 1:
        raise SourceError(
            f"{snapshot.source} holds {len(layers)} layers ({some(x.name for x in layers)}), but "
            f"one is needed. Name it, as in {snapshot.address.path}:{layers[0].name}, or give A "
            "and G."
        )
    lost = _lost(snapshot)
    if lost and (not layers or any(block.library or block.sides for block in snapshot.layers[1:])):
        raise SourceError(lost[0].message)
    if not layers:
        raise Selection().nothing_matched([snapshot], LAYER)
    return layers[0]


def _lost(snapshot: Snapshot) -> list[Problem]:
    """The problems that may be factors: all whose shape or place does not rule it out."""
    problems, alone = [p for p in snapshot.problems if not p.auxiliary], len(snapshot.subjects) == 1
    return [p for p in problems if alone or p.shape is None or is_square(p.shape)]


def _joined(snapshots: Sequence[Snapshot]) -> Iterator[Layer]:
    """Every block. Two halves of a layer that lie in different sources are made one."""
    waiting: dict[tuple[Hashable, ...], Layer] = {}
    for block in (block for snapshot in snapshots for block in snapshot.layers):
        if len(block.sides) != 1 or block.derived:
            yield block
            continue
        ((side, entry),) = block.sides.items()
        key = block.mate, entry.array.shape[:-2]
        if other := waiting.pop((*key, "G" if side == "A" else "A"), None):
            parts = [part for half in (block, other) for part in half.axes if part.covariance]
            yield replace(block, axes=tuple(parts[:: 1 if side == "A" else -1]), presumed=False)
        elif waiting.setdefault((*key, side), block) is not block:
            yield block
    yield from waiting.values()
