"""Keeps a failed write from the HDF5 library, which cannot close a file after one.

It goes on using the file's half-freed state, and crashes the process. So the library is told
that every write succeeded, and the failure is raised once it is out of the library's hands.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import h5py


class ShieldedFile(io.RawIOBase):
    """A view of `stream` whose writes go to memory from the first one that fails."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.size = stream.seek(0, os.SEEK_END)
        self.position = 0
        self.failure: BaseException | None = None
        # The library reads back what it wrote, so that is kept, as (position, bytes).
        self.unwritten: list[tuple[int, bytes]] = []

    def raise_failure(self) -> None:
        """Raise the full disk or the interrupt that stopped a write, if one did."""
        if self.failure is not None:
            raise self.failure

    def tell(self) -> int:
        """Return the position of the next read or write."""
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to `offset` from the start, the position or the end, and return where that is."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position

    def write(self, buffer: Any) -> int:
        """Write all of `buffer`, to memory if the file has failed, and return its length."""
        data = memoryview(buffer).cast("B")
        if self.failure is None:
            with self._holding_failure():
                self.stream.seek(self.position)
                self.stream.write(data)
                self.stream.flush()
        if self.failure is not None:
            self.unwritten.append((self.position, bytes(data)))
        self.position += len(data)
        self.size = max(self.size, self.position)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        """Cut or extend the file to `size`, or else to the position, and return its new size."""
        self.size = self.position if size is None else size
        if self.failure is None:
            with self._holding_failure():
                self.stream.truncate(self.size)
        return self.size

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` as if every write had succeeded, with zeros past the file's end."""
        target = memoryview(buffer).cast("B")
        start = self.position
        stop = start + len(target)
        stored = b""
        with self._holding_failure():
            stored = os.pread(self.stream.fileno(), len(target), start)
        target[:] = stored.ljust(len(target), b"\0")
        for position, data in self.unwritten:
            # The bytes from `low` to `high` are both asked for and unwritten.
            low = max(start, position)
            high = min(stop, position + len(data))
            if low < high:
                target[low - start : high - start] = data[low - position : high - position]
        self.position = stop
        return len(target)

    @contextmanager
    def _holding_failure(self) -> Iterator[None]:
        """Keep the first exception of any such block for `raise_failure`, and raise nothing."""
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error


@contextmanager
def open_shielded(stream: IO[bytes]) -> Iterator[tuple[Any, ShieldedFile]]:
    """Yield the HDF5 file in `stream`, which is started if it is empty, and its shield.

    A caller should call `raise_failure` between writes, so that few pile up in memory.
    """
    shield = ShieldedFile(stream)
    mode = "r+" if shield.size else "w"
    try:
        # The 1.8 format is the oldest that holds attributes of any size.
        with h5py.File(shield, mode, libver=("v108", "latest")) as file:
            yield file, shield
    except SystemError as error:
        # An interrupt can still land in the library's call to the shield. From Python 3.13, each
        # further call wraps the pending exception in a SystemError.
        first: BaseException = error
        while isinstance(first, SystemError) and first.__cause__:
            first = first.__cause__
        raise first from None
    shield.raise_failure()
