"""Writes a source out again with some arrays replaced, keeping the others and the attributes."""

from collections.abc import Iterable, Iterator

from kfac_cli.arrays import Array, LazyArray
from kfac_cli.commands.output import Output, Writer
from kfac_cli.io.address import STDIN
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.io.layouts import Entry
from kfac_cli.io.source import Source
from kfac_cli.report import Report
from kfac_cli.text import some


class Rewrite:
    """`entries` are the arrays to write: of a library's layout, only its factors."""

    def __init__(self, source: Source, output: Output, report: Report) -> None:
        self.source, self.destination = source, output.destination()
        self.entries = [e for e in source.entries if not e.beside and self._carries(e)]
        if self.destination:
            carried = {entry.name for entry in self.entries}
            if lost := [e.name for e in source.entries if not e.beside and e.name not in carried]:
                report.warnings.append(f"{some(lost)}: left out, as the output cannot hold them.")
        self.writer = Writer(output, [self._name(e.name) for e in self.entries], [source], report)
        self._copy_attributes()

    def write(self, results: Iterable[tuple[Entry, Array | None]]) -> None:
        """`results` pairs each of `entries` with its new values, or with None to copy it."""
        self.writer.stream(self._items(results))

    def _items(
        self, results: Iterable[tuple[Entry, Array | None]]
    ) -> Iterator[tuple[str, LazyArray]]:
        to = self.destination
        in_place = to and to.kind == "hdf5" and to.is_file(self.source.address.path)
        for entry, values in results:
            name = self._name(entry.name)
            if values is not None:
                yield self.writer.result(name, values)
            # In its own file, an array that is only copied is best left alone, links and all.
            elif not (in_place and self.writer.place(name) == entry.name):
                yield name, entry.array

    def _carries(self, entry: Entry) -> bool:
        """Can the output hold it? A numeric array that cannot be read is an error."""
        array, to = entry.array, self.destination
        if isinstance(array, NotNumbers):
            return bool(to and to.kind in ("hdf5", "npz") and array.fetch)
        if to and isinstance(array, Unreadable):
            raise array.error()
        return True

    def _name(self, name: str) -> str:
        """Under -o FILE.h5:GROUP, GROUP takes the place of the group that was read."""
        if self.source.text == STDIN and self.source.lone:
            return "result"
        if not (self.destination and self.destination.group) or self.source.named:
            return name
        return "" if name == self.source.address.name else self.source.relative(name)

    def _copy_attributes(self) -> None:
        to = self.destination
        if not to or to.kind not in ("hdf5", "safetensors") or self.source.layouts:
            return
        # One array written as FILE.h5:NAME brings no groups with it.
        only = self.entries[0].name if self.writer.single and to.group else None
        for name, attributes in self.source.attributes.items():
            if only in (None, name):
                self.writer.attributes[self.writer.place(self._name(name))] = attributes()
