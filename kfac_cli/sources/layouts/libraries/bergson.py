"""bergson: a folder of row slices, `{activation,gradient}_sharded/shard_<rank>`, and one count."""

import os
import re
from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Mosaic
from kfac_cli.sources.layouts.absences import with_absences
from kfac_cli.sources.layouts.reader import CORRECTED, LayoutReader, per_sample
from kfac_cli.text import dims, join

LIBRARY = Library(
    "bergson", "shards joined, and each sum divided by the count", DampingMode.EXACT, relative=True
)
FOLDERS = {"A": "activation_sharded", "G": "gradient_sharded"}
# Its eigenvalues are for a document where its factors are for a token.
SCHEDULE = RefreshSchedule(scaled=True)


def find(tree: Node) -> Iterator[Node]:
    """Yield each folder that holds shards of A or of G."""
    for node in tree.holding(*FOLDERS.values()):
        if _factor_shards(node):
            yield node


def is_file_of_sums(path: str) -> bool:
    """Return whether `path` is one shard of a dump's factors, which lacks their count."""
    shard = r"/(activation|gradient)_sharded/shard_\d+\.safetensors$"
    return bool(re.search(shard, os.path.abspath(path)))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each module that any shard of the factors has."""
    shards = _factor_shards(reader.root)
    modules = {module for shard in shards for module in shard.leaves() if module}
    if not modules:
        # With no readable shard there is no module to name, and the error goes under A and G.
        modules = {""}
    rank_count = len({shard.key for shard in shards})
    layers = [_Module(reader, module, rank_count).layer() for module in sorted(modules)]
    return LIBRARY, with_absences(layers)


class _Module:
    """Reads the arrays of one module, each from the shards of `rank_count` ranks."""

    def __init__(self, reader: LayoutReader, name: str, rank_count: int) -> None:
        self.reader = reader
        self.name = name
        self.rank_count = rank_count

    def layer(self) -> Layer:
        """Return the module's layer, with the eigenvalues that bergson applies to it."""
        # Without a correction it applies the products of the eigenvalues, which it also stores.
        if self.reader.root["eigenvalue_correction_sharded"]:
            applied = self._derived("eigenvalue_correction_sharded", CORRECTED)
        else:
            applied = self._derived("eigenvalue_sharded", "eigenvalues")
        a = self._axis("A")
        g = self._axis("G")
        return self.reader.layer(self.name, a, g, corrected=applied, schedule=SCHEDULE)

    def _axis(self, side: str) -> Axis:
        # Every rank holds all of A's eigenvalues, and a slice of G's.
        eigenvalues = self._derived(
            f"factor_eig_{side.lower()}", f"eigenvalues_{side}", sliced=side == "G"
        )
        eigenvectors = self._derived(f"eigen_{FOLDERS[side]}", f"Q{side}", square=True)
        return Axis(self._factor(side), eigenvectors=eigenvectors, eigenvalues=eigenvalues)

    def _factor(self, side: str) -> Entry | None:
        """Return A or G, joined from its shards and divided by the count."""
        shards = self._shards(FOLDERS[side])
        count = self.reader.root["total_processed"]
        array = per_sample(_joined(shards, self.name, square=True), count, f"{count.path}.pt")
        nodes = [shard[self.name] for shard in shards]
        return self.reader.square(*nodes, count, name=join(self.name, side), array=array)

    def _derived(
        self, folder: str, role: str, sliced: bool = True, square: bool = False
    ) -> Entry | None:
        """Return the module's array in `folder` under the name `role`, or None if it has none.

        Each rank holds some of its rows if it is `sliced`, and otherwise all of it.
        """
        shards = self._shards(folder)
        nodes = [shard[self.name] for shard in shards]
        if not self.name or not any(nodes):
            return None
        array = _joined(shards, self.name, square) if sliced else None
        return self.reader.take(*nodes, name=join(self.name, role), array=array)

    def _shards(self, folder: str) -> list[Node]:
        """Return each rank's file in `folder`. They count from 0, so a gap is a missing file."""
        return [self.reader.root[folder][f"shard_{rank}"] for rank in range(self.rank_count)]


def _factor_shards(root: Node) -> list[Node]:
    """Return the files that hold slices of A or of G."""
    nodes = [node for folder in FOLDERS.values() for node in root[folder]]
    return [node for node in nodes if node.file and re.fullmatch(r"shard_\d+", node.key)]


def _joined(shards: list[Node], module: str, square: bool) -> Content:
    """Return the module's row slices in `shards` as one array, or why they do not make one.

    If it is to be `square`, too few rows show that the last shards are missing.
    """
    slices = []
    for shard in shards:
        # A file that could not be listed has the reason as its own content.
        content = shard[module].content or shard.content
        file = f"{shard.path}.safetensors"
        if content is None:
            return Unreadable(f"its shard {file} is missing or lacks it. Restore it.")
        if not isinstance(content, LazyArray):
            return Unreadable(f"its shard {file} is unreadable: {content.reason}")
        slices.append(content)

    row_shape = slices[0].shape[1:]
    are_alike = all(piece.ndim > 0 and piece.shape[1:] == row_shape for piece in slices)
    if not are_alike or (square and len(row_shape) != 1):
        shapes = ", ".join(dims(piece.shape) for piece in slices)
        return Unreadable(f"its shards ({shapes}) are not row slices of one matrix.")

    placed = []
    rows = 0
    for piece in slices:
        corner = (rows, 0) if row_shape else (rows,)
        placed.append((corner, piece))
        rows += piece.shape[0]
    if square and rows < row_shape[0]:
        return Unreadable(
            f"a shard is missing: the {len(slices)} found hold {rows} of its {row_shape[0]} rows. "
            f"Restore shard_{len(slices)}.safetensors."
        )
    return Mosaic((rows, *row_shape), placed)
