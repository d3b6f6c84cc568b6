"""safetensors: an 8-byte length, a JSON header, then the arrays' little-endian bytes."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from typing import IO, Any

from kfac_cli.errors import OutputError, SourceError
from kfac_cli.limits import require_count, require_header
from kfac_cli.model.arrays import LazyArray, row_boxes
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import Element, encode, unknown_type
from kfac_cli.sources.formats.binary.files import COPY_BYTES, File, KeptOpen, truncated
from kfac_cli.sources.formats.binary.strided import Strided

# The header's code for each type.
TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
CODES = {name: code for code, name in TYPES.items()}
LENGTH_BYTES = 8
# The header is padded so that the data starts at a multiple of the widest type.
ALIGNMENT = 8
# Zeros after the arrays are taken for padding to a disk's block, up to this many.
MOST_PADDING = 2**16


def read(file: File, handles: Handles, offset: int = 0) -> Node:
    """Return the arrays of the safetensors data that runs from `offset` to the end of `file`."""
    header, data_start = _read_header(file, offset)
    metadata = header.pop("__metadata__", None) or {}
    require_count(len(header))
    _require_ends_at(file, data_start + _data_length(header))
    tree = Node()
    tree.attributes = lambda: dict(metadata)
    data = KeptOpen(handles, file)
    for name, entry in header.items():
        tree.add(name.strip("/"), _array(data, data_start, name, entry))
    return tree


def _read_header(file: File, offset: int) -> tuple[dict[str, Any], int]:
    """Return the header at `offset` of `file`, and the position at which the data starts."""
    with open(file.path, "rb") as stream:
        stream.seek(offset)
        length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        require_header(length)
        data_start = offset + LENGTH_BYTES + length
        if data_start > file.size:
            raise truncated(data_start, file.size)
        return json.loads(stream.read(length)), data_start


def _data_length(header: dict[str, Any]) -> int:
    """Return the bytes that the header's arrays take. They must follow one another exactly."""
    length = 0
    for start, end in sorted(entry["data_offsets"] for entry in header.values()):
        if start != length or type(end) is not int:
            raise SourceError("its header is damaged: the arrays overlap or leave gaps.")
        length = end
    return length


def _require_ends_at(file: File, end: int) -> None:
    """Raise SourceError unless `file` has `end` bytes, and nothing but padding after them."""
    if end > file.size:
        raise truncated(end, file.size)
    spare = file.size - end
    with open(file.path, "rb") as stream:
        stream.seek(end)
        if spare > MOST_PADDING or stream.read().strip(b"\0"):
            raise SourceError(f"it has {spare} bytes after its arrays. Save it again.")


def _array(data: KeptOpen, data_start: int, name: str, entry: dict[str, Any]) -> Content:
    """Return the array `name` that a header's `entry` describes."""
    code = entry["dtype"]
    shape = tuple(entry["shape"])
    if code not in TYPES:
        if code.startswith("C"):
            return complex_numbers(shape)
        return Unreadable(unknown_type(code), shape)
    start, end = entry["data_offsets"]
    array = Strided(data, data_start + start, Element.named(TYPES[code]), shape)
    if array.stored_bytes != end - start:
        raise SourceError(
            f"its header is damaged: {name} needs {array.stored_bytes} bytes "
            f"but is given {end - start}."
        )
    return array


def write(
    stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]], metadata: dict[str, str]
) -> None:
    """Write the (name, array) `items` and `metadata` to `stream`, which is a file with a name.

    Raise OutputError at text, records or a type that the format lacks.
    """
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    # The header comes first but is known last. The data waits on the destination's own disk.
    with tempfile.TemporaryFile(dir=os.path.dirname(stream.name)) as data:
        for name, array in items:
            if isinstance(array, NotNumbers) or array.dtype not in CODES:
                raise OutputError(f"safetensors cannot hold the type of {name}. Use .npz.")
            start = data.tell()
            for box in row_boxes(array.shape):
                data.write(encode(array.read(box), array.dtype))
            header[name] = {
                "dtype": CODES[array.dtype],
                "shape": array.shape,
                "data_offsets": (start, data.tell()),
            }
        text = json.dumps(header).encode()
        padding = -len(text) % ALIGNMENT
        text += b" " * padding
        stream.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        data.seek(0)
        shutil.copyfileobj(data, stream, COPY_BYTES)
