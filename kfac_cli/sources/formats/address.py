"""Source addresses: `FILE`, `FILE:NAME`, a folder, a quoted glob, or `-`."""

import glob
import os
import re
import shutil
import sys
from contextlib import ExitStack
from typing import IO

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address, Handles
from kfac_cli.runtime.interrupts import on_interrupt
from kfac_cli.sources.formats import detect
from kfac_cli.sources.formats.binary.files import reading
from kfac_cli.sources.formats.foreign import refusal
from kfac_cli.sources.formats.hdf5.signature import HDF5_MAGIC
from kfac_cli.sources.formats.numpy import npy
from kfac_cli.text import join, natural, nearest

STDIN = "-"


def clean_name(name: str) -> str:
    return join(*name.split("/"))


def resolve(text: str) -> list[Address]:
    """The one address that `text` spells or, for a glob, those it matches in natural order."""
    if text == STDIN:
        return [Address(text, text)]
    if not text:
        raise SourceError("a source's path is empty. Check the variable that gives it.")
    cuts = [len(text), *(i for i in reversed(range(len(text))) if text[i] == ":")]
    for cut in cuts:
        if os.path.exists(text[:cut]):
            return [Address(text, text[:cut], clean_name(text[cut + 1 :]))]
    for cut in cuts:
        pattern = text[:cut]
        if is_glob(pattern) and (paths := glob.glob(pattern, recursive=True)):
            name = clean_name(text[cut + 1 :])
            return [
                Address(path + text[cut:], path, name, _wildcards(pattern, path))
                for path in sorted(paths, key=natural)
            ]
    raise SourceError(_missing(text))


def is_glob(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", text))


def _wildcards(pattern: str, path: str) -> tuple[str, ...]:
    pieces = re.split(r"(\*+|\?|\[[^]]+\])", os.path.normpath(pattern))
    regex = "".join(
        ("(.*)" if "*" in piece else "(.)") if i % 2 else re.escape(piece)
        for i, piece in enumerate(pieces)
    )
    match = re.fullmatch(regex, os.path.normpath(path))
    return match.groups() if match else (path,)


def _missing(text: str) -> str:
    path = re.sub(r"(\.\w+):.*", r"\1", text)
    if os.path.islink(path):
        return f"{path}: it is a dangling link to {os.readlink(path)}. Restore its target."
    if re.search(r"[*?]", path):
        return f"{path}: no file matches this glob. Check the path."
    folder, base = os.path.split(path)
    siblings = os.listdir(folder or ".") if os.access(folder or ".", os.R_OK | os.X_OK) else []
    hint = nearest(base, siblings[:10_000]) or " Check the path."
    return f"{path}: no such file or folder.{hint}"


def seekable_path(address: Address, handles: Handles) -> str:
    """The address's file. A pipe can be read only once, so it is copied to a temporary one."""
    if address.path == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise SourceError("`-` reads a .npy from standard input, but nothing is piped in.")
        return _spool(sys.stdin.buffer, "standard input", handles)
    if os.path.isfile(address.path) or os.path.isdir(address.path):
        return address.path
    with reading(address.path):
        stream = open(address.path, "rb")  # noqa: SIM115
    with stream:
        return _spool(stream, address.path, handles)


def _spool(stream: IO[bytes], label: str, handles: Handles) -> str:
    with reading(label):
        head = stream.read(512)
        if not head:
            raise SourceError("it is empty (0 bytes), or was already read for another `-`.")
        if head.startswith((b"PK", HDF5_MAGIC)) or head[7:9] == b"\0{" or detect.PICKLE.match(head):
            raise SourceError("only a .npy can be piped in. Give this file by its path.")
        if not npy.MAGIC.startswith(head[:6]):
            raise refusal(head)
        copy = handles.get(_Scratch, stream).file
        copy.write(head)
        shutil.copyfileobj(stream, copy, 2**20)
        copy.flush()
    return copy.name


class _Scratch(ExitStack):
    def __init__(self, _: IO[bytes]) -> None:
        import tempfile

        super().__init__()
        self.file = self.enter_context(tempfile.NamedTemporaryFile(prefix="kfac-", suffix=".npy"))  # noqa: SIM115
        self.enter_context(on_interrupt(self.file.close))
