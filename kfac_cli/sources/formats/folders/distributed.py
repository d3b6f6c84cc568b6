"""`torch.distributed.checkpoint`: `.metadata` says where in which rank's file each chunk lies."""

import io
import os
import re
from collections import defaultdict
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_count, require_header
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.sources.formats import safetensors
from kfac_cli.sources.formats.binary import archive
from kfac_cli.sources.formats.binary.files import File, cause, truncated
from kfac_cli.sources.formats.binary.strided import require_shape
from kfac_cli.sources.formats.detect import HEAD_BYTES, is_zip
from kfac_cli.sources.formats.folders.tiling import Chunk, tiled
from kfac_cli.sources.formats.pickles import checkpoint, inert

# One for the whole run, or one for each rank if they saved without talking to each other.
METADATA = re.compile(r"(__\d+)?\.metadata")
# Where a chunk lies: a file's "relative_path", and an "offset" and a "length" in bytes.
Place = dict[str, Any]


class _Index(NamedTuple):
    """What the metadata says of each saved value, by its dotted name."""

    descriptions: dict[str, Any]  # the inert record of a tensor's type, shape and chunks
    routes: dict[str, Any]  # the keys of the nested state dict that were joined into its name
    places: dict[str, dict[Shape, Place]]  # of its chunks, by the index of their first entry


def owned(names: list[str]) -> list[str]:
    """Return those of a folder's file `names` that make up a distributed checkpoint."""
    shards = [name for name in names if name.endswith(".distcp")]
    return shards + [name for name in names if METADATA.fullmatch(name)]


def read(folder: str, names: list[str], handles: Handles) -> Node:
    """Return the checkpoint in the files `names` of `folder`, with each tensor's chunks joined."""
    metadata_paths = [os.path.join(folder, name) for name in names if METADATA.fullmatch(name)]
    if not metadata_paths:
        raise SourceError("it has .distcp files but no .metadata, so it was not saved to the end.")
    index = _read_index(metadata_paths)
    require_count(len(index.descriptions))
    files = _RankFiles(folder, handles)
    tree = Node()
    for name, description in index.descriptions.items():
        node = tree.make(name)
        node.route = tuple(str(key) for key in index.routes.get(name, ()))
        places = index.places[name]
        is_tensor = inert.name_of(description) == "TensorStorageMetadata"
        try:
            if is_tensor:
                node.add("", _tensor(name, description.state, places, files))
            else:
                # Any other value is saved in one piece, whose corner is empty.
                node.graft(files.record(places[()]))
        except Exception as error:
            node.add("", Unreadable(cause(error), container=not is_tensor))
    return tree


def _read_index(paths: list[str]) -> _Index:
    """Return what the metadata files at `paths` say together."""
    index = _Index(descriptions={}, routes={}, places=defaultdict(dict))
    for path in paths:
        require_header(os.path.getsize(path))
        with open(path, "rb") as stream:
            metadata = dict(inert.load(io.BytesIO(stream.read())).value.state)
        index.descriptions.update(metadata["state_dict_metadata"])
        index.routes.update(metadata.get("planner_data") or {})
        for chunk_id, place in metadata["storage_data"].items():
            name = chunk_id.state["fqn"]
            corner = _as_tuple(chunk_id.state.get("offset"))
            index.places[name][corner] = place.state
    return index


def _as_tuple(size: Any) -> Shape:
    """Return the numbers in a pickled `torch.Size`, or () for None."""
    numbers = tuple(size.arguments[0]) if size else ()
    require_shape(numbers)
    return numbers


def _tensor(
    name: str, description: dict[str, Any], places: dict[Shape, Place], files: "_RankFiles"
) -> Content:
    """Return the tensor `name` from its chunks, each of which must match its `description`."""
    shape = _as_tuple(description["size"])
    # Depending on PyTorch's version, these are a dict or a tuple that starts with the type.
    properties = description["properties"].state
    dtype = inert.name_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    chunk_shapes = {
        _as_tuple(chunk.state["offsets"]): _as_tuple(chunk.state["sizes"])
        for chunk in description["chunks"]
    }
    chunks = []
    for corner, place in places.items():
        array = files.chunk(name, place)
        if array is None:
            return Unreadable("one of its chunks is no tensor. Save it again.")
        if not isinstance(array, LazyArray):
            return array
        if array.shape != chunk_shapes.get(corner, ()) or array.dtype != dtype:
            raise SourceError("one of its chunks is not what .metadata says. Save it again.")
        chunks.append(Chunk(corner or (0,) * len(shape), array))
    return tiled(shape, chunks)


class _RankFiles:
    """The ranks' files of one checkpoint."""

    def __init__(self, folder: str, handles: Handles) -> None:
        self.folder = folder
        self.handles = handles
        # The safetensors data that has been listed, by its file and its offset.
        self.blobs: dict[tuple[File, int], Node] = {}

    def chunk(self, name: str, place: Place) -> Content | None:
        """Return the chunk of the tensor `name` at `place`, or None if no array lies there."""
        file = self._file(place)
        start = place["offset"]
        with file.open() as (descriptor, _):
            head = os.pread(descriptor, HEAD_BYTES, start)
        if is_zip(head):
            return self.record(place).content
        # In the safetensors form a rank's tensors share one blob, and each is said to lie at its
        # start. The blob's own header has their places.
        if (file, start) not in self.blobs:
            self.blobs[file, start] = safetensors.read(file, self.handles, start)
        return self.blobs[file, start][name.strip("/")].content

    def record(self, place: Place) -> Node:
        """Return the tree of the record at `place`, which is a whole `torch.save` file."""
        file = self._file(place)
        start = place["offset"]
        members = archive.members(file, self.handles, start, start + place["length"])
        tree = checkpoint.read(members)
        if tree is None:
            raise SourceError(f"its record in {place['relative_path']} is damaged. Copy it again.")
        return tree

    def _file(self, place: Place) -> File:
        """Return the file of `place`. Raise SourceError unless its bytes lie there as they are."""
        name = os.path.basename(place["relative_path"])
        path = os.path.join(self.folder, name)
        if not os.path.isfile(path):
            raise SourceError(f"its shard {name} is missing. Restore it.")
        transforms = place.get("transform_descriptors")
        if transforms:
            raise SourceError(f"it was transformed by {transforms}. Save it plain.")
        file = File.at(path)
        end = place["offset"] + place["length"]
        if end > file.size:
            raise SourceError(f"its shard {name} is unreadable: {truncated(end, file.size).text}")
        return file
