"""Finds the rows and columns in which two arrays differ, one block at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Box, Floats, LazyArray, boxes
from kfac_cli.model.views import Divided, Unsqueezed
from kfac_cli.numerics.accumulate import Sums
from kfac_cli.numerics.differences.comparison import Agreement, Comparison, Where

# A count is kept for each row and column, and this keeps the counts to the size of a block.
LONGEST_AXIS = 2**19
# The entries that agree must do so this many times better than the rest. Otherwise they are only
# small, or the tolerance happens to lie in the middle of an error that is everywhere.
CONTRAST = 10


class _Block(NamedTuple):
    """A block of a pair of arrays. Each field is [..., rows, columns]."""

    error: Floats  # |actual - expected|
    size: Floats  # |expected|
    differs: Array


@dataclass
class _Entries:
    """Judges each entry of two matrices or stacks. It can be pickled."""

    actual: LazyArray
    expected: LazyArray
    atol: float
    rtol: float
    rms: float  # expected's root mean square

    def block(self, box: Box) -> _Block:
        """Return the errors in `box`, and which exceed atol + rtol * max(|expected|, its RMS)."""
        expected = self.expected.read(box)
        error = np.abs(np.subtract(self.actual.read(box), expected, dtype=np.float64))
        size = np.abs(expected, dtype=np.float64)
        differs = error > self.atol + self.rtol * np.maximum(size, self.rms)
        return _Block(error, size, differs)

    def counts(self, box: Box) -> Sums:
        """Return how many entries of `box` differ in each row and in each column of the whole."""
        differs = self.block(box).differs
        differs = differs.reshape(-1, *differs.shape[-2:])
        rows = np.zeros(self.expected.shape[-2])
        columns = np.zeros(self.expected.shape[-1])
        rows[box[-2]] = differs.sum(axis=(0, 2))
        columns[box[-1]] = differs.sum(axis=(0, 1))
        return Sums([rows, columns])


@dataclass
class _Region:
    """The entries where some rows meet some columns or, as a cross, all the entries of either."""

    entries: _Entries
    rows: Array  # a mask [m]
    columns: Array  # a mask [n]
    cross: bool

    def outside(self, box: Box) -> Sums:
        """Return three sums over `box` outside the region: differing entries, error^2 and size^2.

        The last two are in units of expected's root mean square, so that they cannot overflow.
        """
        block = self.entries.block(box)
        join = np.logical_or if self.cross else np.logical_and
        inside = join(self.rows[box[-2], None], self.columns[box[-1]])
        outside = ~inside & np.isfinite(block.size)
        unit = self.entries.rms or 1.0
        error = block.error[outside] / unit
        size = block.size[outside] / unit
        return Sums([np.array([block.differs[outside].sum(), error @ error, size @ size])])

    def holds_the_difference(self, comparison: Comparison, relative_error: float) -> bool:
        """Return whether what lies outside agrees, and is large enough for that to mean much."""
        pair = self.entries.actual, self.entries.expected
        (sums,) = comparison.total(self.outside, list(boxes(*pair)), *pair).terms
        differing, squared_error, squared_size = sums
        if differing:
            return False
        if not squared_size:
            # Rows of zeros, such as a dead unit's, agree whatever the fault.
            return not self.entries.rms
        return CONTRAST * math.sqrt(squared_error / squared_size) <= relative_error


def locate(
    actual: LazyArray, expected: LazyArray, comparison: Comparison, verdict: Agreement
) -> Where | None:
    """Return the rows and columns that hold the whole difference, or None if it is everywhere.

    `verdict` is the pair's, and is `different`. The entries of a vector count as rows, and a stack
    [k, m, n] has m rows and n columns. Arrays with more axes get None.
    """
    if expected.ndim not in (1, 2, 3) or max(expected.shape) > LONGEST_AXIS:
        return None
    if comparison.up_to_scale and verdict.scale and 0 < verdict.scale < math.inf:
        actual = Divided(actual, verdict.scale)
    if expected.ndim == 1:
        actual = Unsqueezed(actual, 1)
        expected = Unsqueezed(expected, 1)
    entries = _Entries(actual, expected, *comparison.tolerance, verdict.expected_rms)
    blocks = list(boxes(actual, expected))
    row_counts, column_counts = comparison.total(entries.counts, blocks, actual, expected).terms
    for region in _candidates(entries, row_counts, column_counts):
        if region.holds_the_difference(comparison, verdict.relative_error or 0.0):
            return Where(_listed(region.rows), _listed(region.columns), region.cross)
    return None


def _candidates(entries: _Entries, row_counts: Floats, column_counts: Floats) -> list[_Region]:
    """Return the regions that may hold the difference, given how many entries differ in each."""
    regions = []
    rows = row_counts > 0
    columns = column_counts > 0
    if rows.any() and not (rows.all() and columns.all()):
        regions.append(_Region(entries, rows, columns, cross=False))
    # One wrong feature of a factor spoils its row and its column, and so an entry of every other.
    full_rows = row_counts > row_counts.max() / 2
    full_columns = column_counts > column_counts.max() / 2
    if 0 < full_rows.mean() < 1 / 2 and 0 < full_columns.mean() < 1 / 2:
        regions.append(_Region(entries, full_rows, full_columns, cross=True))
    return regions


def _listed(mask: Array) -> list[int] | None:
    """Return the indices that `mask` picks, or None if it picks all."""
    return None if mask.all() else [int(index) for index in np.flatnonzero(mask)]
