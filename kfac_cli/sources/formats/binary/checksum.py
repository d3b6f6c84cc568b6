"""Tests a zip member's CRC-32 on the bytes that are being read anyway."""

import os
from dataclasses import dataclass

from kfac_cli.errors import SourceError
from kfac_cli.sources.formats.binary.files import COPY_BYTES, truncated

# PyTorch writes this in place of a checksum when it is told to compute none.
NOT_RECORDED = 0


def mismatch() -> SourceError:
    """Return the error for bytes that fail their checksum."""
    return SourceError(
        "it is damaged: its bytes do not give the checksum (CRC-32) that was saved with them. "
        "Copy it again, or go back to an earlier save."
    )


@dataclass
class Checksum:
    """The CRC-32 that was saved for `size` bytes. `matched` is None until it has been tested."""

    expected: int
    size: int
    matched: bool | None = None

    def start(self) -> "RunningSum | None":
        """Return a sum to feed the bytes to, or None if they passed before or have no checksum.

        Raise SourceError if they failed before.
        """
        if self.matched is False:
            raise mismatch()
        if self.matched or self.expected == NOT_RECORDED:
            return None
        return RunningSum(self)


@dataclass
class RunningSum:
    """The CRC-32 of the first `covered` of the bytes that `checksum` is for.

    Its methods take the file's `descriptor`, and the `origin` at which those bytes start in it.
    """

    checksum: Checksum
    covered: int = 0
    crc: int = 0

    def add(self, descriptor: int, origin: int, position: int, data: memoryview) -> None:
        """Take in `data`, which lies `position` bytes from the origin, and any gap before it."""
        self._read_up_to(descriptor, origin, position)
        self._extend(data[self.covered - position :])

    def finish(self, descriptor: int, origin: int) -> None:
        """Take in whatever is left, and raise SourceError if the sum is wrong."""
        self._read_up_to(descriptor, origin, self.checksum.size)
        self.checksum.matched = self.crc == self.checksum.expected
        if not self.checksum.matched:
            raise mismatch()

    def _read_up_to(self, descriptor: int, origin: int, position: int) -> None:
        """Read and take in the bytes before `position` that the sum does not cover yet."""
        while self.covered < position:
            length = min(COPY_BYTES, position - self.covered)
            data = os.pread(descriptor, length, origin + self.covered)
            if not data:
                raise truncated(origin + position, os.fstat(descriptor).st_size)
            self._extend(memoryview(data))

    def _extend(self, data: memoryview) -> None:
        # Several times as fast as zlib's, which would take longer than the reading itself.
        from zlib_ng.zlib_ng import crc32

        self.crc = crc32(data, self.crc)
        self.covered += len(data)
