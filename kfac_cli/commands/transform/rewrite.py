"""Writes a source out again with some arrays replaced, keeping the others and the attributes."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import Array
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot, Text
from kfac_cli.options.groups import Writing
from kfac_cli.output.writer import Items, Writer, destination_of
from kfac_cli.report.remarks import Message
from kfac_cli.report.result import Result
from kfac_cli.sources.formats.address import STDIN
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import natural, some

# The kinds of destination that can hold strings, and those that can hold attributes.
HOLD_TEXT = "hdf5", "npz"
HOLD_ATTRIBUTES = "hdf5", "safetensors"
# Each item with its new values, or with None to copy it.
NewValues = Iterable[tuple[Entry | Text, Array | None]]


class Rewrite:
    """A planned copy of a source. It writes `items`: of a library's layout, only the factors."""

    def __init__(
        self,
        snapshot: Snapshot,
        changed: Collection[str],
        selection: Selection,
        output: Writing,
        hold: bool,
    ) -> None:
        """Check the destination. `changed` are the names of the arrays that may get new values.

        With `hold`, the result gets the copy too.
        """
        self._snapshot = snapshot
        self._hold = hold
        self._destination = destination_of(output)
        # In its own file, an array that is only copied is best left alone, links and all.
        self._in_place = self._is_own_place()

        self.items: list[Entry | Text] = [
            entry for entry in snapshot.arrays if entry not in snapshot.applied
        ]
        self._lost: list[str] = []  # the names of what cannot be copied
        for text in snapshot.texts:
            if text.auxiliary:
                continue
            if self._can_copy(text):
                self.items.append(text)
            else:
                self._lost.append(text.name)
        self.items.sort(key=lambda item: natural(item.name))
        self._lost += self._unreadable(selection)

        names = [self._written_name(item.name) for item in self.items]
        kept = set()
        if self._in_place:
            kept = {
                self._written_name(item.name) for item in self.items if item.name not in changed
            }
        self._writer = Writer(output, names, [snapshot], kept, hold=hold)
        self._copy_attributes(changed)

    def write(self, result: Result, new_values: NewValues) -> Result:
        """Write each of `items` as `new_values` yields it, and return `result` with that said."""
        if self._lost and self._destination and not self._in_place:
            text = f"{some(self._lost)}: left out, as they cannot be copied there."
            result = replace(result, remarks=[*result.remarks, Message("warning", text)])
        return self._writer.stream(result, self._contents(new_values))

    def _contents(self, new_values: NewValues) -> Items:
        """Yield the name and the content of each item."""
        for item, values in new_values:
            name = self._written_name(item.name)
            if values is not None:
                yield name, values
            else:
                yield name, item.array if isinstance(item, Entry) else item.content

    def _is_own_place(self) -> bool:
        """Return whether the destination is the HDF5 file and group that are being read."""
        destination = self._destination
        address = self._snapshot.address
        if not destination or destination.kind != "hdf5":
            return False
        return destination.is_file(address.path) and destination.group in ("", address.name)

    def _can_copy(self, text: Text) -> bool:
        if not self._destination or self._destination.kind not in HOLD_TEXT:
            return False
        return bool(text.content.fetch)

    def _unreadable(self, selection: Selection) -> list[str]:
        """Return the names of what cannot be read. One that is to be written is an error."""
        problems = [problem for problem in self._snapshot.problems if not problem.auxiliary]
        for problem in problems:
            if (self._destination or self._hold) and selection.covers(problem):
                raise SourceError(
                    f"{problem.message} {option('exclude')} leaves it out of the output."
                )
        return [problem.name for problem in problems]

    def _written_name(self, name: str) -> str:
        """Return the name that an array or a group gets at the destination.

        For the output FILE.h5:GROUP, GROUP takes the place of the group that was read.
        """
        snapshot = self._snapshot
        if snapshot.named:
            return "result" if snapshot.source == STDIN else name
        if not (self._destination and self._destination.group):
            return name
        return "" if name == snapshot.address.name else snapshot.relative(name)

    def _copy_attributes(self, changed: Collection[str]) -> None:
        """Hand the writer the attributes of what it writes, if they have somewhere to go."""
        destination = self._destination
        can_be_saved = destination is not None and destination.kind in HOLD_ATTRIBUTES
        if not (can_be_saved or self._hold) or self._snapshot.libraries:
            return
        # One array written as FILE.h5:NAME brings no groups with it.
        is_lone = self._writer.single and bool(destination and destination.group)
        lost = set(self._lost)
        for name, read_attributes in self._snapshot.attributes.items():
            if name in lost or (is_lone and name != self.items[0].name):
                continue
            if self._in_place and name not in changed:
                continue
            place = self._writer.place(self._written_name(name))
            self._writer.attributes[place] = read_attributes()
