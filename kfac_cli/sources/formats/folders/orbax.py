"""Orbax: `_METADATA` lists a tree's leaves, each a zarr array that tensorstore reads."""

import json
import math
import os
from typing import Any

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_backed, require_count, require_header, require_loadable
from kfac_cli.model.arrays import Array, Box, LazyArray
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Content, Node, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import NARROW, NATIVE, unknown_type
from kfac_cli.sources.formats.binary.files import File, cause, reading
from kfac_cli.sources.formats.binary.strided import require_shape

METADATA = "_METADATA"
# tensorstore tries again for ever on some damaged files.
SECONDS = 20


def read(folder: str, handles: Handles) -> Node:
    try:
        import tensorstore  # noqa: F401
    except ImportError:
        raise SourceError(
            "it is from Orbax. To read it, install kfac-cli with the extra jax."
        ) from None
    index, tree = File.at(os.path.join(folder, METADATA)), Node()
    require_header(index.size)
    with open(index.path, "rb") as stream:
        metadata = json.load(stream)
    require_count(len(metadata["tree_metadata"]))
    files = (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
    stored = sum(map(os.path.getsize, files))
    for leaf in metadata["tree_metadata"].values():
        keys, value = [str(key["key"]) for key in leaf["key_metadata"]], leaf["value_metadata"]
        node = tree.make("/".join(keys))
        if value.get("skip_deserialize") or value["value_type"] == "string":
            continue
        try:
            spec = _spec(os.path.dirname(index.path), ".".join(keys), metadata)
            node.add("", _array(handles, index, spec, stored))
        except Exception as error:
            node.add("", Unreadable(cause(error)))
    return tree


def _spec(folder: str, name: str, metadata: dict[str, Any]) -> str:
    base = {"driver": "file", "path": f"{folder}/"}
    packed = metadata.get("use_ocdbt", os.path.exists(os.path.join(folder, "manifest.ocdbt")))
    store = {"driver": "ocdbt", "base": base, "path": name}
    return json.dumps(
        {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store if packed else {"driver": "file", "path": f"{folder}/{name}/"},
            # Otherwise a chunk that is lost would read as zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
    )


def _open(spec: str) -> Any:
    import tensorstore

    return tensorstore.open(json.loads(spec), read=True, write=False).result(SECONDS)


def _array(handles: Handles, index: File, spec: str, stored: int) -> Content:
    opened = _open(spec)
    name, shape = opened.dtype.name, tuple(opened.shape)
    if name not in NATIVE and name not in NARROW:
        return (
            complex_numbers(shape) if "complex" in name else Unreadable(unknown_type(name), shape)
        )
    require_shape(shape)
    width, chunk = opened.dtype.numpy_dtype.itemsize, opened.chunk_layout.read_chunk.shape or ()
    require_backed(math.prod(shape) * width, stored)
    require_loadable(math.prod(chunk) * width)
    return _Zarr(handles, index, spec, shape, name, chunk)


class _Zarr(LazyArray):
    """Orbax often makes a whole array one chunk, so the last chunks that were unpacked are kept."""

    concurrent = False

    def __init__(
        self, handles: Handles, index: File, spec: str, shape: Any, dtype: str, chunk: Any
    ) -> None:
        super().__init__(shape, dtype)
        self.handles, self.index, self.spec, self.chunk = handles, index, spec, tuple(chunk)

    def _read(self, box: Box) -> Array:
        ends = [
            (s.start - s.start % c, min(n, s.stop + -s.stop % c))
            for s, c, n in zip(box, self.chunk, self.shape, strict=True)
        ]
        with reading(self.label), self.index.open():
            chunks = self.handles.get(_chunks, self.spec, tuple(ends), keep=2)
        inner = [slice(s.start - low, s.stop - low) for s, (low, _) in zip(box, ends, strict=True)]
        block = np.asarray(chunks[tuple(inner)])
        return block.astype(np.float32) if self.dtype in NARROW else block


def _chunks(spec: str, ends: tuple[tuple[int, int], ...]) -> Array:
    return np.asarray(_open(spec)[tuple(slice(*pair) for pair in ends)].read().result())
