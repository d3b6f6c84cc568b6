"""Everything that works round the HDF5 library: its locks, its flags and its hangs."""

import fcntl
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h5py

from kfac_cli.errors import OutputError, SourceError
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.files import MOST_OPEN, File, truncated
from kfac_cli.sources.formats.hdf5.superblock import SeenAsClosed

# The bytes of the oldest superblock. No whole file is shorter.
SMALLEST_FILE = 96
# A sound object's strings are read in far less. A dataset gets more for each million strings.
SECONDS_PER_OBJECT = 5
STRINGS_PER_SECOND = 10**6
MOST_EXTRA_SECONDS = 600
# h5py raises a bare OSError for every cause, so only the library's message tells them apart.
TRUNCATED_MESSAGE = re.compile(r"truncated file: eof = \d+.*stored_eof = (\d+)")
IN_USE_MESSAGE = re.compile("already open for write|n't match|not the same")


def opened(handles: Handles, file: File) -> Any:
    """Return `file` as an h5py.File that `handles` keeps open."""
    return handles.get(open_file, file, keep=MOST_OPEN)


def open_file(file: File) -> Any:
    """Return `file` as a read-only h5py.File, with no lock to make a trainer's next open fail.

    A trainer may hold it, in this process or another, or have left it open when it crashed.
    """
    if file.size < SMALLEST_FILE:
        raise truncated(SMALLEST_FILE, file.size)
    try:
        return h5py.File(file.path, "r", locking=False)
    except OSError as error:
        truncation = TRUNCATED_MESSAGE.search(str(error))
        if truncation:
            raise truncated(int(truncation[1]), file.size) from error
        if not IN_USE_MESSAGE.search(str(error)):
            raise
    try:
        return h5py.File(file.path, "r", locking=False, swmr=True)
    except OSError:
        return h5py.File(SeenAsClosed(file.path), "r")


@contextmanager
def idle(path: str) -> Iterator[None]:
    """Keep HDF5 writers out of the file at `path` for the `with` block.

    Raise OutputError if one has it open already, since its writes would go to a replaced copy.
    """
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
    """Raise BlockingIOError if anyone has the file open for writing, even with no lock.

    Linux shows that by refusing a lease. Other systems cannot tell.
    """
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
    """Return whether the file lies on a local file system, which has a device of its own."""
    return os.major(os.fstat(descriptor).st_dev) != 0


def rehearse(file: File) -> None:
    """Read the file's strings in another process first, and raise SourceError if that one hangs.

    They are kept in a heap with no checksum, and the library loops for ever on a damaged one.
    """
    command = [sys.executable, "-P", "-m", __name__, file.path, str(SECONDS_PER_OBJECT)]
    killed_by_signal = subprocess.run(command, capture_output=True).returncode < 0
    if killed_by_signal:
        raise SourceError("the file's text attributes or datasets are damaged. Copy it again.")


def _read_strings(path: str, seconds: int) -> None:
    """Read every attribute and text dataset. An alarm ends the process if one takes `seconds`."""

    def read(_name: str, node: Any) -> None:
        signal.alarm(seconds)
        for key in node.attrs:
            with suppress(Exception):
                node.attrs[key]
        if isinstance(node, h5py.Dataset) and h5py.check_string_dtype(node.dtype):
            strings = node.size or 0
            signal.alarm(seconds + min(strings // STRINGS_PER_SECOND, MOST_EXTRA_SECONDS))
            with suppress(Exception):
                node[()]

    with open_file(File.at(path)) as root:
        read("", root)
        root.visititems(read)


if __name__ == "__main__":
    _read_strings(sys.argv[1], int(sys.argv[2]))
