"""Tells the formats apart by their content, and names the cause when a file is none of them."""

import re
from typing import NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.formats.binary.files import File
from kfac_cli.formats.hdf5.signature import MATLAB_MAGIC, superblock_offset
from kfac_cli.formats.numpy import npy
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Node

LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
READS = "kfac reads .npy, .npz, HDF5, safetensors and PyTorch checkpoints."


class OtherFormatError(SourceError):
    """The file is of some other kind, so in a folder it need not be anyone's mistake."""


class Listing(NamedTuple):
    tree: Node
    objects: bool = False  # does it hold a program's objects, and not just named arrays?
    appended: bool = False  # are the names only the positions of what was appended to one file?


def read_file(path: str, handles: Handles) -> Listing:
    """List a file. Each format's module is imported only when a file needs it."""
    file = File.at(path)
    with open(path, "rb") as stream:
        head = stream.read(512)
    if head and npy.MAGIC.startswith(head[:6]):
        return Listing(npy.read(file), appended=True)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and head[8:9] != b"{":
        return _read_zip(file, handles)
    if superblock_offset(path) is not None:
        from kfac_cli.formats.hdf5.read import read

        return Listing(read(file, handles, matlab=head.startswith(MATLAB_MAGIC)))
    if head[8:9] == b"{" and head[7] == 0:
        from kfac_cli.formats import safetensors

        return Listing(safetensors.read(file))
    raise refusal(head)


def _read_zip(file: File, handles: Handles) -> Listing:
    from kfac_cli.formats.binary import archive
    from kfac_cli.formats.numpy import npz
    from kfac_cli.formats.pickles import checkpoint

    members = archive.members(file, handles)
    if (folder := checkpoint.root(members)) is not None:
        return Listing(checkpoint.read(members, folder), objects=True)
    if members and not any(member.name.endswith(".npy") for member in members):
        raise OtherFormatError(f"it is a zip archive with no arrays in it. {READS}")
    return Listing(npz.read(members))


def refusal(head: bytes) -> SourceError:
    """Why a file that starts with `head` cannot be read."""
    if not head:
        return OtherFormatError("it is empty (0 bytes). The step that writes it may have failed.")
    if head.startswith(b"version https://git-lfs"):
        return OtherFormatError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if LEGACY_TORCH_MAGIC in head[:32]:
        return SourceError(
            "it is in PyTorch's older, non-zip format. Save it again with PyTorch 1.6 or later: "
            "torch.save(torch.load(OLD), NEW)."
        )
    if re.match(rb"\x80[\x02-\x05]|\([dl]p\d+\n|c[\w.]+\n\w+\n[pq]|[}\]]q[\x00\x01]", head):
        return OtherFormatError(
            "it is a bare pickle, and kfac never unpickles. Load it in Python and save it "
            "again with torch.save or np.savez."
        )
    if head.startswith(b"MATLAB 5"):
        return OtherFormatError("it is an older MATLAB file. Save it again with save -v7.3.")
    if head.startswith(b"\x1f\x8b"):
        return OtherFormatError("it is compressed with gzip. Unpack it first.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or not re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        return OtherFormatError(f"it is text, not an array file. Save it with np.save. {READS}")
    return OtherFormatError(f"it is damaged, truncated or in an unknown format. {READS}")
