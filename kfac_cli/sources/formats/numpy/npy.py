"""NumPy's .npy: one array, or several when `np.save` was called repeatedly on one file."""

import io
import re
from collections.abc import Iterable
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from kfac_cli.errors import SourceError
from kfac_cli.limits import MAX_NPY_HEADER, require_count, require_header, require_loadable
from kfac_cli.model.arrays import Array, LazyArray, Shape, row_boxes
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import BFLOAT16, FLOAT8, UNTYPED_BYTE, Element, encode
from kfac_cli.sources.formats.binary.files import File, truncated
from kfac_cli.sources.formats.binary.strided import Bytes, Strided, c_strides, require_shape

MAGIC = b"\x93NUMPY"


def read(file: File) -> Node:
    """Return the file's one array, or each of several under its position."""
    saves: list[Node] = []
    start = 0
    with open(file.path, "rb") as stream:
        while start < file.size:
            stream.seek(start)
            if not MAGIC.startswith(stream.read(len(MAGIC))):
                raise SourceError(
                    f"it has {file.size - start} bytes after its array that are not another "
                    "array, so its header may be wrong. Save it again."
                )
            stream.seek(start)
            saved, start = parse(stream, file, file.size)
            saves.append(saved)
            require_count(len(saves))
    if len(saves) == 1:
        return saves[0]
    found = Node()
    for position, saved in enumerate(saves):
        found.make(str(position)).graft(saved)
    return found


def parse(stream: IO[bytes], data: Bytes, size: int) -> tuple[Node, int]:
    """Return the array whose header `stream` is at, and its end among the `size` bytes of `data`.

    An object array, which is how `np.save` keeps a dict, gives a tree of all that it holds.
    """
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
        return _objects(stream, size)
    array, end = _array(data, stream.tell(), dtype, shape, fortran)
    if end > size:
        raise truncated(end, size)
    return Node().add("", array), end


def _objects(stream: IO[bytes], size: int) -> tuple[Node, int]:
    """Read the pickle that `stream` is at as data. No code runs."""
    from kfac_cli.sources.formats.pickles import bare, inert, walk

    start = stream.tell()
    require_loadable(size - start)
    rest = io.BytesIO(stream.read())
    tree = walk.tree_of(inert.load(rest)[0], bare.embedded_storage)
    if not tree.arrays:
        tree.add("", NotNumbers("an object array of settings or text"))
    return tree, start + rest.tell()


def _array(
    data: Bytes, offset: int, dtype: np.dtype[Any], shape: Shape, fortran: bool
) -> tuple[Content, int]:
    require_shape(shape)
    strides = c_strides(shape[::-1])[::-1] if fortran else None
    array = Strided(data, offset, Element.of(dtype), shape, strides)
    end = array.offset + array.stored_bytes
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
