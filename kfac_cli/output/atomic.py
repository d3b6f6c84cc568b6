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


@contextmanager
def replacing(path: str, kept: AbstractContextManager[None] | None = None) -> Iterator[IO[bytes]]:
    """A hidden file beside `path` that takes its place if the block ends well.

    With `kept` it starts as a copy of `path`, and takes its place inside that context.
    """
    temporary, before = _hidden(path, f"{os.urandom(4).hex()}.tmp"), _version(path)

    def remove() -> None:
        with suppress(FileNotFoundError):
            os.unlink(temporary)

    with on_interrupt(remove):
        try:
            with _new_file(temporary) as stream:
                if before:
                    shutil.copymode(path, temporary)
                if kept:
                    with open(path, "rb") as original:
                        shutil.copyfileobj(original, stream, 2**20)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            with kept or nullcontext():
                if _version(path) != before:
                    raise OutputError(
                        f"another program wrote to {path} meanwhile, and what it wrote would be "
                        "lost. Its file is left as it is. Write to another file."
                    )
                os.replace(temporary, path)
        finally:
            remove()


@contextmanager
def _new_file(path: str) -> Iterator[IO[bytes]]:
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
    """Wait until no other kfac is writing `path`. The kernel frees the lock of one that dies."""
    lock = _hidden(path, "lock")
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
    return File.at(path) if os.path.exists(path) else None


def _hidden(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:50]}.{suffix}")
