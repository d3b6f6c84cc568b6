"""A member of a zip archive, as bytes that can be read at any offset."""

import os
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.checksum import NOT_RECORDED, Checksum, mismatch
from kfac_cli.sources.formats.binary.files import COPY_BYTES, File, truncated

ENTRY_MAGIC = b"PK\x03\x04"
# An entry starts with its magic number, and the lengths of the name and the extra field that
# lie between this header and the data.
ENTRY_HEADER = struct.Struct("<4s22xHH")
# Each unpacked member takes a file descriptor and its size in temporary space.
MOST_UNPACKED = 8


@dataclass(eq=False)
class ZipMember:
    """One file inside the zip archive `file`."""

    handles: Handles
    file: File
    name: str
    header_offset: int  # where in `file` its entry starts
    method: int  # of compression, as `zipfile` numbers them
    packed_size: int  # its bytes in `file`
    size: int  # its bytes once it is unpacked
    crc: int

    def __post_init__(self) -> None:
        # A compressed member's checksum is tested as it is unpacked.
        expected = NOT_RECORDED if self.is_compressed else self.crc
        self.checksum = Checksum(expected, self.size)
        self._was_pickled = False

    def __getstate__(self) -> dict[str, Any]:
        """Test the checksum here if the member goes to several workers, or each would read all."""
        if self._was_pickled:
            # The outcome travels with the member, and the worker reports it with the array's name.
            with suppress(SourceError, OSError):
                self._test_checksum()
        self._was_pickled = True
        return vars(self)

    @property
    def is_compressed(self) -> bool:
        """Return whether it must be unpacked before it can be read."""
        return self.method != zipfile.ZIP_STORED

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        """Yield a file descriptor, and the position in it at which the unpacked bytes start."""
        if self.is_compressed:
            unpacked = self.handles.get(_UnpackedCopy, self, keep=MOST_UNPACKED)
            yield unpacked.descriptor, 0
            return
        with self.file.open() as (descriptor, _):
            yield descriptor, self._data_offset(descriptor)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """Yield a stream of the member's bytes. Reading to its end tests the checksum."""
        # Built by hand, because opening the archive again would parse its whole directory.
        info = zipfile.ZipInfo(self.name)
        info.compress_type = self.method
        info.compress_size = self.packed_size
        info.file_size = self.size
        if self.crc != NOT_RECORDED:
            info.CRC = self.crc
        with self.file.open() as (descriptor, _), open(descriptor, "rb", closefd=False) as raw:
            raw.seek(self._data_offset(descriptor))
            try:
                yield zipfile.ZipExtFile(raw, "r", info)  # type: ignore[misc]
            except zipfile.BadZipFile as error:
                raise mismatch() from error

    def read(self) -> bytes:
        """Return all of the member's bytes, with its checksum tested."""
        with self.stream() as stream:
            return stream.read()

    def _test_checksum(self) -> None:
        running = self.checksum.start()
        if running:
            with self.open() as (descriptor, start):
                running.finish(descriptor, start)

    def _data_offset(self, descriptor: int) -> int:
        """Return where in the archive's file the member's data starts, after its entry's header."""
        header = os.pread(descriptor, ENTRY_HEADER.size, self.header_offset)
        magic, name_length, extra_length = ENTRY_HEADER.unpack(header)
        sizes_agree = self.is_compressed or self.packed_size == self.size
        if magic != ENTRY_MAGIC or not sizes_agree:
            raise SourceError(f"the zip entry {self.name} is damaged. Copy or save it again.")
        start: int = self.header_offset + ENTRY_HEADER.size + name_length + extra_length
        end = start + self.packed_size
        if end > self.file.size:
            raise truncated(end, self.file.size)
        return start


class _UnpackedCopy:
    """A member unpacked into a nameless file, until that is closed or nothing refers to it."""

    def __init__(self, member: ZipMember) -> None:
        self.descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        with member.stream() as stream, open(self.descriptor, "wb", closefd=False) as out:
            shutil.copyfileobj(stream, out, COPY_BYTES)
