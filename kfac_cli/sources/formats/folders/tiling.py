"""Joins the chunks that a distributed run's ranks have saved of one array."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import Array, LazyArray, Shape
from kfac_cli.model.views import Mosaic


class Chunk(NamedTuple):
    """A box of a larger array."""

    corner: Shape  # the index of its first entry in the whole
    array: LazyArray


def tiled(shape: Shape, chunks: Sequence[Chunk]) -> LazyArray:
    """Return the array of `shape` that `chunks` cover. Raise SourceError unless they do.

    Chunks that lie inside, do not overlap and have as many entries as the whole, cover it.
    """
    entries = sum(chunk.array.size for chunk in chunks)
    expected = math.prod(shape)
    if entries < expected or not chunks:
        raise SourceError(f"a shard is missing: its chunks hold {entries} of {expected} entries.")
    starts = np.array([chunk.corner for chunk in chunks])
    stops = starts + np.array([chunk.array.shape for chunk in chunks])
    if (stops > shape).any() or _any_overlap(starts, stops):
        raise SourceError("its chunks overlap or lie outside it. Save it again.")
    if len(chunks) == 1:
        return chunks[0].array
    return Mosaic(shape, chunks)


def _any_overlap(starts: Array, stops: Array) -> bool:
    """Return whether any two boxes share an entry. `starts` and `stops` are [boxes, axes]."""
    for start, stop in zip(starts, stops, strict=True):
        meets_on_axis = np.minimum(stops, stop) > np.maximum(starts, start)
        boxes_met = meets_on_axis.all(axis=1).sum()
        if boxes_met > 1:  # each meets itself
            return True
    return False
