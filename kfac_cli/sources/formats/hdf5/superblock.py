"""Lets the HDF5 library read a file whose superblock is marked as open for writing.

In the newer format the library refuses such a file, and its only remedy, `h5clear`, writes to it.
"""

import io
import os
import struct
from typing import Any

from kfac_cli.sources.formats.hdf5.signature import superblock_offset

# A superblock of version 2 or 3 has eleven fixed bytes, the flags, four addresses and a checksum.
VERSION_AT = 8
ADDRESS_SIZE_AT = 9
FLAGS_AT = 11
ADDRESSES_AT = 12
ADDRESSES = 4
LONGEST_SUPERBLOCK = 256

# The constants of the lookup3 hash, which works on three 32-bit words at a time.
WORD = 2**32
THREE_WORDS = struct.Struct("<3I")
SEED = 0xDEADBEEF
MIX_ROTATIONS = 4, 6, 8, 16, 19, 4
FINAL_ROTATIONS = 14, 11, 25, 16, 4, 14, 24


class SeenAsClosed(io.FileIO):
    """The bytes of the file at `path`, with its "open for writing" flags shown as clear."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.start = superblock_offset(path) or 0
        self.superblock = _cleared(os.pread(self.fileno(), LONGEST_SUPERBLOCK, self.start))

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the file, but with the cleared superblock where the two overlap."""
        # Positions here count from the start of the superblock.
        position = self.tell() - self.start
        view = memoryview(buffer).cast("B")
        received = super().readinto(view) or 0
        start = max(position, 0)
        stop = min(position + received, len(self.superblock))
        if start < stop:
            view[start - position : stop - position] = self.superblock[start:stop]
        return received


def _cleared(head: bytes) -> bytes:
    """Return the superblock at the start of `head`, with no flags and a checksum to match.

    Return no bytes for versions 0 and 1, which have no flags that the library heeds.
    """
    if head[VERSION_AT] < 2:
        return b""
    addresses = head[ADDRESSES_AT : ADDRESSES_AT + ADDRESSES * head[ADDRESS_SIZE_AT]]
    body = head[:FLAGS_AT] + b"\0" + addresses
    return body + struct.pack("<I", _lookup3(body))


def _lookup3(data: bytes) -> int:
    """Return Bob Jenkins' lookup3 hash of `data`, which HDF5 specifies for its metadata."""
    size = THREE_WORDS.size
    state = [(SEED + len(data)) % WORD] * 3
    for start in range(0, len(data), size):
        if start > 0:
            _mix(state)
        words = THREE_WORDS.unpack(data[start : start + size].ljust(size, b"\0"))
        state = [(old + word) % WORD for old, word in zip(state, words, strict=True)]
    _final_mix(state)
    return state[2]


def _mix(state: list[int]) -> None:
    """Stir the three words of `state` in place, between one group of input and the next."""
    for step, bits in enumerate(MIX_ROTATIONS):
        current = step % 3
        following = (step + 1) % 3
        previous = (step + 2) % 3
        difference = (state[current] - state[previous]) % WORD
        state[current] = difference ^ _rotated(state[previous], bits)
        state[previous] = (state[previous] + state[following]) % WORD


def _final_mix(state: list[int]) -> None:
    """Stir the three words of `state` in place, after the last group of input."""
    for step, bits in enumerate(FINAL_ROTATIONS):
        current = (step + 2) % 3
        previous = (step + 1) % 3
        combined = state[current] ^ state[previous]
        state[current] = (combined - _rotated(state[previous], bits)) % WORD


def _rotated(word: int, bits: int) -> int:
    """Return the 32-bit `word` rotated left by `bits`."""
    return (word << bits | word >> (32 - bits)) % WORD
