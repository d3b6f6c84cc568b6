"""What `select` and `exclude` choose among the things that a source holds."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.errors import NothingFoundError
from kfac_cli.globs import Globs, Names, unmatched
from kfac_cli.limits import MAX_ARRAYS
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.model.store import Stray
from kfac_cli.spelling import option
from kfac_cli.text import some

# What to tell a user who gives a recording where factors are needed.
IS_A_RECORDING = "is a recording, which holds samples. `kfac factors` makes the factors from them."

Item = Entry | Problem | Text | Stray | Layer


class Selection(NamedTuple):
    """The globs that a command was given."""

    select: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @property
    def globs(self) -> Globs:
        """The same globs, for names that are no item's."""
        return Globs(self.select, self.exclude)

    @property
    def as_options(self) -> str:
        """The globs as the options that gave them, for a message. It is empty if none was given."""
        options = [option("select", glob) for glob in self.select]
        options += [option("exclude", glob) for glob in self.exclude]
        return " ".join(options)

    def covers(self, item: Item, *aliases: str) -> bool:
        """Return whether `item` is chosen, by any of its names or by one of `aliases`.

        So is a broken file that a chosen array may lie in.
        """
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
        """Return the error for `snapshots` that hold no such thing as `what`, or none chosen."""
        where = some(snapshot.source for snapshot in snapshots)
        problem = f"found no {what} in {where}"
        if self.as_options:
            problem = f"no {what} in {where} matched {self.as_options}"
        return NothingFoundError(f"{problem}. {_what_it_holds(snapshots[0])}")


def _what_it_holds(snapshot: Snapshot) -> str:
    """Return sentences on what `snapshot` holds: its arrays, or what a library's layout did."""
    if snapshot.is_recording:
        return f"It holds {snapshot.listing()}. It {IS_A_RECORDING}"
    if not snapshot.libraries or not set(snapshot.subjects) <= snapshot.applied:
        return f"It holds {snapshot.listing()}."
    library = snapshot.libraries[0]
    raw = option("raw", True)
    text = f"It is a {library.name} dump: {library.action}. {raw} shows what is stored."
    if snapshot.applied:
        text += " `kfac check` judges what it applies."
    return text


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
    for layer in joined_layers(snapshots):
        if by_layer and (layer.is_layer or layer.absent):
            yield names_of(layer, *layer.absent)
        yield from map(names_of, layer.entries)
        if vast_stack(layer):
            continue
        for member in layer.members():
            aliases = [member.name] if by_layer and member.is_layer else []
            yield from (names_of(entry, *aliases) for entry in member.covariances)


def vast_stack(layer: Layer) -> Entry | None:
    """Return a factor of `layer` that stacks more matrices than a source may hold, if one does."""
    for entry in layer.covariances:
        if entry.array.ndim > 2 and entry.array.shape[0] > MAX_ARRAYS:
            return entry
    return None


def joined_layers(snapshots: Sequence[Snapshot]) -> Iterator[Layer]:
    """Yield every layer. An A and its G that lie in different sources come as one layer."""
    waiting: dict[tuple[Hashable, ...], Layer] = {}
    for layer in (layer for snapshot in snapshots for layer in snapshot.layers):
        if len(layer.sides) != 1 or layer.derived:
            yield layer
            continue
        ((side, entry),) = layer.sides.items()
        kin = layer.mate, entry.array.shape[:-2]
        other_side = "G" if side == "A" else "A"
        if partner := waiting.pop((kin, other_side), None):
            halves = (layer, partner) if side == "A" else (partner, layer)
            axes = tuple(axis for half in halves for axis in half.axes if axis.covariance)
            yield replace(layer, axes=axes, presumed=False)
        elif (kin, side) in waiting:
            yield layer
        else:
            waiting[kin, side] = layer
    yield from waiting.values()
