"""Tells whether a file that is about to be replaced is one that the command reads."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from kfac_cli.errors import OutputError, SourceError
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.formats.binary.files import OtherFormatError
from kfac_cli.sources.formats.detect import read_file
from kfac_cli.text import some

# The pages and pictures that kfac writes. They may lie in a folder of inputs, and are none.
REPORT_EXTENSIONS = ".html", ".htm", ".png", ".svg", ".pdf"


def is_same_file(first: str, second: str) -> bool:
    """Return whether both paths lead to one regular file."""
    return os.path.isfile(first) and os.path.isfile(second) and os.path.samefile(first, second)


def is_part_of(path: str, source: str) -> bool:
    """Return whether `path` is the file `source`, or a non-empty file in the folder `source`."""
    if is_same_file(path, source):
        return True
    return _lies_in(path, source) and os.path.isfile(path) and os.path.getsize(path) > 0


def require_nothing_lost(path: str, names: Sequence[str], sources: Mapping[str, bool]) -> None:
    """Raise OutputError if the input `path` holds more than the arrays `names` that replace it.

    `sources` are those that it is a part of, each with whether only a part of an array is read.
    """
    with Handles() as handles:
        listing = read_file(path, handles)
    stored = set(listing.tree.leaves())
    not_written = stored - set(names)
    if listing.objects:
        lost = "the objects and settings that are saved with its arrays"
    elif any(sources.values()):
        lost = "the rest of the stack"
    elif len(stored) > 1 and not_written:  # a file's only array may come back under another name
        lost = some(sorted(not_written))
    else:
        return
    raise OutputError(
        f"{path} is also an input, and replacing it would lose {lost}. Write to another file."
    )


def is_input(path: str, inputs: Iterable[object]) -> bool:
    """Return whether the file `path` is one of `inputs`, or lies in one and is no report.

    Those of `inputs` that are no paths are ignored.
    """
    for source in _paths_of(inputs):
        if os.path.isdir(source):
            is_report = os.path.realpath(path).lower().endswith(REPORT_EXTENSIONS)
            if _lies_in(path, source) and not is_report:
                return True
        elif is_same_file(path, source):
            return True
    return False


def holds_arrays(path: str) -> bool:
    """Return whether the file is in a format that kfac reads, be it whole or damaged."""
    with Handles() as handles:
        try:
            read_file(path, handles)
        except OtherFormatError:
            return False
        except Exception:
            return True
    return True


def _paths_of(inputs: Iterable[object]) -> Iterator[str]:
    """Yield the files and folders that the addresses and globs among `inputs` stand for."""
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            # A source that is missing is reported when it is opened.
            with suppress(SourceError):
                yield from (address.path for address in resolve(os.fspath(source)))


def _lies_in(path: str, folder: str) -> bool:
    """Return whether `path` lies under `folder`, once symbolic links are followed."""
    prefix = os.path.join(os.path.realpath(folder), "")
    return os.path.realpath(path).startswith(prefix)
