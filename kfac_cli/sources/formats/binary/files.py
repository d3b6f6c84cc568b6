"""A file as it was when it was listed, and the words for what goes wrong in reading one."""

import os
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from kfac_cli.errors import KfacError, SourceError
from kfac_cli.model.store import Handles

# Bytes that are copied with one call: enough to make the call's own cost negligible.
COPY_BYTES = 2**20
# Files that are kept open at once. Some systems allow a process only 256.
MOST_OPEN = 32
# A parser's message may quote a whole damaged header.
LONGEST_DETAIL = 200


class OtherFormatError(SourceError):
    """The file is of some other kind, so in a folder it need not be anyone's mistake."""


class File(NamedTuple):
    """One version of a file. Offsets that were found in it would be wrong in any other."""

    path: str
    size: int
    modified: int  # its mtime, in nanoseconds
    changed: int  # its ctime: unlike the mtime, a copy cannot set this one back

    @classmethod
    def at(cls, path: str) -> "File":
        """Return the present version of the file at `path`."""
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        """Yield a new descriptor and the position 0. Raise SourceError if the file changes."""
        with closing(Descriptor(self)) as opened, self.watched(opened.number):
            yield opened.number, 0

    @contextmanager
    def watched(self, descriptor: int) -> Iterator[None]:
        """Raise SourceError unless `descriptor` is this version before and after the `with`."""
        self._require_same(descriptor)
        try:
            yield
        finally:
            self._require_same(descriptor)

    def _require_same(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        # A file that another has replaced by name is still whole for those who hold it.
        changed = status.st_ctime_ns if status.st_nlink else self.changed
        if File(self.path, status.st_size, status.st_mtime_ns, changed) != self:
            raise SourceError("it changed while it was being read. Run again, or on a copy.")


class Descriptor:
    """A file descriptor that stays open until it is closed, or until nothing refers to it."""

    def __init__(self, file: File) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self.number)


class KeptOpen(NamedTuple):
    """A file that stays open, so that it can still be read when a writer has replaced it."""

    handles: Handles
    file: File

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        """Yield the kept descriptor and the position 0. Raise SourceError if the file changes."""
        opened = self.handles.get(Descriptor, self.file, keep=MOST_OPEN)
        with self.file.watched(opened.number):
            yield opened.number, 0


def truncated(expected: int, found: int) -> SourceError:
    """Return the error for a file that has `found` bytes, and should have `expected`."""
    return SourceError(
        f"it is truncated: expected {expected} bytes but found {found}. "
        "Copy it again, or wait until it has been written."
    )


def cause(error: Exception) -> str:
    """Return why reading failed, as the end of a sentence that starts with the file's name."""
    if isinstance(error, KfacError):
        return error.text
    if isinstance(error, OSError) and error.strerror and error.errno:
        return f"it cannot be read: {error.strerror}."
    message = str(error.args[0]) if len(error.args) == 1 else str(error)
    detail = message[:LONGEST_DETAIL] or type(error).__name__
    return f"it is damaged and cannot be read ({detail}). Copy or save it again."


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn any exception in the `with` block into a SourceError that starts with `label`.

    Parsers raise nearly any type on damaged bytes.
    """
    try:
        yield
    except Exception as error:
        raise SourceError(f"{label}: {cause(error)}") from error
