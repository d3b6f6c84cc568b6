"""Turns the inert records of NumPy's and JAX's rebuild functions into arrays and plain values."""

from typing import Any

import numpy as np

from kfac_cli.model.tree import Content, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import NARROW, Element, Encoded, unknown_type
from kfac_cli.sources.formats.objects import Plain
from kfac_cli.sources.formats.pickles.inert import Inert, as_bytes, name_of


def leaf(node: Inert) -> Content | Plain | None:
    """None for any other object, and for an object array, whose items are walked instead."""
    function, arguments = name_of(node), node.arguments
    if function == "scalar":
        return _scalar(*arguments)
    if function in ("_reconstruct_array", "reconstruct_device_array"):  # JAX wraps NumPy's record
        return _array(*arguments[2][1:])
    if function == "_reconstruct":
        return _array(*node.state[1:])
    if function == "_frombuffer":
        data, described, shape, order = arguments[:4]
        if order not in ("C", "F"):
            return Unreadable("its axes are stored out of order. Save np.ascontiguousarray of it.")
        return _array(shape, described, order == "F", data)
    if function == "_mareconstruct":
        return Unreadable("it is a masked array. Save array.filled().")
    return None


def items(node: Inert) -> list[Any] | None:
    """The objects in an object array."""
    held = node.state[4] if name_of(node) == "_reconstruct" and node.state else None
    return held if isinstance(held, list) else None


def _array(shape: tuple[int, ...], described: Inert, fortran: bool, data: Any) -> Content | None:
    if (element := _element(described)) is None:
        return Unreadable(unknown_type(name_of(described.arguments[0])), shape)
    if element.raw.kind == "c":
        return complex_numbers(shape)
    if not element.real:
        return None if element.raw.kind == "O" else NotNumbers("text or records")
    raw = np.frombuffer(as_bytes(data), element.raw)
    return Encoded(raw.reshape(shape, order="F" if fortran else "C"), element)


def _scalar(described: Inert, data: Any) -> Plain | None:
    element = _element(described)
    if element is None or not (element.real or element.raw.kind == "U") or not as_bytes(data):
        return None
    value: Plain = element.decode(np.frombuffer(as_bytes(data), element.raw))[0].item()
    return value


def _element(described: Inert) -> Element | None:
    code = described.arguments[0]
    if not isinstance(code, str):  # one of ml_dtypes' classes
        return Element.named(name_of(code)) if name_of(code) in NARROW else None
    dtype = np.dtype(code)
    return Element.of(dtype.newbyteorder(">") if described.state[1] == ">" else dtype)
