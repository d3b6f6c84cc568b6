"""Copies standard input or a named pipe to a temporary file, since it can be read only once."""

import os
import shutil
import sys
from contextlib import ExitStack
from typing import IO

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address, Handles
from kfac_cli.runtime.interrupts import on_interrupt
from kfac_cli.sources.formats import detect
from kfac_cli.sources.formats.address import STDIN
from kfac_cli.sources.formats.binary.files import COPY_BYTES, reading
from kfac_cli.sources.formats.foreign import refusal
from kfac_cli.sources.formats.hdf5.signature import HDF5_MAGIC
from kfac_cli.sources.formats.numpy import npy


def seekable_path(address: Address, handles: Handles) -> str:
    """Return the path of the address's file or folder, or of a copy if it is a pipe.

    The copy is deleted when `handles` are closed.
    """
    if address.path == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise SourceError("`-` reads a .npy from standard input, but nothing is piped in.")
        with reading("standard input"):
            return _copy_to_file(sys.stdin.buffer, handles)
    if os.path.isfile(address.path) or os.path.isdir(address.path):
        return address.path
    with reading(address.path), open(address.path, "rb") as pipe:
        return _copy_to_file(pipe, handles)


def _copy_to_file(pipe: IO[bytes], handles: Handles) -> str:
    """Copy the .npy in `pipe` to a temporary file, and return that file's path."""
    head = pipe.read(detect.HEAD_BYTES)
    if not head:
        raise SourceError("it is empty (0 bytes), or was already read for another `-`.")
    is_zip_or_hdf5 = head.startswith((b"PK", HDF5_MAGIC))
    if is_zip_or_hdf5 or detect.is_safetensors(head) or detect.PICKLE.match(head):
        raise SourceError("only a .npy can be piped in. Give this file by its path.")
    if not npy.starts_as_npy(head):
        raise refusal(head)
    copy = handles.get(_Scratch, pipe).file
    copy.write(head)
    shutil.copyfileobj(pipe, copy, COPY_BYTES)
    copy.flush()
    return copy.name


class _Scratch(ExitStack):
    """A temporary file that is deleted when this is closed, or when the process is interrupted."""

    def __init__(self, _pipe: IO[bytes]) -> None:
        """Take the pipe only so that `Handles` keeps a separate file for each."""
        import tempfile

        super().__init__()
        file = tempfile.NamedTemporaryFile(prefix="kfac-", suffix=".npy")  # noqa: SIM115
        self.file = self.enter_context(file)
        self.enter_context(on_interrupt(self.file.close))
