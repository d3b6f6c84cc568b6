"""NumPy's .npz: a zip archive of .npy files, stored or compressed."""

import zipfile
from collections.abc import Iterable
from typing import IO

from kfac_cli.errors import SourceError
from kfac_cli.formats.binary.archive import ZipMember
from kfac_cli.formats.binary.files import cause
from kfac_cli.formats.numpy import npy
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable


def read(members: list[ZipMember]) -> Node:
    found = Node()
    for member in (member for member in members if not member.name.endswith("/")):
        found.add(member.name.removesuffix(".npy").strip("/"), _array(member))
    return found


def _array(member: ZipMember) -> Content:
    try:
        with member.stream() as stream:
            if not member.name.endswith(".npy") and stream.read(len(npy.MAGIC)) != npy.MAGIC:
                # Reading on tests the checksum, which tells a stray file from a damaged array.
                stream.read(2**20)
                return NotNumbers("a file that is not a .npy")
            stream.seek(0)
            array, end = npy.parse(stream, member, member.size)
        if end < member.size:
            raise SourceError("it has more bytes than its header declares. Save it again.")
    except Exception as error:
        return Unreadable(cause(error))
    return array


def write(stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in items:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array)
