"""Flax's msgpack: nested maps, in which an array is an extension that holds its bytes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_loadable
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.sources.formats.binary.elements import (
    Element,
    Encoded,
    is_readable_type,
    unreadable_type,
)
from kfac_cli.sources.formats.binary.files import File, OtherFormatError
from kfac_cli.sources.formats.objects import Child, ObjectWalk, Plain

# Flax's codes for its extensions.
ARRAY = 1
COMPLEX_NUMBER = 2
SCALAR = 3
# An array too large for one extension is a map with this key, its shape and its flat chunks.
CHUNKED = "__msgpack_chunked_array__"


def read(file: File) -> Node:
    """Return the arrays and plain values in `file` by their keys. It is read whole."""
    try:
        import msgpack
    except ImportError:
        raise SourceError(
            "it is msgpack. To read it, install kfac-cli with the extra jax."
        ) from None
    require_loadable(file.size)
    with open(file.path, "rb") as stream:
        try:
            saved = msgpack.unpackb(stream.read(), strict_map_key=False)
        except ValueError as error:
            raise OtherFormatError("it starts as msgpack, but is truncated or damaged.") from error
    return ObjectWalk(_leaf, _children).tree(saved)


def _leaf(value: Any) -> Content | Plain | None:
    """Return the array or the number that `value` encodes, or None if it is neither."""
    import msgpack

    if isinstance(value, dict) and CHUNKED in value:
        return _chunked_array(value)
    if not isinstance(value, msgpack.ExtType) or value.code == COMPLEX_NUMBER:
        return None
    if value.code == ARRAY:
        return _array(value)
    if value.code == SCALAR:
        scalar = _array(value)
        return scalar.read().item() if isinstance(scalar, Encoded) else None
    return Unreadable(f"it is msgpack's extension {value.code}, which is not Flax's array.")


def _array(extension: Any) -> Encoded | Unreadable:
    """Return the array in an `extension`, which holds its shape, its type and its bytes."""
    import msgpack

    shape, dtype, data = msgpack.unpackb(extension.data)
    if not is_readable_type(dtype):
        return unreadable_type(dtype, tuple(shape))
    element = Element.named(dtype)
    return Encoded(np.frombuffer(data, element.raw).reshape(shape), element)


def _chunked_array(saved: dict[str, Any]) -> Encoded | Unreadable:
    """Return the array whose flat chunks the map `saved` holds."""
    chunks = []
    for extension in _as_list(saved["chunks"]):
        chunk = _array(extension)
        if isinstance(chunk, Unreadable):
            return chunk
        chunks.append(chunk)
    element = chunks[0].element
    flat = np.concatenate([chunk.raw for chunk in chunks])
    return Encoded(flat.reshape(_as_list(saved["shape"])), element)


def _as_list(by_position: dict[str, Any]) -> list[Any]:
    """Return the list that Flax saved as a map with the keys "0", "1" and so on."""
    return [by_position[str(position)] for position in range(len(by_position))]


def _children(value: Any) -> Iterable[Child]:
    """Return the items of a map or a list, each with its key."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list):
        return enumerate(value)
    return ()
