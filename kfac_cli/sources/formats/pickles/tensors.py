"""Turns the inert records of PyTorch's rebuild functions into lazy arrays."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from kfac_cli.limits import require_backed
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import Content, Unreadable
from kfac_cli.model.views import Divided
from kfac_cli.sources.formats.binary.elements import (
    Element,
    Encoded,
    is_readable_type,
    unreadable_type,
)
from kfac_cli.sources.formats.binary.files import truncated
from kfac_cli.sources.formats.binary.strided import Bytes, Strided, require_shape, span
from kfac_cli.sources.formats.pickles.inert import Inert, Reference, name_of

# PyTorch's storage classes, with the type of their elements.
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
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
# The functions that make an ordinary tensor from a storage.
DENSE = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"
# The functions whose first argument is the tensor that holds the values.
WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)
# The functions that make a tensor which kfac does not read.
REFUSED = {
    "_rebuild_sparse_tensor": Unreadable("it is a sparse tensor. Save tensor.to_dense()."),
    "_rebuild_nested_tensor": Unreadable("it is a nested tensor. Save tensor.unbind()."),
    "_rebuild_qtensor": Unreadable(
        "it is a quantised tensor. Save tensor.dequantize().", floats=False
    ),
    "_rebuild_meta_tensor_no_storage": Unreadable(
        "it is a meta tensor, which has no values.", floats=False
    ),
    "_rebuild_wrapper_subclass": Unreadable(
        "it is a tensor subclass whose values kfac cannot decode. Save a plain tensor."
    ),
}


class StorageId(NamedTuple):
    """How a pickle refers to a storage that is kept outside it."""

    storage_class: Any
    key: str
    elements: int

    @classmethod
    def of(cls, reference: Reference) -> "StorageId":
        """Return the fields of the persistent id that PyTorch wrote."""
        _tag, storage_class, key, _device, elements, *_ = reference.key
        return cls(storage_class, key, elements)


class Storage(NamedTuple):
    """The `size` bytes from `start` of a file or of memory, which tensors are views of."""

    dtype: str
    data: Bytes | bytes
    start: int
    size: int
    order: Literal["<", ">"] = "<"

    def view(self, offset: int, shape: Any, strides: Any) -> Content:
        """Return the tensor of `shape` in this storage. `offset` and `strides` are in elements."""
        if not is_readable_type(self.dtype):
            return unreadable_type(self.dtype, shape)
        for numbers in ([offset], shape, strides):
            require_shape(numbers)
        element = Element.named(self.dtype, self.order)
        itemsize = element.raw.itemsize
        spanned_bytes = span(shape, strides) * itemsize
        # An empty tensor's offset may lie past the end of its storage.
        skipped_bytes = offset * itemsize if spanned_bytes else 0
        if skipped_bytes + spanned_bytes > self.size:
            raise truncated(skipped_bytes + spanned_bytes, self.size)
        start = self.start + skipped_bytes
        if not isinstance(self.data, bytes):
            return Strided(self.data, start, element, shape, strides)
        byte_strides = [stride * itemsize for stride in strides]
        raw = np.ndarray(shape, element.raw, self.data, start, byte_strides)
        require_backed(raw.nbytes, spanned_bytes)
        return Encoded(raw, element)

    def whole(self) -> Content:
        """Return all of the storage as a vector."""
        itemsize = Element.named(self.dtype).raw.itemsize
        return self.view(0, (self.size // itemsize,), (1,))


def storage_type(storage_class: Any) -> str:
    """Return the type of a pickled storage class's elements, or its own name if it is unknown."""
    name = name_of(storage_class)
    return STORAGES.get(name, name)


class Tensors(NamedTuple):
    """Rebuilds the tensors of one pickle."""

    storage: Callable[[Any], Storage]  # returns the storage that a record stands for
    inner: Callable[[Any], Any]  # returns the array that a record stands for, or None

    def rebuilt(self, function: str, arguments: tuple[Any, ...]) -> Content | None:
        """Return the tensor that PyTorch's `function(*arguments)` would make, or None if none."""
        if function in DENSE:
            return self._dense(function, arguments)
        if function in WRAPPERS:
            return self._unwrapped(arguments[0])
        if function in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            inner_function, subclass, inner_arguments, state = arguments
            if name_of(subclass) == "DTensor":
                _subclass, _dtype, shape, *_ = inner_arguments
                return self._distributed(tuple(shape), state)
            return self.rebuilt(name_of(inner_function), inner_arguments)
        if function in REFUSED:
            return REFUSED[function]
        if function.startswith("_rebuild"):
            return Unreadable(f"it is a kind of tensor ({function}) that kfac does not know.")
        return None

    def _unwrapped(self, record: Any) -> Content:
        """Return the tensor `record` that a parameter or a subclass wraps."""
        tensor: Content | None = self.inner(record)
        return tensor or Unreadable("it wraps something that is no tensor. Save it again.")

    def _dense(self, function: str, arguments: tuple[Any, ...]) -> Content:
        """Return the tensor that one of the functions of DENSE would make."""
        storage_record, offset, shape, strides, *optional = arguments
        storage = self.storage(storage_record)
        if function == "_rebuild_tensor_v3":
            _requires_grad, _hooks, dtype, *metadata = optional
            storage = storage._replace(dtype=name_of(dtype))
        else:
            metadata = optional[2:]  # after requires_grad and the hooks
        array = storage.view(offset, shape, strides)
        # PyTorch can negate a view lazily, and then saves only a flag.
        flags = metadata[0] if metadata else None
        if flags and flags.get("neg") and isinstance(array, LazyArray):
            return Divided(array, -1.0)
        return array

    def _distributed(self, shape: tuple[int, ...], state: Any) -> Content:
        """Return the values of a DTensor of `shape`, if the rank that saved it had them all."""
        if isinstance(state, tuple):
            _attributes, state = state  # its fields are slots, which come second
        local = self._unwrapped(state["_local_tensor"])
        placements = state["_spec"].state["placements"]
        is_partial_sum = any(
            isinstance(placement, Inert) and "Partial" in name_of(placement)
            for placement in placements
        )
        if isinstance(local, LazyArray) and (is_partial_sum or local.shape != shape):
            return Unreadable(
                "it is a DTensor of which this file holds only a part. Save tensor.full_tensor(), "
                "or use torch.distributed.checkpoint.",
                shape,
            )
        return local
