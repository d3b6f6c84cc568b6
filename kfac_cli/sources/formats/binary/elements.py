"""Stored types, among them the narrow floats that NumPy lacks."""

from typing import Any, Literal, NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray, Shape
from kfac_cli.model.tree import Unreadable, complex_numbers

BFLOAT16 = "bfloat16"
FLOAT8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"
# The floats that NumPy lacks, each with the unsigned type that holds its bits. All fit float32.
NARROW = {BFLOAT16: "uint16"} | dict.fromkeys(FLOAT8, "uint8")
# The real types that NumPy has.
NATIVE = (
    {"bool", "float16", "float32", "float64"}
    | {"int8", "int16", "int32", "int64"}
    | {"uint8", "uint16", "uint32", "uint64"}
)
# The `dtype.kind` of floats, signed and unsigned integers, and booleans.
REAL_KINDS = "fiub"
UNTYPED_BYTE = (
    "it holds bytes of no type, which is how 8-bit floats are saved there, so their kind is not "
    "known. Save it as float32, or in safetensors."
)


class Element(NamedTuple):
    """A stored type: its name, and the NumPy type that has its bytes."""

    name: str
    raw: np.dtype[Any]

    @classmethod
    def named(cls, name: str, order: Literal["<", ">"] = "<") -> "Element":
        """Return the type `name` of NATIVE or NARROW, stored in the byte order `order`."""
        return cls(name, np.dtype(NARROW.get(name, name)).newbyteorder(order))

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "Element":
        """Return the type that NumPy's `dtype` stands for in a file."""
        # NumPy has no bfloat16, so ml_dtypes and JAX save it as two bytes of no type.
        if dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None:
            return cls.named(BFLOAT16)
        return cls(dtype.name, dtype)

    @property
    def real(self) -> bool:
        """Return whether it holds real numbers: floats, integers or booleans."""
        return self.raw.kind in REAL_KINDS

    def decode(self, raw: Array) -> Array:
        """Return the stored entries `raw` in native byte order, and narrow floats as float32."""
        if self.name == BFLOAT16:
            # A bfloat16 is the upper half of a float32.
            wide = raw.astype(np.uint32)
            wide <<= 16
            return wide.view(np.float32)
        if self.name in FLOAT8:
            return np.asarray(raw.view(_narrow_type(self.name)), np.float32)
        if self.name == "bool":
            return np.asarray(raw.view(np.uint8) != 0)
        return raw.astype(self.raw.newbyteorder("="), copy=False)


def encode(values: Array, name: str) -> bytes:
    """Return the little-endian, C-order bytes of `values` in the type `name`.

    Floats are rounded to the nearest, with ties to even.
    """
    if name in NARROW:
        values = values.astype(_narrow_type(name)).view(NARROW[name])
    return values.astype(Element.named(name).raw, copy=False).tobytes()


def is_readable_type(name: str) -> bool:
    """Return whether kfac reads arrays of the type `name`, such as "bfloat16"."""
    return name in NATIVE or name in NARROW


def unreadable_type(name: str, shape: Shape) -> Unreadable:
    """Return what stands in the tree for an array of a type `name` that kfac does not read."""
    if "complex" in name.lower():
        return complex_numbers(shape)
    return Unreadable(unknown_type(name), shape)


def unknown_type(name: str) -> str:
    """Return the sentence that refuses an array of the type `name`."""
    return f"its type {name} is not one that kfac reads. Save it as float32."


def _narrow_type(name: str) -> Any:
    import ml_dtypes

    return getattr(ml_dtypes, name)


class Encoded(LazyArray):
    """An array whose stored bytes are in memory already, as those of a pickle are."""

    def __init__(self, raw: Array, element: Element) -> None:
        super().__init__(raw.shape, element.name)
        self.raw = raw
        self.element = element

    def _read(self, box: Box) -> Array:
        return self.element.decode(np.asarray(self.raw[box]))
