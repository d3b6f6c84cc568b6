"""Stored types, among them the narrow floats that NumPy lacks."""

from typing import Any, Literal, NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray

BFLOAT16 = "bfloat16"
FLOAT8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"
# By the unsigned type that holds their bits. Their values all fit float32.
NARROW = {BFLOAT16: "uint16"} | dict.fromkeys(FLOAT8, "uint8")
NATIVE = {"bool", "float16", "float32", "float64"}
NATIVE |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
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
        return cls(name, np.dtype(NARROW.get(name, name)).newbyteorder(order))

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "Element":
        # NumPy has no bfloat16, so ml_dtypes and JAX save it as two bytes of no type.
        if dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None:
            return cls.named(BFLOAT16)
        return cls(dtype.name, dtype)

    @property
    def real(self) -> bool:
        return self.raw.kind in "fiub"

    def decode(self, raw: Array) -> Array:
        if self.name == BFLOAT16:
            wide = raw.astype(np.uint32)
            wide <<= 16
            return wide.view(np.float32)
        if self.name in FLOAT8:
            return np.asarray(raw.view(_narrow_type(self.name)), np.float32)
        if self.name == "bool":
            return np.asarray(raw.view(np.uint8) != 0)
        return raw.astype(self.raw.newbyteorder("="), copy=False)


def encode(values: Array, name: str) -> bytes:
    """The little-endian, C-order bytes of `values`, rounded to nearest even in the type `name`."""
    if name in NARROW:
        values = values.astype(_narrow_type(name)).view(NARROW[name])
    return values.astype(Element.named(name).raw, copy=False).tobytes()


def unknown_type(name: str) -> str:
    return f"its type {name} is not one that kfac reads. Save it as float32."


def _narrow_type(name: str) -> Any:
    import ml_dtypes

    return getattr(ml_dtypes, name)


class Encoded(LazyArray):
    """An array whose stored bytes are in memory already, as those of a pickle are."""

    def __init__(self, raw: Array, element: Element) -> None:
        super().__init__(raw.shape, element.name)
        self.raw, self.element = raw, element

    def _read(self, box: Box) -> Array:
        return self.element.decode(np.asarray(self.raw[box]))
