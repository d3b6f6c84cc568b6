"""Writes that appear whole or not at all, and writers that take turns."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO


@contextmanager
def replacing(path: str, keep: bool = False) -> Iterator[IO[bytes]]:
    """A hidden file beside `path` that takes its place if the block ends well.

    With `keep`, it starts as a copy of `path`.
    """
    temporary = _hidden(path, f"{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "x+b") as stream:
            if os.path.exists(path):
                shutil.copymode(path, temporary)
            if keep:
                with open(path, "rb") as original:
                    shutil.copyfileobj(original, stream, 2**20)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


@contextmanager
def turn(path: str) -> Iterator[None]:
    """Wait until no other kfac is writing `path`. The kernel frees the lock of one that dies."""
    lock = _hidden(path, "lock")
    while True:
        with open(lock, "ab") as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            # The last holder removes the lock file, and a lock on a removed file holds no one up.
            if os.fstat(handle.fileno()).st_nlink == 0:
                continue
            try:
                yield
            finally:
                os.unlink(lock)
            return


def _hidden(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:50]}.{suffix}")
