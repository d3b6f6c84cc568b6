"""Turns the inert records of NumPy's and JAX's rebuild functions into arrays and plain values."""

from typing import Any, NamedTuple

import numpy as np

from kfac_cli.model.tree import Content, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import NARROW, Element, Encoded, unknown_type
from kfac_cli.sources.formats.objects import Plain
from kfac_cli.sources.formats.pickles.inert import Inert, as_bytes, name_of


class _ArrayState(NamedTuple):
    """The state that NumPy pickles for an array."""

    version: int
    shape: tuple[int, ...]
    dtype: Inert
    fortran_order: bool
    data: Any  # its bytes, or the list of an object array's items


class ObjectArray(NamedTuple):
    """A NumPy array of Python objects."""

    shape: tuple[int, ...]
    items: list[Any]  # flat, in C order


def rebuilt(record: Inert) -> Content | Plain | None:
    """Return the array or the scalar that a `record` of NumPy's or JAX's stands for.

    Return None for any other object, and for an object array, whose items are walked instead.
    """
    function = name_of(record)
    if function == "scalar":
        return _scalar(*record.arguments)
    if function in ("_reconstruct_array", "reconstruct_device_array"):
        # JAX passes on NumPy's function, its arguments and its state.
        _, _, state, *_ = record.arguments
        return _array(_ArrayState(*state))
    if function == "_reconstruct":
        return _array(_ArrayState(*record.state))
    if function == "_frombuffer":
        data, dtype, shape, order, *_ = record.arguments
        if order not in ("C", "F"):
            return Unreadable("its axes are stored out of order. Save np.ascontiguousarray of it.")
        return _array(_ArrayState(1, shape, dtype, order == "F", data))
    if function == "_mareconstruct":
        return Unreadable("it is a masked array. Save array.filled().")
    return None


def object_array(record: Inert) -> ObjectArray | None:
    """Return the shape and the items of `record` if it is an object array, and else None."""
    if not _is_numpy_call(record, "_reconstruct") or not record.state:
        return None
    state = _ArrayState(*record.state)
    return ObjectArray(state.shape, state.data) if isinstance(state.data, list) else None


def unwrap_scalar(value: Any) -> Any:
    """Return the plain value of a pickled NumPy scalar. Return anything else as it is."""
    return rebuilt(value) if _is_numpy_call(value, "scalar") else value


def _is_numpy_call(value: Any, function: str) -> bool:
    """Return whether `value` records a call of NumPy's `function`."""
    if not isinstance(value, Inert):
        return False
    return value.origin.startswith("numpy.") and name_of(value) == function


def _array(state: _ArrayState) -> Content | None:
    """Return the array that `state` describes, or None if it holds objects."""
    element = _element(state.dtype)
    if element is None:
        return Unreadable(unknown_type(name_of(state.dtype.arguments[0])), state.shape)
    if element.raw.kind == "c":
        return complex_numbers(state.shape)
    if element.raw.kind == "O":
        return None
    if not element.real:
        return NotNumbers("text or records")
    flat = np.frombuffer(as_bytes(state.data), element.raw)
    return Encoded(flat.reshape(state.shape, order="F" if state.fortran_order else "C"), element)


def _scalar(dtype: Inert, data: Any) -> Plain | None:
    """Return the number or the string in the bytes `data`, or None if they hold neither."""
    element = _element(dtype)
    if element is None:
        return None
    is_plain = element.real or element.raw.kind == "U"
    if not is_plain or not as_bytes(data):
        return None
    raw = np.frombuffer(as_bytes(data), element.raw)
    value: Plain = element.decode(raw)[0].item()
    return value


def _element(dtype: Inert) -> Element | None:
    """Return the stored type that a pickled `dtype` stands for, or None if it is unknown."""
    code = dtype.arguments[0]
    if not isinstance(code, str):  # one of ml_dtypes' classes
        name = name_of(code)
        return Element.named(name) if name in NARROW else None
    stored = np.dtype(code)
    _version, byte_order, *_ = dtype.state
    if byte_order == ">":
        stored = stored.newbyteorder(">")
    return Element.of(stored)
