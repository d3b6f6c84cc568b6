"""`torch.distributed.checkpoint`: `.metadata` says where in which rank's file each chunk lies."""

import io
import os
import re
from collections import defaultdict
from typing import Any

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_count, require_header
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.sources.formats import safetensors
from kfac_cli.sources.formats.binary import archive
from kfac_cli.sources.formats.binary.files import File, cause, truncated
from kfac_cli.sources.formats.binary.strided import require_shape
from kfac_cli.sources.formats.folders.tiling import tiled
from kfac_cli.sources.formats.pickles import checkpoint, inert

# One for the whole run, or one for each rank if they saved without talking to each other.
METADATA = re.compile(r"(__\d+)?\.metadata")


def owned(names: list[str]) -> list[str]:
    """Those of a folder's files that make up a distributed checkpoint."""
    shards = [name for name in names if name.endswith(".distcp")]
    return shards + [name for name in names if METADATA.fullmatch(name)]


def read(folder: str, names: list[str], handles: Handles) -> Node:
    if not (indexes := [name for name in names if METADATA.fullmatch(name)]):
        raise SourceError("it has .distcp files but no .metadata, so it was not saved to the end.")
    described, routes, tree = dict[str, Any](), dict[str, Any](), Node()
    places = defaultdict[str, dict[Shape, dict[str, Any]]](dict)
    for index in indexes:
        metadata = _metadata(os.path.join(folder, index))
        described |= metadata["state_dict_metadata"]
        routes |= metadata.get("planner_data") or {}
        for key, place in metadata["storage_data"].items():
            places[key.state["fqn"]][_size(key.state.get("offset"))] = place.state
    require_count(len(described))
    files = _Files(folder, handles)
    for name, facts in described.items():
        node = tree.make(name)
        node.route = tuple(map(str, routes.get(name, ())))
        tensor = inert.name_of(facts) == "TensorStorageMetadata"
        try:
            if tensor:
                node.add("", _tensor(name, facts.state, places[name], files))
            else:
                node.graft(_record(places[name][()], folder, handles))
        except Exception as error:
            node.add("", Unreadable(cause(error), container=not tensor))
    return tree


def _metadata(path: str) -> dict[str, Any]:
    require_header(os.path.getsize(path))
    with open(path, "rb") as stream:
        return dict(inert.load(io.BytesIO(stream.read()))[0].state)


def _size(size: Any) -> Shape:
    shape = tuple(size.arguments[0]) if size else ()
    require_shape(shape)
    return shape


def _tensor(
    name: str, facts: dict[str, Any], places: dict[Shape, dict[str, Any]], files: "_Files"
) -> Content:
    properties, shape = facts["properties"].state, _size(facts["size"])
    dtype = inert.name_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    sizes = {
        _size(chunk.state["offsets"]): _size(chunk.state["sizes"]) for chunk in facts["chunks"]
    }
    pieces = []
    for corner, place in places.items():
        piece = files.chunk(name, place)
        if not isinstance(piece, LazyArray):
            return piece or Unreadable("one of its chunks is no tensor. Save it again.")
        if (piece.shape, piece.dtype) != (sizes.get(corner, ()), dtype):
            raise SourceError("one of its chunks is not what .metadata says. Save it again.")
        pieces.append((corner or (0,) * len(shape), piece))
    return tiled(shape, pieces)


class _Files:
    """The ranks' files of one checkpoint."""

    def __init__(self, folder: str, handles: Handles) -> None:
        self.folder, self.handles = folder, handles
        self.safetensors: dict[tuple[File, int], Node] = {}

    def chunk(self, name: str, place: dict[str, Any]) -> Content | None:
        """Return the chunk of the tensor `name` that lies at `place`."""
        file, start = _shard(place, self.folder), place["offset"]
        with file.open() as (descriptor, _):
            head = os.pread(descriptor, 9, start)
        if head.startswith(b"PK\x03\x04") and head[8:] != b"{":
            return _record(place, self.folder, self.handles).content
        # In the safetensors form a rank's tensors share one blob, and each is said to lie at its
        # start. The blob's own header has their places.
        if (file, start) not in self.safetensors:
            self.safetensors[file, start] = safetensors.read(file, self.handles, start)
        return self.safetensors[file, start][name.strip("/")].content


def _shard(place: dict[str, Any], folder: str) -> File:
    name = os.path.basename(place["relative_path"])
    if not os.path.isfile(path := os.path.join(folder, name)):
        raise SourceError(f"its shard {name} is missing. Restore it.")
    if place.get("transform_descriptors"):
        raise SourceError(f"it was transformed by {place['transform_descriptors']}. Save it plain.")
    file, end = File.at(path), place["offset"] + place["length"]
    if end > file.size:
        raise SourceError(f"its shard {name} is unreadable: {truncated(end, file.size).text}")
    return file


def _record(place: dict[str, Any], folder: str, handles: Handles) -> Node:
    """Each record is a whole `torch.save` file."""
    file, start = _shard(place, folder), place["offset"]
    tree = checkpoint.read(archive.members(file, handles, start, start + place["length"]))
    if tree is None:
        raise SourceError(f"its record in {place['relative_path']} is damaged. Copy it again.")
    return tree
