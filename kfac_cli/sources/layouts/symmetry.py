"""Tells whether a matrix is symmetric from as little of it as will do, nearly always one tile."""

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from kfac_cli.errors import KfacError
from kfac_cli.model.arrays import Floats, LazyArray, upper_tiles
from kfac_cli.model.layer import Entry, Role

# Reading one tile of this width nearly always settles the question.
TILE = 256
# The asymmetry is ||M - M^T|| over the norm of M off its diagonal. That is about 1.4 for a random
# matrix. A few entries can agree by chance, so only from this many pairs of them, which is an
# 8 x 8 matrix, does a rough agreement count.
MANY_PAIRS = 28
ROUGHLY = 0.5
UNRELATED = 1.1
TO_ROUNDING = 2.0**-6  # two steps of bfloat16


class Form(Enum):
    """What a matrix's entries off the diagonal show."""

    SYMMETRIC = auto()  # and not diagonal
    ASYMMETRIC = auto()
    UNDECIDED = auto()  # it is diagonal, in between, not finite, or cannot be read


def form_of(entry: Entry) -> Form:
    """Return the form of a matrix [n, n] or a stack [k, n, n].

    It is judged by the first tile that has something off the diagonal.
    """
    try:
        for tile, mirror in _off_diagonal_tiles(entry.array):
            if tile.any() or mirror.any():
                return _form_of_tile(tile, mirror, may_be_mask=entry.role is Role.CONSTANT)
    except KfacError:
        # The command that reads it reports the cause.
        pass
    return Form.UNDECIDED


def _form_of_tile(tile: Floats, mirror: Floats, may_be_mask: bool) -> Form:
    """Return the form that a tile of M and the same tile of M^T show. They are not both zero."""
    if not (np.isfinite(tile).all() and np.isfinite(mirror).all()):
        return Form.UNDECIDED
    # A mask is symmetric too, but holds only one value besides zero.
    if may_be_mask and len(np.unique(tile[tile != 0])) < 2:
        return Form.UNDECIDED

    # Scaled, so that the squares in the norms neither overflow nor vanish.
    peak = max(np.abs(tile).max(), np.abs(mirror).max())
    tile = tile / peak
    mirror = mirror / peak
    difference = np.linalg.norm(tile - mirror)
    norm = np.linalg.norm(tile)
    tolerance = ROUGHLY if np.count_nonzero(tile) >= 2 * MANY_PAIRS else TO_ROUNDING
    if difference <= tolerance * norm:
        return Form.SYMMETRIC
    # Only entries that have nothing to do with their mirrors are a sign of a weight.
    if difference >= UNRELATED * norm:
        return Form.ASYMMETRIC
    return Form.UNDECIDED


def _off_diagonal_tiles(array: LazyArray) -> Iterator[tuple[Floats, Floats]]:
    """Yield tiles of M and the same tiles of M^T, with zeros for the diagonal. M may be a stack."""
    width = array.shape[-1]
    batches: list[tuple[slice, ...]] = [()]
    if array.ndim == 3:
        # As many narrow matrices at a time as have the entries of one tile.
        depth = max(1, TILE**2 // width**2)
        batches = [(slice(first, first + depth),) for first in range(0, array.shape[0], depth)]
    for batch in batches:
        for rows, columns in upper_tiles(width, TILE):
            tile = array.read((*batch, rows, columns)).astype(np.float64)
            if rows == columns:
                tile = np.where(np.eye(tile.shape[-1], dtype=bool), 0.0, tile)
                yield tile, tile.mT
            else:
                yield tile, array.read((*batch, columns, rows)).astype(np.float64).mT
