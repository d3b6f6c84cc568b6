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
from kfac_cli.sources.formats.binary.elements import FLOAT8, Element, encode, unknown_type
from kfac_cli.sources.formats.binary.files import File, KeptOpen, truncated
from kfac_cli.sources.formats.binary.strided import Strided

TYPES = {"BOOL": "bool", "BF16": "bfloat16"}
TYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
TYPES |= {
    f"{k[0].upper()}{bits}": f"{k}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
TYPES |= {f"F8_{name[7:].upper().removesuffix('FN').removesuffix('FNU')}": name for name in FLOAT8}
CODES = {name: code for code, name in TYPES.items()}


def read(file: File, handles: Handles, offset: int = 0) -> Node:
    """Return the arrays of the safetensors data that runs from `offset` to the end of `file`."""
    with open(file.path, "rb") as stream:
        stream.seek(offset)
        length = int.from_bytes(stream.read(8), "little")
        require_header(length)
        start = offset + 8 + length
        if start > file.size:
            raise truncated(start, file.size)
        header = json.loads(stream.read(length))
    metadata = header.pop("__metadata__", None) or {}
    require_count(len(header))
    end = 0
    for first, last in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end or type(last) is not int:
            raise SourceError("its header is damaged: the arrays overlap or leave gaps.")
        end = last
    if start + end > file.size:
        raise truncated(start + end, file.size)
    with open(file.path, "rb") as stream:
        stream.seek(start + end)
        if file.size - start - end > 2**16 or stream.read().strip(b"\0"):
            raise SourceError(
                f"it has {file.size - start - end} bytes after its arrays. Save it again."
            )
    found, held = Node(), KeptOpen(handles, file)
    found.attributes = lambda: dict(metadata)
    for name, entry in header.items():
        found.add(name.strip("/"), _array(held, start, name, entry))
    return found


def _array(file: KeptOpen, start: int, name: str, entry: dict[str, Any]) -> Content:
    code, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if code not in TYPES:
        shape = tuple(shape)
        return complex_numbers(shape) if code[:1] == "C" else Unreadable(unknown_type(code), shape)
    array = Strided(file, start + first, Element.named(TYPES[code]), shape)
    if array.stored_bytes != last - first:
        raise SourceError(
            f"its header is damaged: {name} needs {array.stored_bytes} bytes "
            f"but is given {last - first}."
        )
    return array


def write(
    stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]], metadata: dict[str, str]
) -> None:
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    # The header comes first but is known last. The data waits on the destination's own disk.
    with tempfile.TemporaryFile(dir=os.path.dirname(stream.name)) as data:
        for name, array in items:
            if isinstance(array, NotNumbers) or array.dtype not in CODES:
                raise OutputError(f"safetensors cannot hold the type of {name}. Use .npz.")
            first = data.tell()
            for box in row_boxes(array.shape):
                data.write(encode(array.read(box), array.dtype))
            offsets = first, data.tell()
            header[name] = {
                "dtype": CODES[array.dtype],
                "shape": array.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        data.seek(0)
        shutil.copyfileobj(data, stream, 2**20)
