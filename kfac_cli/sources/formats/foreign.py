"""Names the files that kfac does not read, and says whether they hold arrays.

In a folder, a file that holds arrays and cannot be read is an error. Any other is passed over.
"""

import re
from typing import Any

from kfac_cli.errors import SourceError
from kfac_cli.sources.formats.binary.files import OtherFormatError

READS = (
    "kfac reads .npy, .npz, HDF5, MATLAB files, safetensors, PyTorch checkpoints, pickles, msgpack "
    "and Orbax."
)
_EXTENSIONS = r"npy|npz|h5|hdf5?|mat|safetensors|pth?|pth\.tar|ckpt|msgpack|pkl|pickle|joblib"
_PACKED = r"(\.(gz|bz2|xz|lzma|z|zst|lz4|zip))?"
# What a dump or a checkpoint is called.
ARRAY_EXTENSIONS = re.compile(
    rf"(\.({_EXTENSIONS})|(state_dict|model|optimizer)[^/]*\.bin){_PACKED}$", re.I
)
# Other programs' formats for arrays, which are no checkpoints of a run.
EXPORT_EXTENSIONS = re.compile(rf"\.(gguf|onnx|mtx){_PACKED}$", re.I)
# How the formats that kfac reads begin, and the name of such a file in a tar archive's header.
ARRAY_START = re.compile(rb"\x93NUMPY|PK\x03\x04|\x89HDF|MATLAB |\x80[\x02-\x05]|.{7}\x00\{", re.S)
TAR_MEMBER = re.compile(rf"\w\.({_EXTENSIONS})\x00".encode())
JOBLIB_MODULE = "joblib.numpy_pickle"
JOBLIB = "it is joblib's format. Save it again with pickle or np.savez."
# How the formats begin that hold arrays, but that kfac does not read.
ARRAY_FORMATS = {
    "a GGUF model": rb"GGUF",
    "a Matrix Market file": rb"%%MatrixMarket",
    "a NetCDF 3 file": rb"CDF[\x01\x02\x05]",
    # A type, two lengths, a flag for complex numbers, the length of a name, and the name.
    "a MATLAB level 4 file": rb"[\0\n\x14\x1e(2]\0{3}.{8}[\0\1]\0{3}[\2-@]\0{3}[A-Za-z]",
}
# How compressed files begin.
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ\x00",
    "LZMA": rb"\x5d\x00\x00",
    "zlib": rb"\x78[\x01\x9c\xda]|\x78\x5e.{0,8}[\x80-\xff]",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "LZ4": rb"\x04\x22\x4d\x18",
}
# How much of a file is looked at. bzip2 gives nothing until it has a whole block of 900 kB.
PEEK = 2**20
# A damaged LZMA header can ask for gigabytes. The strongest preset needs a quarter of this.
LZMA_MEMORY = 2**28
UTF16_MARKS = b"\xff\xfe", b"\xfe\xff"
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# Binary data is all but certain to have a control byte among so many.
TEXT_SAMPLE = 512
TAR_MAGIC_OFFSET = 257


def is_named_for_arrays(path: str) -> bool:
    """Return whether the name at the end of `path` says that the file holds arrays."""
    return bool(ARRAY_EXTENSIONS.search(path) or EXPORT_EXTENSIONS.search(path))


def refusal(start: bytes) -> SourceError:
    """Return why a file that begins with `start` cannot be read.

    It is an OtherFormatError unless the content shows that the file holds arrays.
    """
    if not start:
        return OtherFormatError("it is empty (0 bytes). The step that writes it may have failed.")
    if start.startswith(b"version https://git-lfs"):
        return OtherFormatError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    for name, signature in ARRAY_FORMATS.items():
        if re.match(signature, start, re.S):
            return SourceError(f"it is {name}, which is not read. Save its arrays with np.savez.")
    if _is_square_table(start):
        return SourceError("it is text, not an array file. Save the matrix with np.save.")
    if start.startswith(b"PAR1"):
        return OtherFormatError(f"it is a Parquet table. {READS}")
    if _is_tar(start):
        return _packed_refusal("it is a tar archive. Unpack it first.", start)
    for name, signature in COMPRESSIONS.items():
        if re.match(signature, start, re.S):
            inside = _unpacked(name, start)
            if JOBLIB_MODULE.encode() in inside:
                return SourceError(f"{JOBLIB} This one is also compressed, with {name}.")
            return _packed_refusal(f"it is compressed with {name}. Unpack it first.", inside)
    if start.lstrip().startswith(b"{") and not CONTROL_BYTE.search(start[:TEXT_SAMPLE]):
        return OtherFormatError("it is JSON text, not an array file.")
    if start.startswith(UTF16_MARKS) or not CONTROL_BYTE.search(start[:TEXT_SAMPLE]):
        return OtherFormatError(f"it is text, not an array file. Save it with np.save. {READS}")
    return OtherFormatError(f"it is damaged, truncated or in an unknown format. {READS}")


def _is_square_table(start: bytes) -> bool:
    """Return whether it is a square matrix as `np.savetxt` writes one, which a log seldom is."""
    rows = [line for line in start.splitlines() if line.strip() and not line.startswith(b"#")]
    try:
        columns = len([float(word) for word in re.split(rb"[\s,;]+", rows[0].strip())])
    except (ValueError, IndexError):
        return False
    is_cut_short = len(start) == PEEK and len(rows) < columns
    return columns > 1 and (len(rows) == columns or is_cut_short)


def _is_tar(start: bytes) -> bool:
    return start.startswith(b"ustar", TAR_MAGIC_OFFSET)


def _packed_refusal(message: str, inside: bytes) -> SourceError:
    """Return the error with `message` for an archive whose content starts with `inside`."""
    holds_arrays = TAR_MEMBER.search(inside) if _is_tar(inside) else ARRAY_START.match(inside)
    return SourceError(message) if holds_arrays else OtherFormatError(message)


def _unpacked(compression: str, start: bytes) -> bytes:
    """Return the first bytes inside, or none where Python has no decoder or they are damaged."""
    import bz2
    import lzma
    import zlib

    decoders: dict[str, Any] = {
        "gzip": zlib.decompressobj(wbits=16 + zlib.MAX_WBITS),
        "zlib": zlib.decompressobj(),
        "bzip2": bz2.BZ2Decompressor(),
        "xz": lzma.LZMADecompressor(),
        "LZMA": lzma.LZMADecompressor(memlimit=LZMA_MEMORY),
    }
    if compression not in decoders:
        return b""
    try:
        return bytes(decoders[compression].decompress(start, PEEK))
    except (OSError, zlib.error, lzma.LZMAError):
        return b""
