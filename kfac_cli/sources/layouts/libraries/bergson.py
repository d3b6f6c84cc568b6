"""bergson: a folder of row slices, `{activation,gradient}_sharded/shard_<rank>`, and one count."""

import os
import re
from collections.abc import Iterator
from itertools import accumulate

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Mosaic
from kfac_cli.sources.layouts.reader import CORRECTED, LayoutReader, per_sample, with_absences
from kfac_cli.text import dims, join

LIBRARY = Library(
    "bergson", "shards joined, and each sum divided by the count", DampingMode.EXACT, relative=True
)
SIDES = {"A": "activation_sharded", "G": "gradient_sharded"}
# Its eigenvalues are for a document where its factors are for a token.
SCHEDULE = RefreshSchedule(scaled=True)


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding(*SIDES.values()) if _shards(node))


def is_part(path: str) -> bool:
    shard = r"/(activation|gradient)_sharded/shard_\d+\.safetensors$"
    return bool(re.search(shard, os.path.abspath(path)))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    root, files = reader.root, _shards(reader.root)
    # As many ranks as were seen, counted from 0, so that a gap shows as a missing shard.
    ranks, count = range(len({file.key for file in files})), root["total_processed"]

    def factor(module: str, side: str) -> Entry | None:
        shards = [root[SIDES[side]][f"shard_{rank}"] for rank in ranks]
        array = per_sample(_joined(shards, module), count, f"{count.path}.pt")
        nodes = [shard[module] for shard in shards]
        return reader.square(*nodes, count, name=join(module, side), array=array)

    def derived(folder: str, module: str, role: str, sliced: bool = True) -> Entry | None:
        shards = [root[folder][f"shard_{rank}"] for rank in ranks]
        nodes = [shard[module] for shard in shards]
        if not module or not any(nodes):
            return None
        array = _joined(shards, module, square=role.startswith("Q")) if sliced else None
        return reader.take(*nodes, name=join(module, role), array=array)

    def part(module: str, side: str) -> Axis:
        # Every rank holds all of A's eigenvalues, and a slice of G's.
        values = derived(f"factor_eig_{side.lower()}", module, f"eigenvalues_{side}", side == "G")
        basis = derived(f"eigen_{SIDES[side]}", module, f"Q{side}")
        return Axis(factor(module, side), eigenvectors=basis, eigenvalues=values)

    def layer(module: str) -> Layer:
        # Without a correction it applies the products of the eigenvalues, which it also stores.
        if root["eigenvalue_correction_sharded"]:
            applied = derived("eigenvalue_correction_sharded", module, CORRECTED)
        else:
            applied = derived("eigenvalue_sharded", module, "eigenvalues")
        return reader.layer(
            module, part(module, "A"), part(module, "G"), corrected=applied, schedule=SCHEDULE
        )

    # With no readable shard there is no module to name, and the error goes under A and G.
    modules = {module for file in files for module in file.leaves() if module} or {""}
    return LIBRARY, with_absences([*map(layer, modules)])


def _shards(root: Node) -> list[Node]:
    nodes = (node for folder in SIDES.values() for node in root[folder])
    return [node for node in nodes if node.file and re.fullmatch(r"shard_\d+", node.key)]


def _joined(shards: list[Node], module: str, square: bool = True) -> Content:
    parts = []
    for shard in shards:
        part, file = shard[module].content or shard.content, f"{shard.path}.safetensors"
        if part is None:
            return Unreadable(f"its shard {file} is missing or lacks it. Restore it.")
        if not isinstance(part, LazyArray):
            return Unreadable(f"its shard {file} is unreadable: {part.reason}")
        parts.append(part)
    if any(
        not part.ndim or (square and part.ndim != 2) or part.shape[1:] != parts[0].shape[1:]
        for part in parts
    ):
        shapes = ", ".join(dims(part.shape) for part in parts)
        return Unreadable(f"its shards ({shapes}) are not row slices of one matrix.")
    rows, rest = sum(part.shape[0] for part in parts), parts[0].shape[1:]
    if square and rows < (columns := rest[0]):
        return Unreadable(
            f"a shard is missing: the {len(parts)} found hold {rows} of its {columns} rows. "
            f"Restore shard_{len(parts)}.safetensors."
        )
    corners = (
        (top, 0)[: 1 + len(rest)] for top in accumulate((x.shape[0] for x in parts), initial=0)
    )
    return Mosaic((rows, *rest), list(zip(corners, parts, strict=False)))
