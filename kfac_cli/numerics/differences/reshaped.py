"""An array read in another shape, a block at a time."""

import math

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, extent
from kfac_cli.model.views import View


class Reshaped(View):
    """`base.reshape(shape)`: the same entries, in row-major order."""

    def __init__(self, base: LazyArray, shape: Shape) -> None:
        super().__init__(base, shape)
        self.row_major = True

    def _read(self, box: Box) -> Array:
        lengths = extent(box)
        if 0 in lengths:
            return np.empty(lengths)
        first = _position([cut.start for cut in box], self.shape)
        last = _position([cut.stop - 1 for cut in box], self.shape)
        if last + 1 - first == math.prod(lengths):
            runs = [self.base.read(run).ravel() for run in _run(self.base.shape, first, last + 1)]
            return np.concatenate(runs).reshape(lengths)
        # The box is not one run of entries, so it is read a slice at a time.
        axis = next(axis for axis, length in enumerate(lengths) if length > 1)
        slices = []
        for index in range(box[axis].start, box[axis].stop):
            slices.append(self._read((*box[:axis], slice(index, index + 1), *box[axis + 1 :])))
        return np.concatenate(slices, axis)


def flat(array: LazyArray) -> LazyArray:
    """Return a view of `array` as a vector, in row-major order."""
    return Reshaped(array, (array.size,))


def _position(index: list[int], shape: Shape) -> int:
    """Return how many entries come before `index` in row-major order."""
    position = 0
    for coordinate, length in zip(index, shape, strict=True):
        position = position * length + coordinate
    return position


def _run(shape: Shape, start: int, stop: int) -> list[Box]:
    """Return the boxes that hold the entries [start, stop) of `shape`, in row-major order."""
    if not shape:
        return [()]
    row_size = math.prod(shape[1:])
    run: list[Box] = []
    while start < stop:
        row, offset = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if offset == 0 and whole_rows:
            run.append((slice(row, row + whole_rows),))
            start += whole_rows * row_size
        else:
            length = min(stop - start, row_size - offset)
            for inner in _run(shape[1:], offset, offset + length):
                run.append((slice(row, row + 1), *inner))
            start += length
    return run
