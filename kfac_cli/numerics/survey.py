"""One pass over an array of any shape and size, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, boxes, is_square
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.norms import frobenius, ratio, skew_norm
from kfac_cli.numerics.stats import ArrayStats

# The width of a tile. Not a power of two, whose columns would all fall on the same few lines of
# the cache.
TILE = 776


@dataclass(frozen=True, slots=True, kw_only=True)
class Survey(ArrayStats):
    """An array's stats and its range. A stack [k, d, d] has one asymmetry, and no trace."""

    min: float | None  # None if it is empty, as is `max`
    max: float | None
    zero_rows: int | None  # None unless it is a matrix or a stack


@np.errstate(all="ignore")
def survey(array: LazyArray) -> Survey:
    """Return the survey of `array`. Each entry is read once, and it is never held whole."""
    totals = _Totals(array.shape)
    trace = math.nan
    asymmetry = math.nan
    if is_square(array.shape):
        diagonal_sum, skew = _scan_square(array, totals)
        if array.ndim == 2:
            trace = diagonal_sum
        if not totals.bad.total:
            asymmetry = ratio(skew, totals.frobenius)
    else:
        for box, block in array.scan(boxes(array)):
            totals.add(block, box)
    return Survey(
        shape=array.shape,
        dtype=array.dtype,
        bad=totals.bad,
        # hypot gives inf for NaN beside Inf.
        frobenius=math.nan if totals.bad.nans else totals.frobenius,
        trace=trace,
        asymmetry=asymmetry,
        min=float(totals.min) if array.size else None,
        max=float(totals.max) if array.size else None,
        zero_rows=totals.zero_rows.count if totals.zero_rows else None,
    )


class _Totals:
    """The running totals of a pass over an array of `shape`."""

    def __init__(self, shape: Shape) -> None:
        self.bad = BadValues()
        self.frobenius = 0.0
        self.min = math.inf
        self.max = -math.inf
        has_rows = len(shape) == 2 or is_square(shape)
        self.zero_rows = _ZeroRows(shape) if has_rows else None

    def add(self, block: Array, box: Box) -> None:
        """Take in `block`, which was read from `box`."""
        norm = frobenius(block)
        if not math.isfinite(norm):
            self.bad.add(block, box)
        self.frobenius = math.hypot(self.frobenius, norm)
        # Unlike Python's min and max, NumPy's keep a NaN.
        self.min = np.minimum(self.min, float(block.min()))
        self.max = np.maximum(self.max, float(block.max()))
        if self.zero_rows:
            self.zero_rows.add(block, box)


class _ZeroRows:
    """Counts the rows that are all zero, with one bit of state for each unfinished row."""

    def __init__(self, shape: Shape) -> None:
        self.width = shape[-1]
        self.count = math.prod(shape[:-1])  # each row counts until it shows an entry
        self.unfinished: dict[Shape, Array] = {}

    def add(self, block: Array, box: Box) -> None:
        """Take in `block`, which was read from `box`. A row's last columns must come last."""
        first_row = tuple(cut.start for cut in box[:-1])
        has_entry = np.asarray(block.any(axis=-1)) | self.unfinished.pop(first_row, False)
        if box[-1].stop == self.width:
            self.count -= int(np.count_nonzero(has_entry))
        else:
            self.unfinished[first_row] = has_entry


def _scan_square(array: LazyArray, totals: _Totals) -> tuple[float, float]:
    """Add a matrix [d, d] or a stack [k, d, d] to `totals`, each tile with its mirror image.

    Return the sum of its diagonal entries, and ||M - M^T||_F.
    """
    diagonal_sum = 0.0
    skew = 0.0
    for box, tile in array.scan(_upper_tiles(array.shape)):
        totals.add(tile, box)
        *members, rows, columns = box
        if rows == columns:
            skew = math.hypot(skew, skew_norm(tile, tile))
            diagonal_sum += float(np.trace(tile, axis1=-2, axis2=-1, dtype=np.float64).sum())
        else:
            mirror_box = (*members, columns, rows)
            mirror = array.read(mirror_box)
            totals.add(mirror, mirror_box)
            gap = skew_norm(tile, mirror)
            skew = math.hypot(skew, gap, gap)  # it shows on both sides of the diagonal
    return diagonal_sum, skew


def _upper_tiles(shape: Shape) -> Iterator[Box]:
    """Yield the tiles on and above the diagonal. One tile takes several narrow matrices."""
    width = shape[-1]
    cuts = [slice(i, min(i + TILE, width)) for i in range(0, width, TILE)]
    leading_boxes: list[Box] = [()]
    if len(shape) == 3:
        depth = max(1, TILE**2 // width**2)
        leading_boxes = [(slice(k, min(k + depth, shape[0])),) for k in range(0, shape[0], depth)]
    for members in leading_boxes:
        for i, rows in enumerate(cuts):
            for columns in cuts[i:]:
                yield (*members, rows, columns)
