"""NumPy's .npy: one array, or several when `np.save` was called repeatedly on one file."""

import io
import re
from collections.abc import Iterable
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from kfac_cli.errors import SourceError
from kfac_cli.limits import MAX_NPY_HEADER, require_count, require_header, require_loadable
from kfac_cli.model.arrays import Array, LazyArray, Shape, row_boxes
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import BFLOAT16, FLOAT8, UNTYPED_BYTE, Element, encode
from kfac_cli.sources.formats.binary.files import File, truncated
from kfac_cli.sources.formats.binary.strided import Bytes, Strided, fortran_strides, require_shape

MAGIC = b"\x93NUMPY"
# The magic string is followed by the format's major and minor version, and the header's length.
MAJOR_VERSION = slice(6, 7)
LENGTH_OFFSET = 8
# Characters of a damaged header that an error quotes: all of a usual one.
SHOWN_HEADER = 100


class _Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: np.dtype[Any]


def starts_as_npy(head: bytes) -> bool:
    """Return whether `head` starts with the magic string, or is cut short inside it."""
    return MAGIC.startswith(head[: len(MAGIC)])


def read(file: File) -> Node:
    """Return the file's one array, or each of several under its position."""
    saves: list[Node] = []
    start = 0
    with open(file.path, "rb") as stream:
        while start < file.size:
            stream.seek(start)
            if not starts_as_npy(stream.read(len(MAGIC))):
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
    tree = Node()
    for position, saved in enumerate(saves):
        tree.make(str(position)).graft(saved)
    return tree


def parse(stream: IO[bytes], data: Bytes, size: int) -> tuple[Node, int]:
    """Return the array whose header `stream` is at, and the position at which it ends.

    `stream` and `data` are the same `size` bytes: the values are read from `data` later.
    An object array, which is how `np.save` keeps a dict, gives a tree of all that it holds.
    """
    shape, fortran_order, dtype = _read_header(stream, size)
    if dtype.hasobject:
        return _read_objects(stream, size)
    require_shape(shape)
    strides = fortran_strides(shape) if fortran_order else None
    array = Strided(data, stream.tell(), Element.of(dtype), shape, strides)
    end = array.offset + array.stored_bytes
    if end > size:
        raise truncated(end, size)
    return Node().add("", _content(array, dtype)), end


def _read_header(stream: IO[bytes], size: int) -> _Header:
    """Return the header that `stream`, of `size` bytes, is at, and leave it at the values."""
    start = stream.tell()
    lead = stream.read(LENGTH_OFFSET + 4)
    version = lead[MAJOR_VERSION]
    if version == b"\x01":
        text_offset = LENGTH_OFFSET + 2
        parse_header = npy_format.read_array_header_1_0
    else:
        text_offset = LENGTH_OFFSET + 4
        parse_header = npy_format.read_array_header_2_0
    length_field = lead[LENGTH_OFFSET:text_offset]
    text_length = int.from_bytes(length_field, "little")
    require_header(text_length, MAX_NPY_HEADER)
    end = start + text_offset + text_length
    if end > size:
        raise truncated(end, size)
    if not lead.startswith(MAGIC) or version not in (b"\x01", b"\x02", b"\x03"):
        raise SourceError("its .npy header is damaged, or of a version newer than 3.")

    stream.seek(start + text_offset)
    text = stream.read(text_length)
    # NumPy reads Python 2's long integers, but prints a remark on them.
    text = re.sub(rb"(?<=\d)L(?=[,)])", b" ", text)
    text = re.sub(rb"'[<|]f1'", b"'|V1'", text)  # as ml_dtypes saves float8_e5m2
    try:
        fields = parse_header(io.BytesIO(length_field + text), max_header_size=MAX_NPY_HEADER)
    except Exception as error:
        # NumPy passes on the errors of Python's own parser, of any type and not meant for users.
        shown = text.decode("latin1").strip()[:SHOWN_HEADER]
        raise SourceError(
            f"its .npy header is damaged: it reads {shown!r}. Copy or save it again."
        ) from error
    return _Header(*fields)


def _read_objects(stream: IO[bytes], size: int) -> tuple[Node, int]:
    """Return the tree of the pickle that `stream` is at, and where it ends. No code runs."""
    from kfac_cli.sources.formats.pickles import bare, inert, walk

    start = stream.tell()
    require_loadable(size - start)
    rest = io.BytesIO(stream.read())
    tree = walk.tree_of(inert.load(rest).value, bare.embedded_storage)
    if not tree.arrays:
        tree.add("", NotNumbers("an object array of settings or text"))
    return tree, start + rest.tell()


def _content(array: Strided, dtype: np.dtype[Any]) -> Content:
    """Return `array` if its `dtype` is of real numbers, and otherwise what stands for it."""
    if dtype.kind == "c":
        return complex_numbers(array.shape)
    if dtype == "V1":
        return Unreadable(UNTYPED_BYTE, array.shape)
    if not array.element.real:
        what = "text" if dtype.kind in "SU" else f"records of type {dtype}"
        return NotNumbers(what, partial(_fetch, array))
    return array


def _fetch(array: Strided) -> Array:
    """Return the text or the records in `array`. Empty strings take no bytes in the file."""
    if not array.stored_bytes:
        return np.zeros(array.shape, array.element.raw)
    return array.read()


def write(stream: IO[bytes], items: Iterable[tuple[str, LazyArray | NotNumbers]]) -> None:
    """Write the arrays of the (name, array) `items` one after another. A .npy keeps no names."""
    for _, array in items:
        write_array(stream, array)


def write_array(stream: IO[bytes], array: LazyArray | NotNumbers) -> None:
    """Write one .npy, a block at a time. 8-bit floats, which it cannot name, become float32."""
    if isinstance(array, NotNumbers):
        values = np.asarray(array.fetch() if array.fetch else None)
        if values.dtype.kind == "O":
            # HDF5's strings come as objects, which NumPy would have to pickle.
            values = np.array(values.tolist())
        npy_format.write_array(stream, values, allow_pickle=False)
        return
    dtype = "float32" if array.dtype in FLOAT8 else array.dtype
    type_code = "|V2" if dtype == BFLOAT16 else Element.named(dtype).raw.str
    header = {"descr": type_code, "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(stream, header)
    for box in row_boxes(array.shape):
        stream.write(encode(array.read(box), dtype))
