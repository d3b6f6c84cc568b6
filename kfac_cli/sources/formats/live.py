"""Arrays and objects in the caller's memory. No framework is imported: one in use is loaded."""

import dataclasses
import enum
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.arrays import Array, Box, InMemory, LazyArray
from kfac_cli.model.store import Address, Handles, Store
from kfac_cli.model.tree import (
    COMPLEX,
    MEMORY,
    Content,
    NotNumbers,
    Origin,
    Unreadable,
    complex_numbers,
)
from kfac_cli.sources.formats.binary.elements import unknown_type
from kfac_cli.sources.formats.binary.files import reading
from kfac_cli.sources.formats.lists import written_out
from kfac_cli.sources.formats.objects import ObjectWalk, Plain

# NumPy lacks these, and their values all fit float32.
NARROW_FLOATS = "bfloat16", "float8"


def open_object(source: Any, label: str, handles: Handles) -> Store:
    store = Store(Address(label, ""), handles)
    with reading(label):
        array = None if isinstance(source, tuple) else written_out(source, 0)
        tree = ObjectWalk(_leaf, _children, _kind).tree(source if array is None else array)
    if not (tree.arrays or tree.children or isinstance(source, Mapping | list | tuple)):
        raise InvalidParameterError(
            "a source is a path, an array, a mapping or list of arrays, or an object with "
            f"state_dict(), not {type(source).__name__}."
        )
    store.lone = tree.content is not None
    if store.lone:
        store.tree.make("array").graft(tree)
    else:
        store.tree = tree
    store.tree["array" if store.lone else ""].file = Origin(label, MEMORY, objects=True)
    return store


def live_array(values: Any) -> Content | None:
    """`values` if it is an array of any framework. Nothing is copied until it is read."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(values, torch.Tensor):
        return _tensor(values.detach(), torch)
    if jax and isinstance(values, jax.Array):
        if jax.dtypes.issubdtype(values.dtype, jax.dtypes.prng_key):
            return NotNumbers("a random key")
        return _typed(values, _JaxArray)
    if isinstance(values, np.ma.MaskedArray):
        return Unreadable("it is a masked array. Give array.filled().", values.shape)
    if hasattr(type(values), "toarray"):
        return Unreadable("it is a sparse matrix. Give matrix.toarray().", values.shape)
    return _typed(np.asarray(values), _Borrowed) if hasattr(type(values), "__array__") else None


def _typed(values: Any, kind: type["_Borrowed"]) -> Content:
    if values.dtype.kind == "c":
        return complex_numbers(values.shape)
    if values.dtype.kind == "O":
        return Unreadable("it is an object array. Give its matrices in a list or a dict.")
    if values.dtype.kind in "fiub" or values.dtype.name.startswith(NARROW_FLOATS):
        return kind(values, values.dtype.name)
    if "float" in values.dtype.name:
        return Unreadable(unknown_type(values.dtype.name), values.shape)
    return NotNumbers(f"values of type {values.dtype}")


def _tensor(tensor: Any, torch: Any) -> Content:
    shape, name = None if tensor.is_nested else tuple(tensor.shape), str(tensor.dtype)[6:]
    if hasattr(tensor, "placements"):
        # Gathering it is a collective call, which would hang unless every rank made it.
        if any(p.is_partial() for p in tensor.placements) or tensor.to_local().shape != shape:
            return Unreadable("this rank holds a part of it. Give tensor.full_tensor().", shape)
        tensor = tensor.to_local()
    for fault, floats, reason in (
        (tensor.is_complex(), False, COMPLEX),
        (tensor.is_meta, False, "it is a meta tensor, which has no values."),
        (tensor.is_nested, True, "it is a nested tensor. Give tensor.unbind()."),
        (tensor.is_quantized, False, "it is a quantised tensor. Give tensor.dequantize()."),
        (tensor.layout != torch.strided, True, "it is a sparse tensor. Give tensor.to_dense()."),
    ):
        if fault:
            return Unreadable(reason, shape, floats=floats)
    return _Tensor(tensor, name)


class _Borrowed(LazyArray):
    """The caller's own array, of which only the box that is asked for is copied to the host."""

    def __init__(self, values: Any, dtype: str) -> None:
        super().__init__(values.shape, dtype)
        self.values, self.widened = values, dtype.startswith(NARROW_FLOATS)

    def _read(self, box: Box) -> Array:
        with reading(self.label):
            block = self._fetch(box)
        return block.astype("f4" if self.widened else block.dtype.newbyteorder("="), copy=False)

    def _fetch(self, box: Box) -> Array:
        return np.asarray(self.values[box])

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker on a cluster gets the values, and needs no framework.
        return InMemory, (self.read(), self.label), {"dtype": self.dtype}


class _Tensor(_Borrowed):
    def _fetch(self, box: Box) -> Array:
        block = self.values[box].cpu()
        return np.asarray((block.float() if self.widened else block).numpy(force=True))


class _JaxArray(_Borrowed):
    def _fetch(self, box: Box) -> Array:
        # An array keeps the host copy that is made of it, so that is made of a passing one.
        return np.asarray(self.values[box].copy())


def _leaf(value: Any) -> Content | Plain | None:
    if isinstance(value, np.generic):
        return item if isinstance(item := value.item(), Plain) else None
    if isinstance(value, enum.Enum):
        return _key(value, 0)
    # A matrix that is typed in may well be of whole numbers, which a saved list seldom is.
    if isinstance(value, list) and value and isinstance(value[0], list):
        typed_in = written_out(value, 2)
        if typed_in is not None:
            return live_array(typed_in)
    return live_array(value)


def _kind(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _children(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, type | ModuleType | FunctionType | MethodType):
        return ()
    if callable(getattr(type(value), "state_dict", None)):
        return [("", value.state_dict())]
    if isinstance(value, Mapping):
        return [(_key(key, i), child) for i, (key, child) in enumerate(value.items())]
    if isinstance(value, list | tuple | set | frozenset):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())


def _key(key: Any, position: int) -> str:
    """As the key would be named if it were saved and read."""
    if isinstance(key, enum.Enum):
        return key.value if isinstance(key.value, str) else key.name
    if isinstance(key, tuple):
        return ".".join(_key(part, position) for part in key)
    return str(key) if isinstance(key, Plain | np.generic | bytes | None) else str(position)
