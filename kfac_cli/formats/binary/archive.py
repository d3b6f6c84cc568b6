"""Members of a zip archive, as bytes that can be read at any offset."""

import os
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import IO, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.formats.binary.files import File, truncated
from kfac_cli.limits import require_count
from kfac_cli.model.store import Handles

MAGICS = b"PK\x03\x04", b"PK\x05\x06"
CHUNK = 2**20


class ZipMember(NamedTuple):
    """`checked` says whether a stored member's checksum is tested before it is first used."""

    handles: Handles
    file: File
    name: str
    header: int
    method: int
    packed: int
    size: int
    crc: int
    checked: bool = True

    @contextmanager
    def open(self) -> Iterator[tuple[int, int]]:
        if self.method != zipfile.ZIP_STORED:
            spool = self.handles.get(_Spool, self, keep=8)
            yield spool.descriptor, 0
            return
        if self.checked:
            self.handles.get(_verify, self)
        with self.file.open() as (descriptor, _):
            yield descriptor, self._start(descriptor)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """The member's bytes from the start. Reaching the end tests the checksum."""
        # Built by hand, because opening the archive again would parse its whole directory.
        info = zipfile.ZipInfo(self.name)
        info.compress_type, info.compress_size = self.method, self.packed
        info.file_size, info.CRC = self.size, self.crc
        with self.file.open() as (descriptor, _), open(descriptor, "rb", closefd=False) as raw:
            raw.seek(self._start(descriptor))
            yield zipfile.ZipExtFile(raw, "r", info)  # type: ignore[misc]

    def read(self) -> bytes:
        with self.open() as (descriptor, start):
            return os.pread(descriptor, self.size, start)

    def _start(self, descriptor: int) -> int:
        magic, name, extra = struct.unpack("<4s22xHH", os.pread(descriptor, 30, self.header))
        start = int(self.header + 30 + name + extra)
        if magic != MAGICS[0] or (self.method == zipfile.ZIP_STORED and self.packed != self.size):
            raise SourceError(f"the zip entry {self.name} is damaged. Copy or save it again.")
        if start + self.packed > self.file.size:
            raise truncated(start + self.packed, self.file.size)
        return start


def members(file: File, handles: Handles) -> list[ZipMember]:
    if not zipfile.is_zipfile(file.path):
        raise SourceError(
            f"it is truncated: found {file.size} bytes and expected more, since the directory "
            "that ends a zip archive is missing. Copy it again, or wait until it has been written."
        )
    with zipfile.ZipFile(file.path) as archive:
        entries = [info for info in archive.infolist() if not info.is_dir()]
    require_count(len(entries))
    facts = attrgetter("header_offset", "compress_type", "compress_size", "file_size", "CRC")
    return [ZipMember(handles, file, entry.filename, *facts(entry)) for entry in entries]


class _Spool:
    """A member unpacked into a nameless file, until that is closed or nothing refers to it."""

    def __init__(self, member: ZipMember) -> None:
        self.descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        with member.stream() as stream, open(self.descriptor, "wb", closefd=False) as out:
            shutil.copyfileobj(stream, out, CHUNK)


def _verify(member: ZipMember) -> None:
    with member.stream() as stream:
        while stream.read(CHUNK):
            pass
