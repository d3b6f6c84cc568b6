"""A file as it was when it was listed, and the words for what goes wrong in reading one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kfac_cli.errors import KfacError, SourceError


class File(NamedTuple):
    """Offsets into any other version of it would be wrong."""

    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "File":
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise SourceError("it changed while it was being read. Run again, or on a copy.")
            yield descriptor, 0
        finally:
            os.close(descriptor)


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
