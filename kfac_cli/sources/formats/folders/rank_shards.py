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
from kfac_cli.sources.formats.folders.tiling import tiled

FILE = re.compile(r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors")
PLACES = "DCP_SHARDING_INFO"
# The name of a layer's factor, which is square when it is whole.
FACTOR = re.compile(r"(?<!lora)(^|[/_.])[AG]$")


def read(folder: str, names: list[str], handles: Handles) -> Node:
    """Return the arrays of the files `names`, with their chunks joined."""
    ranks = {int(match[1]) for name in names if (match := FILE.fullmatch(name))}
    if absent := set(range(1, max(ranks))) - ranks:
        raise SourceError(f"the files shard-{min(absent):05}-* are missing. Restore them.")
    chunks = defaultdict[str, dict[Shape, Content]](dict)
    for name in sorted(names):
        with reading(name):
            shard = safetensors.read(File.at(os.path.join(folder, name)), handles)
            metadata = shard.attributes() if shard.attributes else {}
            if PLACES not in metadata:
                raise SourceError(f"it has no {PLACES}, so its chunks cannot be placed.")
            for key, place in json.loads(metadata[PLACES]).items():
                content = shard[key.strip("/")].content
                corner = tuple(place["saved_offsets"])
                chunks[key][corner] = content or Unreadable(f"its shard {name} lacks it.")
    tree = Node()
    for key, pieces in chunks.items():
        try:
            tree.add(key.strip("/"), _joined(key, pieces))
        except SourceError as error:
            tree.add(key.strip("/"), Unreadable(cause(error)))
    return tree


def _joined(name: str, chunks: dict[Shape, Content]) -> Content:
    pieces: list[tuple[Shape, LazyArray]] = []
    for corner, chunk in chunks.items():
        if not isinstance(chunk, LazyArray):
            return chunk
        pieces.append((corner, chunk))
    # A rank with no rows of a small array still saves an empty chunk.
    pieces = [(corner, piece) for corner, piece in pieces if piece.size] or pieces[:1]
    ends = [[at + n for at, n in zip(corner, x.shape, strict=True)] for corner, x in pieces]
    shape = tuple(max(axis) for axis in zip(*ends, strict=True))
    if FACTOR.search(name) and len(shape) == 2 and shape[0] != shape[1]:
        raise SourceError(
            f"its chunks make up {shape[0]} x {shape[1]} entries and no square, so the last "
            "rank's shard is probably missing. Restore it."
        )
    return tiled(shape, pieces)
