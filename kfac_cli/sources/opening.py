"""Opens the sources of one command, and closes them when it ends."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from kfac_cli.errors import InvalidParameterError, KfacError, NothingFoundError, SourceError
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Address, Handles
from kfac_cli.report.remarks import Message, Recognised, Remark, Skipped
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.formats.opening import open_store
from kfac_cli.sources.layouts import recognise as layouts
from kfac_cli.spelling import option
from kfac_cli.text import count, some

T = TypeVar("T")
# An address, an array, a mapping or list of arrays, or an object with `state_dict()`.
Source = Any
FilePath = str | os.PathLike[str]
# Of an optimiser's parameters: the names themselves, or a file with one on each line.
Names = FilePath | Sequence[str] | None


class Sources(ExitStack):
    def __init__(self, raw: bool = False, config: Any = None, names: Names = None) -> None:
        """`config` is a Config or its path, and `names` a list or the path of one."""
        super().__init__()
        if _is_address(config):
            from kfac_cli.options.config_file import load_config

            config = load_config(config)
        self.reading = layouts.ReadOptions(raw, config.layouts if config else (), _names(names))
        # The Stores share one pool, which bounds the open files however many a glob matches.
        self.handles = self.enter_context(Handles())
        self.labels = Counter[str]()

    def at(self, address: Address) -> Snapshot:
        return layouts.snapshot(self.enter_context(open_store(address, self.handles)), self.reading)

    def one(self, source: Source, label: str = "") -> Snapshot:
        """A source that must be one file, folder or object. An object goes by `label`."""
        if not _is_address(source):
            from kfac_cli.sources.formats.live import open_object

            self.labels[label := label or type(source).__name__] += 1
            label = f"<{label} {self.labels[label]}>" if self.labels[label] > 1 else f"<{label}>"
            store = self.enter_context(open_object(source, label, self.handles))
            return layouts.snapshot(store, self.reading)
        addresses = resolve(os.fspath(source))
        if len(addresses) > 1:
            raise SourceError(
                f"{source} matches {len(addresses)} files ({some(a.path for a in addresses)}), "
                "but one source is needed here."
            )
        return self.at(addresses[0])

    def many(self, sources: Sequence[Source]) -> tuple[list[Snapshot], list[Remark]]:
        """Those that can be opened, and what is to be said of them and of the rest."""
        if not sources:
            raise InvalidParameterError("give at least one source.")
        snapshots, failures, seen = [], list[Remark](), set()

        def attempt(opening: Callable[[Any], T], source: Source) -> list[T]:
            try:
                return [opening(source)]
            except KfacError as error:
                name = source.text if isinstance(source, Address) else source
                name = name if isinstance(name, str) else f"<{type(source).__name__}>"
                failures.extend([error, Skipped(name, None, error.text)])
                return []

        for source in spread(sources):
            if not _is_address(source):
                snapshots += attempt(self.one, source)
                continue
            for address in chain(*attempt(resolve, os.fspath(source))):
                snapshots += [] if address.text in seen else attempt(self.at, address)
                seen.add(address.text)
        self.enter_context(_naming([x for x in failures if isinstance(x, KfacError)]))
        return snapshots, [*failures, *described(snapshots)]


@contextmanager
def _naming(failures: Sequence[KfacError]) -> Iterator[None]:
    """If nothing is found, name the sources that did not open: it may have been in those."""
    try:
        yield
    except NothingFoundError as error:
        if not failures:
            raise
        raise SourceError(" ".join(x.text for x in (*failures, error))) from error


def _names(given: Any) -> list[str] | None:
    if not _is_address(given):
        return None if given is None else [str(name) for name in given]
    try:
        lines = Path(given).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InvalidParameterError(
            f"cannot read {option('names', os.fspath(given))}: {why}."
        ) from error
    return [line.strip() for line in lines if line.strip()]


def spread(sources: Iterable[Source]) -> Iterator[Source]:
    """A list of paths is so many sources, where a list of arrays is one."""
    for source in sources:
        paths = isinstance(source, list | tuple) and source and all(map(_is_address, source))
        yield from source if paths else [source]


def _is_address(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def described(snapshots: Iterable[Snapshot]) -> list[Remark]:
    """The sources' layouts, and what was done to their arrays."""
    remarks: list[Remark] = []
    for snapshot in snapshots:
        remarks += [Message("note", note) for note in snapshot.notes]
        remarks += [Recognised(snapshot.source, x.name, x.action) for x in snapshot.libraries]
    return remarks


def passed_over(source: str, names: Sequence[str], why: str) -> list[Remark]:
    what = count(len(names), "array")
    return [Message("note", f"{source}: passed over {what} ({why}): {some(names, 3)}.")] * bool(
        names
    )
