"""Members of a zip archive, as bytes that can be read at any offset."""

import io
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import IO, Any

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_count
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.checksum import NOT_RECORDED, Checksum, mismatch
from kfac_cli.sources.formats.binary.files import File, truncated

MAGICS = b"PK\x03\x04", b"PK\x05\x06"
CHUNK = 2**20


@dataclass(eq=False)
class ZipMember:
    """`header` is where its entry starts in the file, and `packed` is its size there."""

    handles: Handles
    file: File
    name: str
    header: int
    method: int
    packed: int
    size: int
    crc: int

    def __post_init__(self) -> None:
        # A compressed member's is tested as it is unpacked.
        stored = self.method == zipfile.ZIP_STORED
        self.checksum = Checksum(self.crc if stored else NOT_RECORDED, self.size)
        self.sent = False

    def __getstate__(self) -> dict[str, Any]:
        """Test the checksum here if the member goes to several workers, or each would read all."""
        if self.sent:
            # The outcome travels with the member, and the worker reports it with the array's name.
            with suppress(SourceError, OSError):
                if running := self.checksum.start():
                    with self.open() as (descriptor, start):
                        running.finish(descriptor, start)
        self.sent = True
        return vars(self)

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        if self.method != zipfile.ZIP_STORED:
            spool = self.handles.get(_Spool, self, keep=8)
            yield spool.descriptor, 0
            return
        with self.file.open() as (descriptor, _):
            yield descriptor, self._start(descriptor)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """The member's bytes from the start. Reaching the end tests the checksum."""
        # Built by hand, because opening the archive again would parse its whole directory.
        info = zipfile.ZipInfo(self.name)
        info.compress_type, info.compress_size = self.method, self.packed
        info.file_size = self.size
        if self.crc != NOT_RECORDED:
            info.CRC = self.crc
        with self.file.open() as (descriptor, _), open(descriptor, "rb", closefd=False) as raw:
            raw.seek(self._start(descriptor))
            try:
                yield zipfile.ZipExtFile(raw, "r", info)  # type: ignore[misc]
            except zipfile.BadZipFile as error:
                raise mismatch() from error

    def read(self) -> bytes:
        """All of the member, with its checksum tested."""
        with self.stream() as stream:
            return stream.read()

    def _start(self, descriptor: int) -> int:
        magic, name, extra = struct.unpack("<4s22xHH", os.pread(descriptor, 30, self.header))
        start = int(self.header + 30 + name + extra)
        if magic != MAGICS[0] or (self.method == zipfile.ZIP_STORED and self.packed != self.size):
            raise SourceError(f"the zip entry {self.name} is damaged. Copy or save it again.")
        if start + self.packed > self.file.size:
            raise truncated(start + self.packed, self.file.size)
        return start


def archives(file: File, handles: Handles) -> Iterator[list[ZipMember]]:
    """The members of each archive in the file, from the last. Several may lie end to end."""
    end = file.size
    while end:
        start, end = _bounds(file, end)
        yield (found := members(file, handles, start, end))
        end = min((member.header for member in found), default=start)


def _bounds(file: File, end: int) -> tuple[int, int]:
    """Where the offsets of the archive that ends at `end` count from, and where its record ends."""
    with file.open() as (descriptor, _):
        origin = max(0, end - 2**16 - 128)
        tail = os.pread(descriptor, end - origin, origin)
    at = tail.rfind(MAGICS[1], 0, max(0, len(tail) - 18))
    size, offset, comment = struct.unpack_from("<12xIIH", tail, at) if at >= 0 else (0, 0, 0)
    if at < 0 or tail[at + 22 + comment :].strip(b"\0"):
        raise SourceError(
            f"it is truncated: found {end} bytes and expected more, since the directory "
            "that ends a zip archive is missing. Copy it again, or wait until it has been written."
        )
    if tail[max(0, at - 20) :].startswith(b"PK\x06\x07"):  # zip64 has two more records first
        size, offset = 20 + 56, struct.unpack_from("<8xQ", tail, at - 20)[0]
    if not 0 <= (start := origin + at - size - offset) < end:
        raise SourceError("its zip directory is damaged. Copy or save it again.")
    return start, min(end, origin + at + 22 + comment)


def members(file: File, handles: Handles, start: int, end: int) -> list[ZipMember]:
    """Of the archive in the bytes [start, end)."""
    with (
        file.open() as (descriptor, _),
        zipfile.ZipFile(_Window(descriptor, start, end)) as archive,
    ):
        entries = archive.infolist()
    require_count(len(entries))
    if not all(0 <= entry.header_offset < end - start for entry in entries):
        raise SourceError("its zip directory is damaged. Copy or save it again.")
    facts = attrgetter("compress_type", "compress_size", "file_size", "CRC")
    return [
        ZipMember(handles, file, e.filename, start + e.header_offset, *facts(e)) for e in entries
    ]


class _Window(io.RawIOBase):
    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self.descriptor, self.start, self.size, self.position = descriptor, start, end - start, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError("before the start")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self.position)
        data = os.pread(
            self.descriptor, left if size < 0 else min(size, left), self.start + self.position
        )
        self.position += len(data)
        return data


class _Spool:
    """A member unpacked into a nameless file, until that is closed or nothing refers to it."""

    def __init__(self, member: ZipMember) -> None:
        self.descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        with member.stream() as stream, open(self.descriptor, "wb", closefd=False) as out:
            shutil.copyfileobj(stream, out, CHUNK)
