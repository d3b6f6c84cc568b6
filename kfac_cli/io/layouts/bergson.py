"""bergson: a folder of row slices, `{activation,gradient}_sharded/shard_<rank>`, and one count."""

import re
from collections.abc import Iterator

import numpy as np

from kfac_cli.arrays import Array, Box, LazyArray, View
from kfac_cli.choices import DampingMode
from kfac_cli.io.contents import Contents, Unreadable
from kfac_cli.io.layouts.match import Layout, Match, by_root, per_sample
from kfac_cli.text import dims, join

LAYOUT = Layout("bergson", "shards joined, and each sum divided by the count", DampingMode.EXACT)
SIDES = {"activation": "A", "gradient": "G"}
SHARD = r"(?P<side>activation|gradient)_sharded/shard_(?P<rank>\d+)"


def find(contents: Contents) -> Iterator[Match]:
    slices = by_root(rf"{SHARD}/(?P<module>.+)", contents.arrays)
    for root, files in by_root(SHARD, contents.files).items():
        match, counted = Match(LAYOUT, root), join(root, "total_processed")
        ranks = _ranks(files)
        # With no readable shard there is no module to name, and the error goes under A and G.
        for module in {key["module"] for key in slices.get(root, [])} or {""}:
            for side, letter in SIDES.items():
                shards = [join(root, f"{side}_sharded/shard_{rank}") for rank in ranks]
                total = _joined(contents, shards, module)
                factor = per_sample(total, contents.arrays.get(counted), f"{counted}.pt")
                stored = [join(shard, module) for shard in shards]
                match.add(join(module, letter), factor, *stored, counted)
        yield match


def _ranks(files: list[re.Match[str]]) -> range:
    """As many ranks as were seen, counted from 0, so that a gap shows as a missing shard."""
    return range(len({int(file["rank"]) for file in files}))


def _joined(contents: Contents, shards: list[str], module: str) -> LazyArray:
    parts = []
    for shard in shards:
        part = contents.arrays.get(join(shard, module), contents.arrays.get(shard))
        if part is None:
            return Unreadable(f"its shard {shard}.safetensors is missing or lacks it. Restore it.")
        if isinstance(part, Unreadable):
            return Unreadable(f"its shard {shard}.safetensors is unreadable: {part.reason}")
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
    return Stacked(parts)


class Stacked(View):
    """Matrices of one width, one under the other."""

    def __init__(self, parts: list[LazyArray]) -> None:
        super().__init__(parts[0], (sum(part.shape[0] for part in parts), parts[0].shape[1]))
        self.parts = parts

    def _read(self, box: Box) -> Array:
        pieces, top = [], 0
        for part in self.parts:
            rows = slice(max(0, box[0].start - top), max(0, box[0].stop - top))
            pieces.append(part.read((rows, box[1])))
            top += part.shape[0]
        return np.concatenate(pieces)
