"""Everything that works round the HDF5 library: its locks, its flags and its hangs."""

import fcntl
import io
import os
import re
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h5py

from kfac_cli.errors import OutputError, SourceError
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.files import File, truncated
from kfac_cli.sources.formats.hdf5.signature import superblock_offset

SMALLEST_FILE = 96
WORD = 2**32
SECONDS_PER_OBJECT = 5


def opened(handles: Handles, file: File) -> Any:
    return handles.get(open_file, file, keep=32)


def open_file(file: File) -> Any:
    """Open it with no lock, which would make a trainer's next open fail.

    A trainer may hold it, in this process or another, or have left it open when it crashed.
    """
    if file.size < SMALLEST_FILE:
        raise truncated(SMALLEST_FILE, file.size)
    try:
        return h5py.File(file.path, "r", locking=False)
    except OSError as error:
        if sizes := re.search(r"truncated file: eof = \d+.*stored_eof = (\d+)", str(error)):
            raise truncated(int(sizes[1]), file.size) from error
        if not re.search("already open for write|n't match|not the same", str(error)):
            raise
    try:
        return h5py.File(file.path, "r", locking=False, swmr=True)
    except OSError:
        return h5py.File(_SeenAsClosed(file.path), "r")


@contextmanager
def idle(path: str) -> Iterator[None]:
    """Keep HDF5 writers out of a file, or refuse it: their writes would go to a replaced copy."""
    with open(path, "rb") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
            _try_lease(handle.fileno())
        except BlockingIOError:
            raise OutputError(
                f"{path} is open for writing in another program. Write to another file."
            ) from None
        yield


def _try_lease(descriptor: int) -> None:
    """Linux refuses a lease while anyone has the file open for writing, even with no lock."""
    if sys.platform != "linux":
        return
    # Someone's open during the lease sends a signal, so make it one that is ignored.
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        # Another's file has no leases for us, and NFS refuses those that it cannot vouch for.
        if isinstance(error, BlockingIOError) and _leases_work(descriptor):
            raise
    else:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _leases_work(descriptor: int) -> bool:
    """A file system on a device of its own is a local one."""
    return os.major(os.fstat(descriptor).st_dev) != 0


def rehearse(file: File) -> None:
    """Read the file's strings in another process first.

    They are kept in a heap with no checksum, and the library loops for ever on a damaged one.
    """
    command = [sys.executable, "-P", "-m", __name__, file.path, str(SECONDS_PER_OBJECT)]
    if subprocess.run(command, capture_output=True).returncode < 0:
        raise SourceError("the file's text attributes or datasets are damaged. Copy it again.")


def _read_strings(path: str, seconds: int) -> None:
    def read(_: str, node: Any) -> None:
        signal.alarm(seconds)
        for key in node.attrs:
            with suppress(Exception):
                node.attrs[key]
        if isinstance(node, h5py.Dataset) and h5py.check_string_dtype(node.dtype):
            signal.alarm(seconds + min((node.size or 0) // 10**6, 600))
            with suppress(Exception):
                node[()]

    with open_file(File.at(path)) as root:
        read("", root)
        root.visititems(read)


class _SeenAsClosed(io.FileIO):
    """The file's bytes, with the superblock's "open for writing" flags shown as clear.

    In the newer format the library refuses a file with those flags, and its only remedy,
    `h5clear`, writes to the file.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.start = superblock_offset(path) or 0
        head = os.pread(self.fileno(), 256, self.start)
        # Eleven fixed bytes, the flags, four addresses of head[9] bytes each, and a checksum.
        body = head[:11] + b"\0" + head[12 : 12 + 4 * head[9]]
        # Versions 0 and 1 have no flags that the library heeds.
        self.superblock = body + struct.pack("<I", _checksum(body)) if head[8] > 1 else b""

    def readinto(self, buffer: Any) -> int:
        position, view = self.tell() - self.start, memoryview(buffer).cast("B")
        got = super().readinto(view) or 0
        low, high = max(position, 0), min(position + got, len(self.superblock))
        if low < high:
            view[low - position : high - position] = self.superblock[low:high]
        return got


def _checksum(data: bytes) -> int:
    """Bob Jenkins' lookup3 hash, which the HDF5 format specifies for its metadata."""

    def rotated(value: int, bits: int) -> int:
        return (value << bits | value >> (32 - bits)) % WORD

    state = [(0xDEADBEEF + len(data)) % WORD] * 3
    for start in range(0, len(data), 12):
        words = struct.unpack("<3I", data[start : start + 12].ljust(12, b"\0"))
        state = [(old + word) % WORD for old, word in zip(state, words, strict=True)]
        for step, bits in enumerate((4, 6, 8, 16, 19, 4) if start + 12 < len(data) else ()):
            x, y, z = ((step + k) % 3 for k in range(3))
            state[x] = (state[x] - state[z]) % WORD ^ rotated(state[z], bits)
            state[z] = (state[z] + state[y]) % WORD
    for step, bits in enumerate((14, 11, 25, 16, 4, 14, 24)):
        x, y = (step + 2) % 3, (step + 1) % 3
        state[x] = ((state[x] ^ state[y]) - rotated(state[y], bits)) % WORD
    return state[2]


if __name__ == "__main__":
    _read_strings(sys.argv[1], int(sys.argv[2]))
