"""Orbax: `_METADATA` lists a tree's leaves, each a zarr array that tensorstore reads."""

import json
import math
import os
from typing import Any

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_backed, require_count, require_header, require_loadable
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, relative
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.sources.formats.binary.elements import NARROW, is_readable_type, unreadable_type
from kfac_cli.sources.formats.binary.files import File, cause, reading
from kfac_cli.sources.formats.binary.strided import require_shape

METADATA = "_METADATA"
# tensorstore tries again for ever on some damaged files.
OPEN_TIMEOUT_SECONDS = 20
# Enough for two arrays that are read side by side.
KEPT_REGIONS = 2


def read(folder: str, handles: Handles) -> Node:
    """Return the arrays of the Orbax checkpoint `folder`, by their keys in the saved tree."""
    require_tensorstore("Orbax")
    index = File.at(os.path.join(folder, METADATA))
    require_header(index.size)
    with open(index.path, "rb") as stream:
        metadata = json.load(stream)
    leaves = metadata["tree_metadata"]
    require_count(len(leaves))
    stored_bytes = bytes_under(folder)
    tree = Node()
    for leaf in leaves.values():
        keys = [str(key["key"]) for key in leaf["key_metadata"]]
        node = tree.make("/".join(keys))
        description = leaf["value_metadata"]
        if description.get("skip_deserialize") or description["value_type"] == "string":
            continue
        try:
            spec = array_spec(os.path.dirname(index.path), ".".join(keys), metadata)
            node.add("", zarr_array(handles, index, spec, stored_bytes))
        except Exception as error:
            node.add("", Unreadable(cause(error)))
    return tree


def require_tensorstore(library: str) -> None:
    """Raise SourceError, which names the `library` that wrote a checkpoint, if it is missing."""
    try:
        import tensorstore  # noqa: F401
    except ImportError:
        raise SourceError(
            f"it is from {library}. To read it, install kfac-cli with the extra jax."
        ) from None


def bytes_under(folder: str) -> int:
    """Return the total size of the files under `folder`."""
    total = 0
    for subfolder, _, names in os.walk(folder):
        total += sum(os.path.getsize(os.path.join(subfolder, name)) for name in names)
    return total


def array_spec(folder: str, name: str, metadata: dict[str, Any]) -> str:
    """Return the JSON that tells tensorstore where and how the array `name` is stored."""
    # OCDBT is a database that holds all arrays. Without it, each has a folder of its own.
    has_manifest = os.path.exists(os.path.join(folder, "manifest.ocdbt"))
    if metadata.get("use_ocdbt", has_manifest):
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}, "path": name}
    else:
        store = {"driver": "file", "path": f"{folder}/{name}/"}
    return json.dumps(
        {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            # Otherwise a chunk that is lost would read as zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
    )


def _open(spec: str) -> Any:
    """Return tensorstore's read-only handle for the JSON `spec`."""
    import tensorstore

    return tensorstore.open(json.loads(spec), read=True, write=False).result(OPEN_TIMEOUT_SECONDS)


def zarr_array(handles: Handles, index: File, spec: str, stored_bytes: int) -> Content:
    """Return the array at `spec`, in a checkpoint that takes `stored_bytes` in all."""
    opened = _open(spec)
    dtype = opened.dtype.name
    shape = tuple(opened.shape)
    if not is_readable_type(dtype):
        return unreadable_type(dtype, shape)
    require_shape(shape)
    itemsize = opened.dtype.numpy_dtype.itemsize
    chunk_shape = tuple(opened.chunk_layout.read_chunk.shape or ())
    require_backed(math.prod(shape) * itemsize, stored_bytes)
    require_loadable(math.prod(chunk_shape) * itemsize)
    return _Zarr(handles, index, spec, shape, dtype, chunk_shape)


class _Zarr(LazyArray):
    """One array of a checkpoint, which is refused if the metadata file `index` changes.

    Orbax often makes a whole array one chunk, so the last chunks that were unpacked are kept.
    """

    concurrent = False

    def __init__(
        self, handles: Handles, index: File, spec: str, shape: Shape, dtype: str, chunk_shape: Shape
    ) -> None:
        super().__init__(shape, dtype)
        self.handles = handles
        self.index = index
        self.spec = spec
        self.chunk_shape = chunk_shape

    def _read(self, box: Box) -> Array:
        starts, stops = self._whole_chunks_around(box)
        with reading(self.label), self.index.open():
            region = self.handles.get(_read_region, self.spec, starts, stops, keep=KEPT_REGIONS)
        block = np.asarray(region[relative(starts, box)])
        return block.astype(np.float32) if self.dtype in NARROW else block

    def _whole_chunks_around(self, box: Box) -> tuple[Shape, Shape]:
        """Return the starts and the stops of `box`, moved out to the edges of chunks."""
        starts = []
        stops = []
        for cut, step, length in zip(box, self.chunk_shape, self.shape, strict=True):
            starts.append(cut.start // step * step)
            stops.append(min(length, math.ceil(cut.stop / step) * step))
        return tuple(starts), tuple(stops)


def _read_region(spec: str, starts: Shape, stops: Shape) -> Array:
    """Return the values of the array at `spec` from `starts` up to `stops`."""
    box = tuple(slice(start, stop) for start, stop in zip(starts, stops, strict=True))
    return np.asarray(_open(spec)[box].read().result())
