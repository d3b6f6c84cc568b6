"""NumPy's .npz: a zip archive of .npy files, stored or compressed."""

import zipfile
from collections.abc import Iterable
from typing import IO

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import SPARSE, Node, NotNumbers, Unreadable, is_sparse_storage
from kfac_cli.sources.formats.binary.files import COPY_BYTES, cause
from kfac_cli.sources.formats.binary.member import ZipMember
from kfac_cli.sources.formats.foreign import is_named_for_arrays
from kfac_cli.sources.formats.numpy import npy


def read(members: list[ZipMember]) -> Node:
    """Return the arrays in an archive's `members` by name. A damaged one is Unreadable."""
    files = [member for member in members if not member.name.endswith("/")]
    names = [member.name.removesuffix(".npy").strip("/") for member in files]
    if is_sparse_storage(names):
        return Node().add("", SPARSE)
    tree = Node()
    for name, member in zip(names, files, strict=True):
        try:
            saved = _read_member(member)
        except Exception as error:
            saved = Node().add("", Unreadable(cause(error)))
        tree.make(name).graft(saved)
    return tree


def _read_member(member: ZipMember) -> Node:
    """Return the tree of one member, which is a .npy by its name or by its content."""
    with member.stream() as stream:
        is_npy = member.name.endswith(".npy") or stream.read(len(npy.MAGIC)) == npy.MAGIC
        if not is_npy:
            if is_named_for_arrays(member.name):
                raise SourceError("it is an array file inside a zip archive. Unpack it first.")
            # Reading on tests the checksum, which tells a stray file from a damaged array.
            stream.read(COPY_BYTES)
            return Node().add("", NotNumbers("a file that is not a .npy"))
        stream.seek(0)
        saved, end = npy.parse(stream, member, member.size)
    if end < member.size:
        raise SourceError("it has more bytes than its header declares. Save it again.")
    return saved


def write(stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]]) -> None:
    """Write the (name, array) `items` as an uncompressed .npz."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in items:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array)
