"""bergson: a folder of row slices, `{activation,gradient}_sharded/shard_<rank>`, and one count."""

import os
import re
from collections.abc import Iterator
from itertools import accumulate

from kfac_cli.choices import DampingMode
from kfac_cli.layouts.claim import Claim, per_sample
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Block, Entry, Library
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Mosaic
from kfac_cli.text import dims, join

LIBRARY = Library("bergson", "shards joined, and each sum divided by the count", DampingMode.EXACT)
SIDES = {"A": "activation_sharded", "G": "gradient_sharded"}


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding(*SIDES.values()) if _shards(node))


def is_part(path: str) -> bool:
    shard = r"/(activation|gradient)_sharded/shard_\d+\.safetensors$"
    return bool(re.search(shard, os.path.abspath(path)))


def read(claim: Claim) -> tuple[Library, list[Block]]:
    root, files = claim.root, _shards(claim.root)
    # As many ranks as were seen, counted from 0, so that a gap shows as a missing shard.
    ranks, count = range(len({file.key for file in files})), root["total_processed"]

    def factor(module: str, side: str) -> Entry | None:
        shards = [root[SIDES[side]][f"shard_{rank}"] for rank in ranks]
        array = per_sample(_joined(shards, module), count, f"{count.path}.pt")
        nodes = [shard[module] for shard in shards]
        return claim.square(*nodes, count, name=join(module, side), array=array)

    # With no readable shard there is no module to name, and the error goes under A and G.
    modules = {module for file in files for module in file.leaves() if module} or {""}
    return LIBRARY, [claim.layer(m, factor(m, "A"), factor(m, "G")) for m in modules]


def _shards(root: Node) -> list[Node]:
    nodes = (node for folder in SIDES.values() for node in root[folder])
    return [node for node in nodes if node.file and re.fullmatch(r"shard_\d+", node.key)]


def _joined(shards: list[Node], module: str) -> Content:
    parts = []
    for shard in shards:
        part, file = shard[module].content or shard.content, f"{shard.path}.safetensors"
        if part is None:
            return Unreadable(f"its shard {file} is missing or lacks it. Restore it.")
        if not isinstance(part, LazyArray):
            return Unreadable(f"its shard {file} is unreadable: {part.reason}")
        parts.append(part)
    if any(part.ndim != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
        shapes = ", ".join(dims(part.shape) for part in parts)
        return Unreadable(f"its shards ({shapes}) are not row slices of one matrix.")
    rows, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
    if rows < columns:
        return Unreadable(
            f"a shard is missing: the {len(parts)} found hold {rows} of its {columns} rows. "
            f"Restore shard_{len(parts)}.safetensors."
        )
    tops = accumulate((part.shape[0] for part in parts), initial=0)
    return Mosaic(
        (rows, columns), [((top, 0), part) for part, top in zip(parts, tops, strict=False)]
    )
