"""NumPy's .npz: a zip archive of .npy files, stored or compressed."""

import zipfile
from collections.abc import Iterable
from typing import IO

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import SPARSE, Node, NotNumbers, Unreadable, is_sparse_storage
from kfac_cli.sources.formats.binary.archive import ZipMember
from kfac_cli.sources.formats.binary.files import cause
from kfac_cli.sources.formats.foreign import is_named_for_arrays
from kfac_cli.sources.formats.numpy import npy


def read(members: list[ZipMember]) -> Node:
    named = [
        (member.name.removesuffix(".npy").strip("/"), member)
        for member in members
        if not member.name.endswith("/")
    ]
    if is_sparse_storage([name for name, _ in named]):
        return Node().add("", SPARSE)
    found = Node()
    for name, member in named:
        found.make(name).graft(_saved(member))
    return found


def _saved(member: ZipMember) -> Node:
    try:
        with member.stream() as stream:
            if not member.name.endswith(".npy") and stream.read(len(npy.MAGIC)) != npy.MAGIC:
                if is_named_for_arrays(member.name):
                    raise SourceError("it is an array file inside a zip archive. Unpack it first.")
                # Reading on tests the checksum, which tells a stray file from a damaged array.
                stream.read(2**20)
                return Node().add("", NotNumbers("a file that is not a .npy"))
            stream.seek(0)
            saved, end = npy.parse(stream, member, member.size)
        if end < member.size:
            raise SourceError("it has more bytes than its header declares. Save it again.")
    except Exception as error:
        return Node().add("", Unreadable(cause(error)))
    return saved


def write(stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in items:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array)
