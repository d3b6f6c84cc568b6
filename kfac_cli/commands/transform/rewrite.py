"""Writes a source out again with some arrays replaced, keeping the others and the attributes."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import Array
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot, Text
from kfac_cli.output.writer import Output, Writer
from kfac_cli.report.remarks import Message
from kfac_cli.report.result import Result
from kfac_cli.sources.formats.address import STDIN
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import natural, some


class Rewrite:
    """`items` are the arrays to write: of a library's layout, only its factors."""

    def __init__(
        self, snapshot: Snapshot, changed: Collection[str], selection: Selection, output: Output
    ) -> None:
        """`changed` are the names of the arrays that may get new values."""
        self.snapshot, self.destination = snapshot, output.destination()
        to, address = self.destination, snapshot.address
        texts = [text for text in snapshot.texts if not text.auxiliary]
        carried = [x for x in texts if to and to.kind in ("hdf5", "npz") and x.content.fetch]
        self.items: list[Entry | Text] = [
            *(x for x in snapshot.arrays if x not in snapshot.applied),
            *carried,
        ]
        self.items.sort(key=lambda item: natural(item.name))
        lost = [text.name for text in texts if text not in carried]
        for problem in (problem for problem in snapshot.problems if not problem.auxiliary):
            if to and selection.covers(problem):
                raise SourceError(
                    f"{problem.message} {option('exclude')} leaves it out of the output."
                )
            lost.append(problem.name)
        # In its own file, an array that is only copied is best left alone, links and all.
        self.in_place = bool(
            to and to.kind == "hdf5" and to.is_file(address.path) and to.group in ("", address.name)
        )
        self.lost = lost if to and not self.in_place else []
        kept = {self._name(x.name) for x in self.items if self.in_place and x.name not in changed}
        self.writer = Writer(output, [self._name(x.name) for x in self.items], [snapshot], kept)
        self._copy_attributes(set(lost), changed)

    def write(self, result: Result, made: Iterable[tuple[Entry | Text, Array | None]]) -> Result:
        """`made` pairs each of `items` with its new values, or with None to copy it."""
        warning = Message(
            "warning", f"{some(self.lost)}: left out, as they cannot be copied there."
        )
        items = (
            (
                self._name(x.name),
                new if new is not None else x.array if isinstance(x, Entry) else x.content,
            )
            for x, new in made
            if new is not None or not self.in_place
        )
        remarks = [*result.remarks, *[warning] * bool(self.lost)]
        return self.writer.stream(replace(result, remarks=remarks), items)

    def _name(self, name: str) -> str:
        """For the output FILE.h5:GROUP, GROUP takes the place of the group that was read."""
        snapshot = self.snapshot
        if snapshot.source == STDIN and snapshot.named:
            return "result"
        if not (self.destination and self.destination.group) or snapshot.named:
            return name
        return "" if name == snapshot.address.name else snapshot.relative(name)

    def _copy_attributes(self, lost: Collection[str], changed: Collection[str]) -> None:
        to = self.destination
        if not to or to.kind not in ("hdf5", "safetensors") or self.snapshot.libraries:
            return
        # One array written as FILE.h5:NAME brings no groups with it.
        only = self.items[0].name if self.writer.single and to.group else None
        for name, attributes in self.snapshot.attributes.items():
            if only in (None, name) and name not in lost and (name in changed or not self.in_place):
                self.writer.attributes[self.writer.place(self._name(name))] = attributes()
