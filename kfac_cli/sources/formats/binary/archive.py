"""Finds the zip archives in a file, and lists their members."""

import io
import os
import struct
import zipfile
from collections.abc import Iterator

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_count
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.files import File
from kfac_cli.sources.formats.binary.member import ZipMember

END_MAGIC = b"PK\x05\x06"
# An archive ends with its directory's size, that directory's offset and a comment's length.
END_RECORD = struct.Struct("<12xIIH")
# The end records lie this near the end at most, since a comment has up to 64 KiB.
TAIL_BYTES = 2**16 + 128
# zip64 puts two more records before that one: its own end record, then the offset of that.
ZIP64_END_RECORD_BYTES = 56
ZIP64_LOCATOR = struct.Struct("<8xQ4x")
ZIP64_LOCATOR_MAGIC = b"PK\x06\x07"
DAMAGED_DIRECTORY = "its zip directory is damaged. Copy or save it again."


def archives(file: File, handles: Handles) -> Iterator[list[ZipMember]]:
    """Yield the members of each archive in `file`, the last first. Several may lie end to end."""
    end = file.size
    while end:
        start, end = _bounds(file, end)
        listed = members(file, handles, start, end)
        yield listed
        end = min((member.header_offset for member in listed), default=start)


def _bounds(file: File, end: int) -> tuple[int, int]:
    """Return the start and the end of the last archive in the first `end` bytes of `file`.

    The start is where its offsets count from. The end leaves out any padding of zeros.
    """
    tail_start = max(0, end - TAIL_BYTES)
    with file.open() as (descriptor, _):
        tail = os.pread(descriptor, end - tail_start, tail_start)

    last_magic_end = max(0, len(tail) - END_RECORD.size + len(END_MAGIC))
    record_start = tail.rfind(END_MAGIC, 0, last_magic_end)
    if record_start < 0:
        raise _no_directory(end)
    directory_size, directory_offset, comment_length = END_RECORD.unpack_from(tail, record_start)
    comment_end = record_start + END_RECORD.size + comment_length
    if tail[comment_end:].strip(b"\0"):
        raise _no_directory(end)

    locator_start = record_start - ZIP64_LOCATOR.size
    if tail.startswith(ZIP64_LOCATOR_MAGIC, max(0, locator_start)):
        (zip64_record_offset,) = ZIP64_LOCATOR.unpack_from(tail, locator_start)
        record_offset = zip64_record_offset + ZIP64_END_RECORD_BYTES + ZIP64_LOCATOR.size
    else:
        record_offset = directory_offset + directory_size
    start = tail_start + record_start - record_offset
    if not 0 <= start < end:
        raise SourceError(DAMAGED_DIRECTORY)
    return start, min(end, tail_start + comment_end)


def _no_directory(size: int) -> SourceError:
    return SourceError(
        f"it is truncated: found {size} bytes and expected more, since the directory "
        "that ends a zip archive is missing. Copy it again, or wait until it has been written."
    )


def members(file: File, handles: Handles, start: int, end: int) -> list[ZipMember]:
    """Return the members of the archive that fills the bytes [start, end) of `file`."""
    with (
        file.open() as (descriptor, _),
        zipfile.ZipFile(_Window(descriptor, start, end)) as archive,
    ):
        entries = archive.infolist()
    require_count(len(entries))
    if not all(0 <= entry.header_offset < end - start for entry in entries):
        raise SourceError(DAMAGED_DIRECTORY)
    return [
        ZipMember(
            handles,
            file,
            name=entry.filename,
            header_offset=start + entry.header_offset,
            method=entry.compress_type,
            packed_size=entry.compress_size,
            size=entry.file_size,
            crc=entry.CRC,
        )
        for entry in entries
    ]


class _Window(io.RawIOBase):
    """The bytes [start, end) of an open file, as a file of their own."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self.descriptor = descriptor
        self.start = start
        self.size = end - start
        self.position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to `offset` from `whence` within the window, and return the new position."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("before the start")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        """Return the next `size` bytes, or all that the window has left if that is negative."""
        remaining = max(0, self.size - self.position)
        length = remaining if size < 0 else min(size, remaining)
        data = os.pread(self.descriptor, length, self.start + self.position)
        self.position += len(data)
        return data
