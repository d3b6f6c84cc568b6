"""Opens the sources of one command, and closes them when it ends."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from kfac_cli import layouts
from kfac_cli.errors import KfacError, SourceError
from kfac_cli.formats.address import resolve
from kfac_cli.formats.opening import open_store
from kfac_cli.model.result import Recognised, Remark, Said
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Address, Handles
from kfac_cli.text import count, some

Source = str | os.PathLike[str]


class Sources(ExitStack):
    def __init__(self, raw: bool = False) -> None:
        super().__init__()
        # The Stores share one pool, which bounds the open files however many a glob matches.
        self.raw, self.handles = raw, self.enter_context(Handles())

    def at(self, address: Address) -> Snapshot:
        return layouts.snapshot(self.enter_context(open_store(address, self.handles)), self.raw)

    def one(self, source: Source) -> Snapshot:
        """A source that must be one file or folder."""
        addresses = resolve(os.fspath(source))
        if len(addresses) > 1:
            raise SourceError(
                f"{source} matches {len(addresses)} files ({some(a.path for a in addresses)}), "
                "but one source is needed here."
            )
        return self.at(addresses[0])

    def many(self, sources: Iterable[Source]) -> tuple[list[Snapshot], list[Remark]]:
        """Those that can be opened, and what is to be said of them and of the rest."""
        snapshots, failures = [], []
        for text in dict.fromkeys(os.fspath(source) for source in sources):
            try:
                addresses = resolve(text)
            except KfacError as error:
                failures.append(error)
                continue
            for address in addresses:
                try:
                    snapshots.append(self.at(address))
                except KfacError as error:
                    failures.append(error)
        return snapshots, [*failures, *described(snapshots)]


def described(snapshots: Iterable[Snapshot]) -> list[Remark]:
    """The sources' layouts, and what was done to their arrays."""
    remarks: list[Remark] = []
    for snapshot in snapshots:
        remarks += [Said("note", note) for note in snapshot.notes]
        remarks += [Recognised(snapshot.source, x.name, x.action) for x in snapshot.libraries]
    return remarks


def passed_over(source: str, names: Sequence[str], why: str) -> list[Remark]:
    what = count(len(names), "array")
    return [Said("note", f"{source}: passed over {what} ({why}): {some(names, 3)}.")] * bool(names)
