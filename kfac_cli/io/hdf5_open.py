"""Opens an HDF5 file for reading, even one that a trainer holds or left open when it crashed."""

import io
import os
import re
import struct
from functools import lru_cache
from typing import Any

from kfac_cli.io.contents import truncated
from kfac_cli.io.formats import superblock_offset
from kfac_cli.io.strided import File

# A reader's lock makes a trainer's next open fail. The variable, which the library reads as it
# loads, also covers the files behind external links and virtual datasets.
os.environ["HDF5_USE_FILE_LOCKING"] = "FALSE"

import h5py

__all__ = ["h5py", "open_file"]

SMALLEST_FILE = 96
WORD = 2**32


@lru_cache(maxsize=32)
def open_file(file: File) -> Any:
    if file.size < SMALLEST_FILE:
        raise truncated(SMALLEST_FILE, file.size)
    try:
        return h5py.File(file.path, "r", locking=False)
    except OSError as error:
        if sizes := re.search(r"truncated file: eof = \d+.*stored_eof = (\d+)", str(error)):
            raise truncated(int(sizes[1]), file.size) from error
        if "already open for write" not in str(error):
            raise
    try:
        return h5py.File(file.path, "r", locking=False, swmr=True)
    except OSError:
        return h5py.File(_SeenAsClosed(file.path), "r")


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
        self.superblock = body + struct.pack("<I", _checksum(body))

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
