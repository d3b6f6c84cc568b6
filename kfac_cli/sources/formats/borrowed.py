"""Arrays of NumPy, PyTorch or JAX in the caller's memory, as lazy arrays.

No framework is imported here. The caller has loaded it, and its module is passed in.
"""

from typing import Any

import numpy as np

from kfac_cli.model.arrays import Array, Box, InMemory, LazyArray
from kfac_cli.model.tree import Content, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import REAL_KINDS, unknown_type
from kfac_cli.sources.formats.binary.files import reading

# How the names start of the floats that NumPy lacks. Their values all fit float32.
NARROW_FLOATS = "bfloat16", "float8"


def from_numpy(array: Array) -> Content:
    """Return a NumPy array of real numbers as a lazy array, and what stands for any other."""
    return _wrap_if_real(array, _Borrowed)


def from_jax(array: Any, jax: Any) -> Content:
    """Return a JAX array of real numbers as a lazy array, and what stands for any other."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return NotNumbers("a random key")
    return _wrap_if_real(array, _JaxArray)


def _wrap_if_real(values: Any, wrapper: type["_Borrowed"]) -> Content:
    """Return a NumPy or JAX array in `wrapper`, or what stands for it if its type is not read."""
    dtype = values.dtype
    if dtype.kind == "c":
        return complex_numbers(values.shape)
    if dtype.kind == "O":
        return Unreadable("it is an object array. Give its matrices in a list or a dict.")
    if dtype.kind in REAL_KINDS or dtype.name.startswith(NARROW_FLOATS):
        return wrapper(values, dtype.name)
    if "float" in dtype.name:
        return Unreadable(unknown_type(dtype.name), values.shape)
    return NotNumbers(f"values of type {dtype}")


def from_torch(tensor: Any, torch: Any) -> Content:
    """Return a dense, real PyTorch tensor as a lazy array, and why any other cannot be read."""
    shape = None if tensor.is_nested else tuple(tensor.shape)
    if hasattr(tensor, "placements"):  # a DTensor
        # Gathering it is a collective call, which would hang unless every rank made it.
        is_partial_sum = any(placement.is_partial() for placement in tensor.placements)
        if is_partial_sum or tensor.to_local().shape != shape:
            return Unreadable("this rank holds a part of it. Give tensor.full_tensor().", shape)
        tensor = tensor.to_local()
    if tensor.is_complex():
        return complex_numbers(shape)
    if tensor.is_meta:
        return Unreadable("it is a meta tensor, which has no values.", shape, floats=False)
    if tensor.is_nested:
        return Unreadable("it is a nested tensor. Give tensor.unbind().", shape)
    if tensor.is_quantized:
        return Unreadable(
            "it is a quantised tensor. Give tensor.dequantize().", shape, floats=False
        )
    if tensor.layout != torch.strided:
        return Unreadable("it is a sparse tensor. Give tensor.to_dense().", shape)
    return _Tensor(tensor, str(tensor.dtype).removeprefix("torch."))


class _Borrowed(LazyArray):
    """The caller's own array, of which only the box that is asked for is copied to the host."""

    def __init__(self, values: Any, dtype: str) -> None:
        super().__init__(values.shape, dtype)
        self.values = values
        self.is_narrow = dtype.startswith(NARROW_FLOATS)

    def _read(self, box: Box) -> Array:
        with reading(self.label):
            block = self._fetch(box)
        dtype = np.float32 if self.is_narrow else block.dtype.newbyteorder("=")
        return block.astype(dtype, copy=False)

    def _fetch(self, box: Box) -> Array:
        """Return the values in `box` as a NumPy array on the host."""
        return np.asarray(self.values[box])

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker on a cluster gets the values, and needs no framework.
        return InMemory, (self.read(), self.label), {"dtype": self.dtype}


class _Tensor(_Borrowed):
    """A PyTorch tensor on any device."""

    def _fetch(self, box: Box) -> Array:
        block = self.values[box].cpu()
        if self.is_narrow:
            block = block.float()
        return np.asarray(block.numpy(force=True))


class _JaxArray(_Borrowed):
    """A JAX array on any device."""

    def _fetch(self, box: Box) -> Array:
        # JAX caches an array's host copy for as long as the array lives. So fetch a temporary one.
        return np.asarray(self.values[box].copy())
