"""Joins the chunks that a distributed run's ranks have saved of one array."""

import math

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.views import Mosaic


def tiled(shape: Shape, pieces: list[tuple[Shape, LazyArray]]) -> LazyArray:
    """Return the array of `shape` that `pieces` cover. Each comes with its first entry's index.

    Chunks that lie inside, do not overlap and have as many entries as the whole, cover it.
    """
    held = sum(piece.size for _, piece in pieces)
    if held < math.prod(shape) or not pieces:
        raise SourceError(
            f"a shard is missing: its chunks hold {held} of {math.prod(shape)} entries."
        )
    low = np.array([corner for corner, _ in pieces])
    high = low + np.array([piece.shape for _, piece in pieces])
    touched = (np.minimum(high, b) > np.maximum(low, a) for a, b in zip(low, high, strict=True))
    if (high > shape).any() or any(axes.all(axis=1).sum() > 1 for axes in touched):
        raise SourceError("its chunks overlap or lie outside it. Save it again.")
    return pieces[0][1] if len(pieces) == 1 else Mosaic(shape, pieces)
