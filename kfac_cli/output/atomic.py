"""Writes that appear whole or not at all, and writers that take turns."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO

from kfac_cli.errors import OutputError
from kfac_cli.runtime.interrupts import on_interrupt
from kfac_cli.sources.formats.binary.files import File

COPY_BYTES = 2**20
# A file's name may have 255 bytes. This many characters of four bytes leave room for a suffix.
MOST_NAME_CHARACTERS = 50


@contextmanager
def replacing(path: str, adding: AbstractContextManager[None] | None = None) -> Iterator[IO[bytes]]:
    """Yield a hidden file next to `path`, which takes its place if the block ends well.

    The file starts empty. To add to `path`, give `adding`, a context that keeps other programs
    from it: the file then starts as a copy of `path`, and takes its place inside that context.
    Raise OutputError if another program has changed `path` in the meantime.
    """
    temporary = _hidden_neighbour(path, f"{os.urandom(4).hex()}.tmp")
    version_before = _version(path)

    def remove() -> None:
        with suppress(FileNotFoundError):
            os.unlink(temporary)

    with on_interrupt(remove):
        try:
            with _new_file(temporary) as stream:
                if version_before:
                    shutil.copymode(path, temporary)
                if adding:
                    with open(path, "rb") as original:
                        shutil.copyfileobj(original, stream, COPY_BYTES)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            with adding or nullcontext():
                if _version(path) != version_before:
                    raise OutputError(
                        f"another program wrote to {path} meanwhile, and what it wrote would be "
                        "lost. Its file is left as it is. Write to another file."
                    )
                os.replace(temporary, path)
        finally:
            remove()


@contextmanager
def _new_file(path: str) -> Iterator[IO[bytes]]:
    """Yield a file that did not exist, open for writing and reading, and close it afterwards."""
    stream = open(path, "x+b")  # noqa: SIM115
    try:
        yield stream
    except BaseException:
        # Closing tries a failed write again, and must not replace the first error with its own.
        with suppress(OSError):
            stream.close()
        raise
    stream.close()


@contextmanager
def turn(path: str) -> Iterator[None]:
    """Wait until no other kfac is writing `path`, and keep them out until the block ends.

    The kernel frees the lock of one that dies.
    """
    lock = _hidden_neighbour(path, "lock")
    while True:
        with open(lock, "ab") as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            # The last holder removes the lock file, and a lock on a removed file holds no one up.
            if os.fstat(handle.fileno()).st_nlink == 0:
                continue
            try:
                with on_interrupt(lambda: os.unlink(lock)):
                    yield
            finally:
                os.unlink(lock)
            return


def _version(path: str) -> File | None:
    """Return a value that changes whenever the file does, or None if there is no file."""
    return File.at(path) if os.path.exists(path) else None


def _hidden_neighbour(path: str, suffix: str) -> str:
    """Return `FOLDER/.NAME.SUFFIX` for the path `FOLDER/NAME`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:MOST_NAME_CHARACTERS]}.{suffix}")
