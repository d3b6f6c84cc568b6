"""Turns the inert records of PyTorch's rebuild functions into lazy arrays."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from kfac_cli.limits import require_backed
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import Content, Unreadable, complex_numbers
from kfac_cli.model.views import Divided
from kfac_cli.sources.formats.binary.elements import NARROW, NATIVE, Element, Encoded, unknown_type
from kfac_cli.sources.formats.binary.files import truncated
from kfac_cli.sources.formats.binary.strided import Bytes, Strided, require_shape, span
from kfac_cli.sources.formats.pickles.inert import Inert, name_of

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
DENSE = "_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"
WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
)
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


class Storage(NamedTuple):
    """The `size` bytes from `start` of a file or of memory, which tensors are views of."""

    dtype: str
    data: Bytes | bytes
    start: int
    size: int
    order: Literal["<", ">"] = "<"

    def view(self, offset: int, shape: Any, strides: Any) -> Content:
        if "complex" in self.dtype.lower():
            return complex_numbers(shape)
        if self.dtype not in NATIVE and self.dtype not in NARROW:
            return Unreadable(unknown_type(self.dtype), shape)
        for numbers in ([offset], shape, strides):
            require_shape(numbers)
        element = Element.named(self.dtype, self.order)
        width, length = element.raw.itemsize, span(shape, strides)
        if length and (offset + length) * width > self.size:
            raise truncated((offset + length) * width, self.size)
        start = self.start + offset * width * bool(length)
        if not isinstance(self.data, bytes):
            return Strided(self.data, start, element, shape, strides)
        raw = np.ndarray(shape, element.raw, self.data, start, [s * width for s in strides])
        require_backed(raw.nbytes, length * width)
        return Encoded(raw, element)

    def whole(self) -> Content:
        width = Element.named(self.dtype).raw.itemsize
        return self.view(0, (self.size // width,), (1,))


def storage_type(named: Any) -> str:
    return STORAGES.get(name_of(named), name_of(named))


class Tensors(NamedTuple):
    storage: Callable[[Any], Storage]  # of what a pickle holds in a storage's place
    inner: Callable[[Any], Any]  # the array that a wrapped record stands for

    def rebuilt(self, function: str, arguments: tuple[Any, ...]) -> Content | None:
        """None if `function` makes no tensor."""
        if function in DENSE:
            return self._dense(function, arguments)
        if function in WRAPPERS:
            return self._inner(arguments[0])
        if function in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            if name_of(arguments[1]) == "DTensor":
                return self._distributed(tuple(arguments[2][2]), arguments[3])
            return self.rebuilt(name_of(arguments[0]), arguments[2])
        if function.startswith("_rebuild"):
            reason = f"it is a kind of tensor ({function}) that kfac does not know."
            return REFUSED.get(function, Unreadable(reason))
        return None

    def _inner(self, node: Any) -> Content:
        found: Content | None = self.inner(node)
        return found or Unreadable("it wraps something that is no tensor. Save it again.")

    def _dense(self, function: str, arguments: tuple[Any, ...]) -> Content:
        storage, explicit = self.storage(arguments[0]), function == "_rebuild_tensor_v3"
        storage = storage._replace(dtype=name_of(arguments[6])) if explicit else storage
        array = storage.view(*arguments[1:4])
        # PyTorch can negate a view lazily, and then saves only a flag.
        flags = arguments[7 if explicit else 6 :]
        negated = flags and flags[0] and flags[0].get("neg")
        return Divided(array, -1.0) if negated and isinstance(array, LazyArray) else array

    def _distributed(self, shape: tuple[int, ...], state: Any) -> Content:
        state = state[1] if isinstance(state, tuple) else state
        local, placements = self._inner(state["_local_tensor"]), state["_spec"].state["placements"]
        summed = any(isinstance(p, Inert) and "Partial" in name_of(p) for p in placements)
        if isinstance(local, LazyArray) and (summed or local.shape != shape):
            return Unreadable(
                "it is a DTensor of which this file holds only a part. Save tensor.full_tensor(), "
                "or use torch.distributed.checkpoint.",
                shape,
            )
        return local
