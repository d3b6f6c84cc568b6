"""NumPy's .npy: one array, or several when `np.save` was called repeatedly on one file."""

import io
import re
from collections.abc import Iterable
from functools import partial
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from kfac_cli.errors import SourceError
from kfac_cli.formats.binary.elements import BFLOAT16, FLOAT8, UNTYPED_BYTE, Element, encode
from kfac_cli.formats.binary.files import File, truncated
from kfac_cli.formats.binary.strided import Bytes, Strided, c_strides, require_shape
from kfac_cli.limits import MAX_NPY_HEADER, require_header
from kfac_cli.model.arrays import Array, LazyArray, row_boxes
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable, complex_numbers

MAGIC = b"\x93NUMPY"
OBJECTS = (
    "it is an object array, which is stored as a pickle, and kfac never unpickles. "
    "Save each matrix as its own numeric array, as np.savez does."
)


def read(file: File) -> Node:
    found, start = Node(), 0
    with open(file.path, "rb") as stream:
        while start < file.size:
            stream.seek(start)
            if not MAGIC.startswith(stream.read(len(MAGIC))):
                raise SourceError(
                    f"it has {file.size - start} bytes after its array that are not another "
                    "array, so its header may be wrong. Save it again."
                )
            stream.seek(start)
            array, start = parse(stream, file, file.size)
            found.add(str(found.arrays), array)
    return found if found.arrays > 1 else Node().add("", array)


def parse(stream: IO[bytes], data: Bytes, size: int) -> tuple[Content, int]:
    """The array whose header `stream` is at, and where it ends among the `size` bytes of `data`."""
    start = stream.tell()
    lead = stream.read(12)
    prefix = 10 if lead[6:7] == b"\x01" else 12
    header = int.from_bytes(lead[8:prefix], "little")
    require_header(header, MAX_NPY_HEADER)
    if start + prefix + header > size:
        raise truncated(start + prefix + header, size)
    if lead[:6] != MAGIC or lead[6] not in (1, 2, 3):
        raise SourceError("its .npy header is damaged, or of a version newer than 3.")
    stream.seek(start + 8)
    reader = npy_format.read_array_header_1_0 if prefix == 10 else npy_format.read_array_header_2_0
    length, text = stream.read(prefix - 8), stream.read(header)
    # NumPy reads Python 2's long integers, but prints a remark on them.
    text = re.sub(rb"(?<=\d)L(?=[,)])", b" ", text)
    text = re.sub(rb"'[<|]f1'", b"'|V1'", text)  # as ml_dtypes saves float8_e5m2
    shape, fortran, dtype = reader(io.BytesIO(length + text), max_header_size=MAX_NPY_HEADER)
    if dtype.hasobject:
        # Its pickle has no length of its own, so whatever follows it is lost with it.
        return Unreadable(OBJECTS), size
    require_shape(shape)
    strides = c_strides(shape[::-1])[::-1] if fortran else None
    array = Strided(data, stream.tell(), Element.of(dtype), shape, strides)
    end = array.offset + array.stored_bytes
    if end > size:
        raise truncated(end, size)
    if dtype.kind == "c":
        return complex_numbers(shape), end
    if dtype == "V1":
        return Unreadable(UNTYPED_BYTE, shape), end
    if not array.element.real:
        what = "text" if dtype.kind in "SU" else f"records of type {dtype}"
        return NotNumbers(what, partial(_fetch, array)), end
    return array, end


def _fetch(array: Strided) -> Array:
    return array.read() if array.stored_bytes else np.zeros(array.shape, array.element.raw)


def write(stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]]) -> None:
    for _, array in items:
        write_array(stream, array)


def write_array(stream: IO[bytes], array: LazyArray | NotNumbers) -> None:
    if isinstance(array, NotNumbers):
        values = np.asarray(array.fetch and array.fetch())
        plain = np.array(values.tolist()) if values.dtype.kind == "O" else values
        npy_format.write_array(stream, plain, allow_pickle=False)
        return
    dtype = "float32" if array.dtype in FLOAT8 else array.dtype
    descr = "|V2" if dtype == BFLOAT16 else Element.named(dtype).raw.str
    header = {"descr": descr, "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(stream, header)
    for box in row_boxes(array.shape):
        stream.write(encode(array.read(box), dtype))
