"""What PyTorch's `HuggingFaceStorageWriter(save_distributed=True)` leaves: files for each rank.

Each is a safetensors file, whose metadata says where in the whole array each of its chunks lies.
Nothing records the whole shapes or the number of ranks.
"""

import json
import os
import re
from collections import defaultdict

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.sources.formats import safetensors
from kfac_cli.sources.formats.binary.files import File, cause, reading
from kfac_cli.sources.formats.folders.tiling import Chunk, tiled

# The group is the rank, counted from 1.
FILE = re.compile(r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors")
# The key of the metadata that gives each chunk's place.
PLACES = "DCP_SHARDING_INFO"
# The name of a layer's factor, which is square when it is whole.
FACTOR = re.compile(r"(?<!lora)(^|[/_.])[AG]$")


def read(folder: str, names: list[str], handles: Handles) -> Node:
    """Return the arrays of the files `names` in `folder`, with their chunks joined."""
    _require_every_rank(names)
    chunks_by_array: defaultdict[str, dict[Shape, Content]] = defaultdict(dict)
    for name in sorted(names):
        with reading(name):
            shard = safetensors.read(File.at(os.path.join(folder, name)), handles)
            for key, corner in _corners(shard).items():
                content = shard[key.strip("/")].content
                chunks_by_array[key][corner] = content or Unreadable(f"its shard {name} lacks it.")
    tree = Node()
    for key, chunks in chunks_by_array.items():
        try:
            tree.add(key.strip("/"), _joined(key, chunks))
        except SourceError as error:
            tree.add(key.strip("/"), Unreadable(cause(error)))
    return tree


def _require_every_rank(names: list[str]) -> None:
    """Raise SourceError if the files `names` skip a rank below their highest."""
    matches = [FILE.fullmatch(name) for name in names]
    ranks = {int(match[1]) for match in matches if match}
    absent = set(range(1, max(ranks))) - ranks
    if absent:
        raise SourceError(f"the files shard-{min(absent):05}-* are missing. Restore them.")


def _corners(shard: Node) -> dict[str, Shape]:
    """Return, by name, the index in the whole array at which each of a shard's chunks starts."""
    metadata = shard.attributes() if shard.attributes else {}
    if PLACES not in metadata:
        raise SourceError(f"it has no {PLACES}, so its chunks cannot be placed.")
    places = json.loads(metadata[PLACES])
    return {key: tuple(place["saved_offsets"]) for key, place in places.items()}


def _joined(name: str, by_corner: dict[Shape, Content]) -> Content:
    """Return the array `name` from its chunks, or the first of them that cannot be read."""
    saved: list[Chunk] = []
    for corner, content in by_corner.items():
        if not isinstance(content, LazyArray):
            return content
        saved.append(Chunk(corner, content))
    # A rank with no rows of a small array still saves an empty chunk.
    chunks = [chunk for chunk in saved if chunk.array.size]
    if not chunks:
        chunks = [saved[0]]
    shape = _enclosing_shape(chunks)
    if FACTOR.search(name) and len(shape) == 2 and shape[0] != shape[1]:
        raise SourceError(
            f"its chunks make up {shape[0]} x {shape[1]} entries and no square, so the last "
            "rank's shard is probably missing. Restore it."
        )
    return tiled(shape, chunks)


def _enclosing_shape(chunks: list[Chunk]) -> Shape:
    """Return the shape of the smallest array in which all `chunks` lie."""
    stops = []
    for corner, array in chunks:
        stops.append([first + length for first, length in zip(corner, array.shape, strict=True)])
    return tuple(max(stops_on_axis) for stops_on_axis in zip(*stops, strict=True))
