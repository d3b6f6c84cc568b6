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

# Bytes at the start of a file from which its format is told.
HEAD_BYTES = 512
# The mark of protocols 2 to 5, or how a dict, a list or an object starts in the older ones.
PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|c[\w.]+\n\w+\n[pq]|[}\]]q[\x00\x01]")
# A map whose first key is a short word.
MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)(\xa1\w|([\xa2-\xbf]|\xd9.)\w[ -~])", re.S)


class Listing(NamedTuple):
    """What one file holds."""

    tree: Node
    objects: bool = False  # does it hold a program's objects, and not just named arrays?
    appended: bool = False  # is it a .npy, whose arrays go by the file's name?


def is_safetensors(head: bytes) -> bool:
    """Return whether `head` starts with an 8-byte length whose top byte is 0, and then JSON."""
    return head[7:9] == b"\0{"


def is_zip(head: bytes) -> bool:
    """Return whether `head` starts as a zip archive does, with or without members."""
    # The length with which safetensors starts can spell the same bytes, but JSON follows it.
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and head[8:9] != b"{"


def read_file(path: str, handles: Handles) -> Listing:
    """Return what the file at `path` holds. Raise SourceError if kfac does not read its format.

    Each format's module is imported only when a file needs it.
    """
    file = File.at(path)
    with file.open() as (descriptor, _):
        head = os.pread(descriptor, HEAD_BYTES, 0)
        if head and npy.starts_as_npy(head):
            tree = npy.read(file)
            has_objects = _has_objects(tree)
            return Listing(tree, objects=has_objects, appended=not has_objects)
        if is_zip(head):
            last_first = list(_read_archives(file, handles))
            return _combined(reversed(last_first))
        if superblock_offset(path) is not None:
            from kfac_cli.sources.formats.hdf5.read import read

            return Listing(read(file, handles, matlab=head.startswith(MATLAB_MAGIC)))
        if head.startswith(b"MATLAB 5"):
            from kfac_cli.sources.formats import matlab

            return Listing(matlab.read(file))
        if is_safetensors(head):
            from kfac_cli.sources.formats import safetensors

            return Listing(safetensors.read(file, handles))
        if PICKLE.match(head):
            from kfac_cli.sources.formats.pickles import bare

            return _combined(Listing(tree, objects=True) for tree in bare.read(file))
        if MSGPACK.match(head):
            from kfac_cli.sources.formats import flax

            return Listing(flax.read(file), objects=True)
        raise refusal(os.pread(descriptor, PEEK, 0))


def _has_objects(tree: Node) -> bool:
    """Return whether any of a NumPy file's arrays held pickled objects."""
    return any(node.kind for node in tree.walk())


def _read_archives(file: File, handles: Handles) -> Iterator[Listing]:
    """Yield each PyTorch checkpoint or .npz in `file`, the last first."""
    from kfac_cli.sources.formats.binary import archive
    from kfac_cli.sources.formats.numpy import npz
    from kfac_cli.sources.formats.pickles import checkpoint

    for count, members in enumerate(archive.archives(file, handles)):
        require_count(count)
        tree = checkpoint.read(members)
        if tree is not None:
            yield Listing(tree, objects=True)
        elif not members or any(member.name.endswith(".npy") for member in members):
            tree = npz.read(members)
            yield Listing(tree, objects=_has_objects(tree))
        elif any(is_named_for_arrays(member.name) for member in members):
            raise SourceError("it is a zip archive of array files. Unpack it first.")
        else:
            raise OtherFormatError(f"it is a zip archive with no arrays in it. {READS}")


def _combined(saves: Iterable[Listing]) -> Listing:
    """Return the one save to a file, or each of several `saves` under its position."""
    listings = list(islice(saves, MAX_ARRAYS + 1))
    if len(listings) == 1:
        return listings[0]
    require_count(len(listings))
    tree = Node()
    for position, listing in enumerate(listings):
        tree.make(str(position)).graft(listing.tree)
    return Listing(tree, objects=any(listing.objects for listing in listings))
