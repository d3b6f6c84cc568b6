"""Tells the formats apart by their content, and names the cause when a file is none of them."""

import re

from kfac_cli.errors import SourceError
from kfac_cli.io import npy
from kfac_cli.io.contents import Contents
from kfac_cli.io.strided import File

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
MATLAB_MAGIC = b"MATLAB 7.3"
LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
READS = "kfac reads .npy, .npz, HDF5, safetensors and PyTorch checkpoints."


class OtherFormatError(SourceError):
    """The file is of some other kind, so in a folder it need not be anyone's mistake."""


def read_file(path: str) -> Contents:
    """List a file. Each format's module is imported only when a file needs it."""
    file = File.at(path)
    with open(path, "rb") as stream:
        head = stream.read(512)
    if head and npy.MAGIC.startswith(head[:6]):
        return npy.read(file)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and head[8:9] != b"{":
        return _read_zip(file)
    if is_hdf5(path):
        from kfac_cli.io import hdf5

        return hdf5.read(file, matlab=head.startswith(MATLAB_MAGIC))
    if head[8:9] == b"{" and head[7] == 0:
        from kfac_cli.io import safetensors

        return safetensors.read(file)
    raise refusal(head)


def is_hdf5(path: str) -> bool:
    return superblock_offset(path) is not None


def superblock_offset(path: str) -> int | None:
    """HDF5's signature is at the start, or after a user block of 512 bytes times a power of two."""
    with open(path, "rb") as stream:
        offset = 0
        while found := stream.read(8):
            if found == HDF5_MAGIC:
                return offset
            offset = max(512, 2 * offset)
            stream.seek(offset)
    return None


def _read_zip(file: File) -> Contents:
    from kfac_cli.io import archive, checkpoint, npz

    members = archive.members(file)
    if (folder := checkpoint.root(members)) is not None:
        return checkpoint.read(members, folder)
    if members and not any(member.name.endswith(".npy") for member in members):
        raise OtherFormatError(f"it is a zip archive with no arrays in it. {READS}")
    return npz.read(members)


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
