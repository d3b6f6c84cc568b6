"""Writes a source out again with some arrays replaced, keeping the others and the attributes."""

from collections.abc import Collection, Iterable

from kfac_cli.arrays import Array
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.selection import Selection
from kfac_cli.errors import SourceError
from kfac_cli.io.address import STDIN
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.io.layouts import Entry
from kfac_cli.io.source import Source
from kfac_cli.report import Report
from kfac_cli.text import some


class Rewrite:
    """`entries` are the arrays to write: of a library's layout, only its factors."""

    def __init__(
        self,
        source: Source,
        changed: Collection[str],
        selection: Selection,
        output: Output,
        report: Report,
    ) -> None:
        """`changed` are the names of the arrays that may get new values."""
        self.source, self.destination = source, output.destination()
        to, present = self.destination, [entry for entry in source.entries if not entry.beside]
        self.entries = [entry for entry in present if self._carries(entry, selection)]
        # In its own file, an array that is only copied is best left alone, links and all.
        self.in_place = bool(
            to
            and to.kind == "hdf5"
            and to.is_file(source.address.path)
            and to.group in ("", source.address.name)
        )
        carried = {entry.name for entry in self.entries}
        lost = [entry.name for entry in present if entry.name not in carried]
        if lost and to and not self.in_place:
            report.warnings.append(f"{some(lost)}: left out, as they cannot be copied there.")
        kept = {self._name(name) for name in carried if self.in_place and name not in changed}
        names = [self._name(entry.name) for entry in self.entries]
        self.writer = Writer(output, names, [source], report, kept)
        self._copy_attributes(set(lost), changed)

    def write(self, results: Iterable[tuple[Entry, Array | None]]) -> None:
        """`results` pairs each of `entries` with its new values, or with None to copy it."""
        self.writer.stream(
            (self._name(entry.name), entry.array)
            if values is None
            else self.writer.result(self._name(entry.name), values)
            for entry, values in results
            if values is not None or not self.in_place
        )

    def _carries(self, entry: Entry, selection: Selection) -> bool:
        """Can the output hold it? Numbers that cannot be read are an error unless left out."""
        array, to = entry.array, self.destination
        if isinstance(array, NotNumbers):
            return bool(to and to.kind in ("hdf5", "npz") and array.fetch)
        if to and isinstance(array, Unreadable) and selection.covers(entry):
            raise SourceError(f"{array.error()} --exclude leaves it out of the output.")
        return not isinstance(array, Unreadable)

    def _name(self, name: str) -> str:
        """Under -o FILE.h5:GROUP, GROUP takes the place of the group that was read."""
        if self.source.text == STDIN and self.source.lone:
            return "result"
        if not (self.destination and self.destination.group) or self.source.named:
            return name
        return "" if name == self.source.address.name else self.source.relative(name)

    def _copy_attributes(self, lost: Collection[str], changed: Collection[str]) -> None:
        to = self.destination
        if not to or to.kind not in ("hdf5", "safetensors") or self.source.layouts:
            return
        # One array written as FILE.h5:NAME brings no groups with it.
        only = self.entries[0].name if self.writer.single and to.group else None
        for name, attributes in self.source.attributes.items():
            if only in (None, name) and name not in lost and (name in changed or not self.in_place):
                self.writer.attributes[self.writer.place(self._name(name))] = attributes()
