"""Opens the sources of one command, and closes them when it ends."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from kfac_cli.errors import InvalidParameterError, KfacError, NothingFoundError, SourceError
from kfac_cli.model.held import is_holder
from kfac_cli.model.recording import RecordingSource
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Address, Bundle, Handles
from kfac_cli.options.config import Config
from kfac_cli.options.config_file import load_config
from kfac_cli.options.declare import FilePath
from kfac_cli.report.remarks import Message, Recognised, Remark, Skipped
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.formats.opening import open_store
from kfac_cli.sources.layouts import recognise as layouts
from kfac_cli.sources.layouts.declared import Declared
from kfac_cli.spelling import option
from kfac_cli.text import count, some

# An address, an array, a mapping or list of arrays, a Holder, or an object with `state_dict()`.
Source = Any
# Of an optimiser's parameters: the names themselves, or a file with one on each line.
Names = FilePath | Sequence[str] | None


class Sources(ExitStack):
    """Opens sources as Snapshots, whose arrays can be read until the `with` block ends."""

    def __init__(
        self, raw: bool = False, config: Config | FilePath | None = None, names: Names = None
    ) -> None:
        """With `raw`, no library's layout is looked for.

        `config` is a Config or its path, for the layouts that it declares. `names` are those of an
        optimiser's parameters, or the path of a file of them.
        """
        super().__init__()
        if not isinstance(config, Config):
            config = load_config(config)
        declared_layouts = [Declared(**vars(patterns)) for patterns in config.layouts]
        self.reading = layouts.ReadOptions(raw, declared_layouts, _parameter_names(names))
        # The Stores share one pool, which bounds the open files however many a glob matches.
        self._handles = self.enter_context(Handles())
        self._labels: Counter[str] = Counter()

    def at(self, address: Address, bundle: Bundle | None = None) -> Snapshot:
        """Open the file or folder at `address`, or the `bundle` of files that it stands for."""
        store = self.enter_context(open_store(address, self._handles, bundle))
        return layouts.snapshot(store, self.reading)

    def one(self, source: Source, label: str = "") -> Snapshot:
        """Open a source that must be one file, folder or object. An object goes by `label`."""
        source = located(source)
        if not is_address(source):
            kind = source.kfac_source().label if is_holder(source) else type(source).__name__
            return self._object(source, label or kind)
        addresses = resolve(os.fspath(source))
        if len(addresses) > 1:
            paths = some(address.path for address in addresses)
            raise SourceError(
                f"{source} matches {len(addresses)} files ({paths}), but one source is needed here."
            )
        return self.at(addresses[0])

    def batches(self, source: Source, label: str) -> list[Snapshot]:
        """Open each file of a glob, each array of a list, or else the one source."""
        if is_address(source):
            return [self.at(address) for address in resolve(os.fspath(source))]
        is_list = isinstance(source, list | tuple) and len(source) > 0
        if is_list and all(hasattr(item, "shape") or is_address(item) for item in source):
            return [self.one(item, label) for item in source]
        return [self.one(source, label)]

    def many(self, sources: Sequence[Source]) -> tuple[list[Snapshot], list[Remark]]:
        """Return the sources that can be opened, and remarks on them and on those that cannot.

        A glob stands for each file that it matches. A file that is named twice is opened once.
        """
        if not sources:
            raise InvalidParameterError("give at least one source.")
        snapshots: list[Snapshot] = []
        failures: list[Remark] = []
        seen: set[str] = set()
        for source in spread(sources):
            name = source if isinstance(source, str) else f"<{type(source).__name__}>"
            addresses: Sequence[Address] = ()
            with _noting_failure(name, failures):
                if is_address(source):
                    addresses = resolve(os.fspath(source))
                else:
                    snapshots.append(self.one(source))
            for address in addresses:
                if address.text not in seen:
                    seen.add(address.text)
                    with _noting_failure(address.text, failures):
                        snapshots.append(self.at(address))
        errors = [failure for failure in failures if isinstance(failure, KfacError)]
        self.enter_context(_naming_unopened(errors))
        return snapshots, [*failures, *described(snapshots)]

    def _object(self, source: Source, label: str) -> Snapshot:
        """Open a Python object as `<label>`, or as `<label 2>` if that is taken, and so on."""
        from kfac_cli.sources.formats.live import open_object

        self._labels[label] += 1
        number = self._labels[label]
        name = f"<{label}>" if number == 1 else f"<{label} {number}>"
        store = self.enter_context(open_object(source, name, self._handles))
        return layouts.snapshot(store, self.reading)


@contextmanager
def _noting_failure(source: str, failures: list[Remark]) -> Iterator[None]:
    """Catch a KfacError, and add it to `failures` with `source` as skipped."""
    try:
        yield
    except KfacError as error:
        failures += [error, Skipped(source, None, error.text)]


@contextmanager
def _naming_unopened(failures: Sequence[KfacError]) -> Iterator[None]:
    """If nothing is found, name the sources that did not open: it may have been in those."""
    try:
        yield
    except NothingFoundError as error:
        if not failures:
            raise
        raise SourceError(" ".join(failure.text for failure in (*failures, error))) from error


def _parameter_names(given: Any) -> list[str] | None:
    """Return the names given, or those on the lines of the file at that path."""
    if given is None:
        return None
    if not is_address(given):
        return [str(name) for name in given]
    try:
        lines = Path(given).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InvalidParameterError(
            f"cannot read {option('names', os.fspath(given))}: {why}."
        ) from error
    return [line.strip() for line in lines if line.strip()]


def spread(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield each source. A list of paths is so many sources, where a list of arrays is one."""
    for source in sources:
        if isinstance(source, list | tuple) and source and all(map(is_address, source)):
            yield from source
        else:
            yield located(source)


def located(source: Source) -> Source:
    """Return the path of a recorder that wrote a file, and any other source as it is."""
    if isinstance(source, RecordingSource):
        return source.saved_path() or source
    return source


def is_address(source: Source) -> bool:
    """Return whether `source` names a file, and is no object in memory."""
    return isinstance(source, str | os.PathLike)


def described(snapshots: Iterable[Snapshot]) -> list[Remark]:
    """Return each source's notes, and its layouts with what was done to their arrays."""
    remarks: list[Remark] = []
    for snapshot in snapshots:
        remarks += [Message("note", note) for note in snapshot.notes]
        for library in snapshot.libraries:
            remarks.append(Recognised(snapshot.source, library.name, library.action))
    return remarks


def passed_over(source: str, names: Sequence[str], why: str) -> list[Remark]:
    """Return a note that these arrays of `source` were left out, or nothing if there are none."""
    if not names:
        return []
    arrays = count(len(names), "array")
    return [Message("note", f"{source}: passed over {arrays} ({why}): {some(names, 3)}.")]
