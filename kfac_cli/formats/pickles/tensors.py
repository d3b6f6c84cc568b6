"""Turns the inert records of PyTorch's and NumPy's rebuild functions into lazy arrays."""

from typing import Any

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.formats.binary.archive import ZipMember
from kfac_cli.formats.binary.files import truncated
from kfac_cli.formats.binary.strided import Element, Strided, require_shape
from kfac_cli.formats.numpy.npy import OBJECTS
from kfac_cli.formats.pickles.inert import Inert
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.tree import COMPLEX, Content, NotNumbers, Unreadable
from kfac_cli.model.views import Divided

STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
READABLE = {*STORAGES.values(), "uint16", "uint32", "uint64"}
DENSE = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"
WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)
REFUSED = {
    "_rebuild_sparse_tensor": "it is a sparse tensor. Save tensor.to_dense().",
    "_rebuild_qtensor": "it is a quantised tensor. Save tensor.dequantize().",
    "_rebuild_nested_tensor": "it is a nested tensor. Save its parts, from tensor.unbind().",
    "_rebuild_meta_tensor_no_storage": "it is a meta tensor, which has no values.",
    "_rebuild_wrapper_subclass": (
        "it is a tensor subclass, such as a DTensor, that may hold only a part of its values. "
        "Save tensor.full_tensor() or a plain tensor."
    ),
}


class Tensors:
    """The tensors of one checkpoint, whose zip `records` are keyed by their inner names."""

    def __init__(self, records: dict[str, ZipMember]) -> None:
        self.records = records
        marker = records.get("byteorder")
        self.big_endian = marker and marker.size == 3 and marker.read() == b"big"

    def leaf(self, node: Any) -> Content | float | None:
        """The array or the number that `node` stands for, or None if it is some other object."""
        origin = node.origin if isinstance(node, Inert) else ""
        if origin.endswith("multiarray.scalar"):
            dtype = _numpy_dtype(node.arguments[0])
            number = dtype.kind in "fiub"
            return np.frombuffer(_bytes(node.arguments[1]), dtype)[0].item() if number else None
        if origin.startswith("numpy."):
            return _numpy_array(node)
        return self._rebuilt(_name(node), node.arguments) if origin.startswith("torch.") else None

    def _rebuilt(self, function: str, arguments: tuple[Any, ...]) -> Content | float | None:
        if function in DENSE:
            return self._dense(function, arguments)
        if function in WRAPPERS:
            return self.leaf(arguments[0])
        if function in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            return self._rebuilt(_name(arguments[0]), arguments[2])
        if function.startswith("_rebuild"):
            reason = f"it is a kind of tensor ({function}) that kfac does not know."
            return Unreadable(REFUSED.get(function, reason))
        return None

    def _dense(self, function: str, arguments: tuple[Any, ...]) -> Content:
        storage, offset, shape, strides = arguments[:4]
        _, storage_type, key = storage.key[:3]
        explicit = function == "_rebuild_tensor_v3"
        name = _name(arguments[6] if explicit else storage_type)
        dtype = STORAGES.get(name, name)
        if dtype not in READABLE:
            reason = f"its type {dtype} is not one that kfac reads. Save it as float32."
            return Unreadable(COMPLEX if "complex" in dtype.lower() else reason, shape)
        require_shape([offset])
        require_shape(strides)
        record = self.records.get(f"data/{key}")
        if record is None:
            raise SourceError(f"its storage, data/{key}, is missing from the checkpoint.")
        element = Element.named(dtype, ">" if self.big_endian else "<")
        array = Strided(record, offset * element.raw.itemsize, element, shape, strides)
        if array.size and array.offset + array.stored_bytes > record.size:
            raise truncated(array.offset + array.stored_bytes, record.size)
        # PyTorch can negate a view lazily, and then saves only a flag.
        flags = arguments[7 if explicit else 6 :]
        return Divided(array, -1.0) if flags and flags[0] and flags[0].get("neg") else array


def _name(node: Any) -> str:
    return str(node.origin).rpartition(".")[2]


def _numpy_array(node: Inert) -> Content | None:
    if _name(node) == "_reconstruct":
        _, shape, described, fortran, data = node.state
    elif _name(node) == "_frombuffer":
        data, described, shape, order = node.arguments[:4]
        fortran = order == "F"
        if order not in ("C", "F"):
            return Unreadable("its axes are stored out of order. Save np.ascontiguousarray of it.")
    elif _name(node) == "_mareconstruct":
        return Unreadable("it is a masked array. Save array.filled().")
    else:
        return None
    dtype = _numpy_dtype(described)
    if dtype.kind in "cO":
        return Unreadable(COMPLEX, shape) if dtype.kind == "c" else Unreadable(OBJECTS)
    if dtype.kind not in "fiub":
        return NotNumbers("text or records")
    values = np.frombuffer(_bytes(data), dtype).reshape(shape, order="F" if fortran else "C")
    return InMemory(Element(dtype.name, dtype).decode(values))


def _numpy_dtype(node: Inert) -> np.dtype[Any]:
    dtype = np.dtype(str(node.arguments[0]))
    return dtype.newbyteorder(">") if node.state[1] == ">" else dtype


def _bytes(data: Any) -> bytes:
    """Protocol 2, which `torch.save` uses, writes bytes as a call that encodes a string."""
    if isinstance(data, Inert):
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))
