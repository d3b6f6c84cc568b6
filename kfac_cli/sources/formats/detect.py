"""Tells the formats apart by their content, and names the cause when a file is none of them."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.limits import MAX_ARRAYS, require_count
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.binary.files import File, OtherFormatError
from kfac_cli.sources.formats.foreign import PEEK, READS, is_named_for_arrays, refusal
from kfac_cli.sources.formats.hdf5.signature import MATLAB_MAGIC, superblock_offset
from kfac_cli.sources.formats.numpy import npy

PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|c[\w.]+\n\w+\n[pq]|[}\]]q[\x00\x01]")
# A map whose first key is a short word.
MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)(\xa1\w|([\xa2-\xbf]|\xd9.)\w[ -~])", re.S)


class Listing(NamedTuple):
    tree: Node
    objects: bool = False  # does it hold a program's objects, and not just named arrays?
    appended: bool = False  # is it a .npy, whose arrays go by the file's name?


def read_file(path: str, handles: Handles) -> Listing:
    """List a file. Each format's module is imported only when a file needs it."""
    file = File.at(path)
    with file.open() as (descriptor, _):
        head = os.pread(descriptor, 512, 0)
        if head and npy.MAGIC.startswith(head[:6]):
            tree = npy.read(file)
            return Listing(tree, objects=_has_objects(tree), appended=not _has_objects(tree))
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and head[8:9] != b"{":
            return _in_turn([*_zips(file, handles)][::-1])
        if superblock_offset(path) is not None:
            from kfac_cli.sources.formats.hdf5.read import read

            return Listing(read(file, handles, matlab=head.startswith(MATLAB_MAGIC)))
        if head.startswith(b"MATLAB 5"):
            from kfac_cli.sources.formats import matlab

            return Listing(matlab.read(file))
        if head[8:9] == b"{" and head[7] == 0:
            from kfac_cli.sources.formats import safetensors

            return Listing(safetensors.read(file, handles))
        if PICKLE.match(head):
            from kfac_cli.sources.formats.pickles import bare

            return _in_turn(Listing(tree, objects=True) for tree in bare.read(file))
        if MSGPACK.match(head):
            from kfac_cli.sources.formats import flax

            return Listing(flax.read(file), objects=True)
        raise refusal(os.pread(descriptor, PEEK, 0))


def _has_objects(tree: Node) -> bool:
    """Did any of a NumPy file's arrays hold pickled objects?"""
    return any(node.kind for node in tree.walk())


def _zips(file: File, handles: Handles) -> Iterator[Listing]:
    from kfac_cli.sources.formats.binary import archive
    from kfac_cli.sources.formats.numpy import npz
    from kfac_cli.sources.formats.pickles import checkpoint

    for count, members in enumerate(archive.archives(file, handles)):
        require_count(count)
        if (tree := checkpoint.read(members)) is not None:
            yield Listing(tree, objects=True)
        elif members and not any(member.name.endswith(".npy") for member in members):
            if any(is_named_for_arrays(member.name) for member in members):
                raise SourceError("it is a zip archive of array files. Unpack it first.")
            raise OtherFormatError(f"it is a zip archive with no arrays in it. {READS}")
        else:
            tree = npz.read(members)
            yield Listing(tree, objects=_has_objects(tree))


def _in_turn(saves: Iterable[Listing]) -> Listing:
    """What was saved to one file. If that was done several times, each goes by its position."""
    first, *rest = islice(saves, MAX_ARRAYS + 1)
    if not rest:
        return first
    require_count(len(rest) + 1)
    tree = Node()
    for position, save in enumerate([first, *rest]):
        tree.make(str(position)).graft(save.tree)
    return Listing(tree, any(save.objects for save in [first, *rest]))
