"""A file as it was when it was listed, and the words for what goes wrong in reading one."""

import os
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from kfac_cli.errors import KfacError, SourceError
from kfac_cli.model.store import Handles


class OtherFormatError(SourceError):
    """The file is of some other kind, so in a folder it need not be anyone's mistake."""


class File(NamedTuple):
    """Offsets into any other version of it would be wrong."""

    path: str
    size: int
    modified: int
    changed: int  # unlike the time above, a copy cannot set this one back

    @classmethod
    def at(cls, path: str) -> "File":
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        with closing(Descriptor(self)) as opened, self.watched(opened.number):
            yield opened.number, 0

    @contextmanager
    def watched(self, descriptor: int) -> Iterator[None]:
        """Refuse what is read in the block unless the file is this version before and after."""
        self._require_same(descriptor)
        try:
            yield
        finally:
            self._require_same(descriptor)

    def _require_same(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        # A file that another has replaced by name is still whole for those who hold it.
        changed = status.st_ctime_ns if status.st_nlink else self.changed
        if (status.st_size, status.st_mtime_ns, changed) != self[1:]:
            raise SourceError("it changed while it was being read. Run again, or on a copy.")


class Descriptor:
    """Open until it is closed, or until nothing refers to it."""

    def __init__(self, file: File) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self.number)


class Held(NamedTuple):
    """A file that stays open, so that it can still be read when a writer has replaced it."""

    handles: Handles
    file: File

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        opened = self.handles.get(Descriptor, self.file, keep=32)
        with self.file.watched(opened.number):
            yield opened.number, 0


def truncated(expected: int, found: int) -> SourceError:
    return SourceError(
        f"it is truncated: expected {expected} bytes but found {found}. "
        "Copy it again, or wait until it has been written."
    )


def cause(error: Exception) -> str:
    """Why reading failed, as the end of a sentence that starts with the file's name."""
    if isinstance(error, KfacError):
        return error.text
    if isinstance(error, OSError) and error.strerror and error.errno:
        return f"it cannot be read: {error.strerror}."
    detail = str(error.args[0] if len(error.args) == 1 else error)[:200] or type(error).__name__
    return f"it is damaged and cannot be read ({detail}). Copy or save it again."


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Put `label` on whatever goes wrong. Parsers raise nearly any type on damaged bytes."""
    try:
        yield
    except Exception as error:
        raise SourceError(f"{label}: {cause(error)}") from error
