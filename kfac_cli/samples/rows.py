"""An array seen as [samples, features], read a range of samples at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kfac_cli.errors import DimensionMismatchError
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape
from kfac_cli.numerics.accumulate import Range, Total, block_rows, ranges
from kfac_cli.numerics.finite import require_finite


class Samples:
    """`array` with its features on `axis`. The other axes, the grid, count samples in C order.

    So [N, C, H, W] with `axis` 1 has the grid [N, H, W], and N * H * W samples of C features.
    """

    def __init__(self, array: LazyArray, axis: int) -> None:
        self.array = array
        self.axis = axis
        self.grid: Shape = array.shape[:axis] + array.shape[axis + 1 :]
        self.features = array.shape[axis]

    @property
    def count(self) -> int:
        """Return the number of samples, padding included."""
        return math.prod(self.grid)

    def rows(self, start: int, stop: int, checked: bool = True) -> Array:
        """Read the samples [start, stop) as [stop - start, features], in their stored type.

        If `checked`, NaN or Inf is an error.
        """
        pieces = []
        for box in _range_boxes(self.grid, start, stop):
            values = self._values(box, checked)
            # Keeping the stored order in memory avoids a transpose, and BLAS takes either order.
            if self.axis == self.array.ndim - 1:
                pieces.append(values.reshape(-1, self.features))
            else:
                grid_axes = range(len(box))
                feature_axes = range(len(box), values.ndim)
                features_first = values.transpose(*feature_axes, *grid_axes)
                pieces.append(features_first.reshape(self.features, -1).T)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _values(self, box: Box, checked: bool) -> Array:
        """Read a box of the grid as [*box, features]. A subclass may split the last axis."""
        values = self.array.read((*box[: self.axis], slice(None), *box[self.axis :]))
        if checked:
            require_finite(values, self.array)
        if self.axis == values.ndim - 1:
            return values
        return np.moveaxis(values, self.axis, -1)


def _range_boxes(grid: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield, in order, the few boxes that make up the flat range [start, stop) of `grid`.

    In a grid [3, 4], the range [2, 9) is the end of row 0, all of row 1 and the start of row 2.
    """
    row_size = math.prod(grid[1:])
    while start < stop:
        row, offset = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if offset == 0 and whole_rows:
            yield (slice(row, row + whole_rows), *(slice(0, length) for length in grid[1:]))
            start += whole_rows * row_size
        else:
            end = min(row_size, offset + stop - start)
            for box_in_row in _range_boxes(grid[1:], offset, end):
                yield (slice(row, row + 1), *box_in_row)
            start += end - offset


def sample_tasks(
    measure: Callable[[int, int], Total],
    sides: Sequence[Samples],
    grid: Shape,
    result_entries: int,
) -> list[Range[Total]]:
    """Return tasks that between them call `measure(start, stop)` on every sample of `grid`.

    `sides` are what `measure` reads, and `result_entries` is the size of what it returns. The two
    decide how many samples one call takes, and how much memory a task is expected to need.
    """
    width = sum(side.features for side in sides)
    step = block_rows(grid, width, result_entries)
    # A block is held as stored and as float64, beside the results that are being merged.
    working_entries = 2 * step * width + 4 * result_entries
    return ranges(measure, sides[0].count, step, [side.array for side in sides], working_entries)


def require_same_features(batches: Sequence[Samples]) -> None:
    """Raise unless every batch has the same number of features, and at least one."""
    first = batches[0]
    for samples in batches:
        if not samples.features:
            raise DimensionMismatchError(f"{samples.array.label} has no features: it is empty.")
        if samples.features != first.features:
            raise DimensionMismatchError(
                f"{samples.array.label} has {samples.features} features but "
                f"{first.array.label} has {first.features}. "
                "The batches must all come from one layer."
            )
