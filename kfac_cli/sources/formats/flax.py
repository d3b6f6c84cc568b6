"""Flax's msgpack: nested maps, in which an array is an extension that holds its bytes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_loadable
from kfac_cli.model.tree import Content, Node, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import NARROW, NATIVE, Element, Encoded, unknown_type
from kfac_cli.sources.formats.binary.files import File, OtherFormatError
from kfac_cli.sources.formats.objects import ObjectWalk, Plain

ARRAY, SCALAR = 1, 3
# An array too large for one extension is a map with this key, its shape and its flat chunks.
CHUNKED = "__msgpack_chunked_array__"


def read(file: File) -> Node:
    try:
        import msgpack
    except ImportError:
        raise SourceError(
            "it is msgpack. To read it, install kfac-cli with the extra jax."
        ) from None

    def array(extension: Any) -> Encoded | Unreadable:
        shape, name, data = msgpack.unpackb(extension.data)
        if name not in NATIVE and name not in NARROW:
            shape = tuple(shape)
            return (
                complex_numbers(shape)
                if "complex" in name
                else Unreadable(unknown_type(name), shape)
            )
        element = Element.named(name)
        return Encoded(np.frombuffer(data, element.raw).reshape(shape), element)

    def leaf(node: Any) -> Content | Plain | None:
        if isinstance(node, dict) and CHUNKED in node:
            chunks: list[Any] = [array(node["chunks"][str(i)]) for i in range(len(node["chunks"]))]
            if isinstance(chunks[0], Unreadable):
                return chunks[0]
            shape = [node["shape"][str(i)] for i in range(len(node["shape"]))]
            return Encoded(
                np.concatenate([c.raw for c in chunks]).reshape(shape), chunks[0].element
            )
        if not isinstance(node, msgpack.ExtType):
            return None
        if node.code == SCALAR and isinstance(scalar := array(node), Encoded):
            return scalar.read().item()  # type: ignore[no-any-return]
        unknown = Unreadable(f"it is msgpack's extension {node.code}, which is not Flax's array.")
        return array(node) if node.code == ARRAY else None if node.code in (2, SCALAR) else unknown

    require_loadable(file.size)
    with open(file.path, "rb") as stream:
        try:
            saved = msgpack.unpackb(stream.read(), strict_map_key=False)
        except ValueError as error:
            raise OtherFormatError("it starts as msgpack, but is truncated or damaged.") from error
    return ObjectWalk(leaf, _children).tree(saved)


def _children(node: Any) -> Iterable[tuple[str | int, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node) if type(node) is list else ()
