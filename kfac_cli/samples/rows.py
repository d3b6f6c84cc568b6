"""An array seen as [samples, features], read a range of samples at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kfac_cli.errors import DimensionMismatchError
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, extent, relative
from kfac_cli.numerics.accumulate import Range, Total, block_rows, ranges
from kfac_cli.numerics.finite import require_finite
from kfac_cli.samples.geometry import Geometry


class Samples:
    """`array` with its features on `axis`. The other axes, the grid, count samples in C order."""

    def __init__(self, array: LazyArray, axis: int) -> None:
        self.array, self.axis = array, axis
        self.grid: Shape = array.shape[:axis] + array.shape[axis + 1 :]
        self.features = array.shape[axis]

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def rows(self, start: int, stop: int, checked: bool = True) -> Array:
        """[stop - start, features], as stored. If `checked`, NaN or Inf is an error."""
        parts = []
        for box in _range_boxes(self.grid, start, stop):
            values = self._values(box, checked)
            # Keeping the stored order avoids a transpose, and BLAS takes either.
            if self.axis == self.array.ndim - 1:
                parts.append(values.reshape(-1, self.features))
            else:
                lead = range(len(box))
                turned = values.transpose(*range(len(box), values.ndim), *lead)
                parts.append(turned.reshape(self.features, -1).T)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _values(self, box: Box, checked: bool) -> Array:
        """The samples in a box of the grid: [*box, features], the last perhaps split."""
        block = self.array.read((*box[: self.axis], slice(None), *box[self.axis :]))
        if checked:
            require_finite(block, self.array)
        return block if self.axis == block.ndim - 1 else np.moveaxis(block, self.axis, -1)


class Patches(Samples):
    """The patches of activations, in the order (c, k1, k2, ...), made as they are asked for."""

    def __init__(self, array: LazyArray, axis: int, geometry: Geometry) -> None:
        super().__init__(array, axis)
        self.geometry, self.channels, self.image = geometry, self.features, self.grid[1:]
        self.grid = (self.grid[0], *geometry.output_size(self.image))
        self.features = self.channels * geometry.taps

    def pixels(self, box: Box, checked: bool = True) -> Array:
        """The activations [n, *spatial, channels] in a box of examples and places."""
        return super()._values(box, checked)

    def _values(self, box: Box, checked: bool) -> Array:
        geometry, axes = self.geometry, range(self.geometry.axes)
        windows = sliding_window_view(
            self._padded(box, checked),
            tuple(map(geometry.reach, axes)),
            tuple(axis + 1 for axis in axes),
        )
        steps = (slice(None, None, geometry.step(axis)) for axis in axes)
        taps = (slice(None, None, -d if geometry.transposed else d) for d in geometry.dilation)
        return np.asarray(windows[:, *steps, :, *taps])

    def _padded(self, box: Box, checked: bool) -> Array:
        """All of the padded input that the outputs in `box` see: [n, *spatial, channels]."""
        cuts = [self.geometry.pieces(k, self.image[k], s) for k, s in enumerate(box[1:])]
        shape = box[0].stop - box[0].start, *(span for span, _ in cuts)
        if not all(pieces for _, pieces in cuts):
            return np.zeros((*shape, self.channels))
        bounds = tuple(
            slice(min(p.source.start for p in pieces), max(p.source.stop for p in pieces))
            for _, pieces in cuts
        )
        # A wrapped margin lies at the far end, and what is between need not be read.
        near = math.prod(extent(bounds)) <= 2 * math.prod(shape[1:])
        around, padded = self.pixels((box[0], *bounds), checked) if near else None, None
        for pieces in itertools.product(*(pieces for _, pieces in cuts)):
            if around is None:
                values = self.pixels((box[0], *(p.source for p in pieces)), checked)
            else:
                values = around[:, *relative([s.start for s in bounds], [p.source for p in pieces])]
            if padded is None:
                padded = (
                    np.moveaxis(np.zeros((self.channels, *shape), values.dtype), 0, -1)
                    if self.axis == 1
                    else np.zeros((*shape, self.channels), values.dtype)
                )
            turns = (slice(None, None, p.step) for p in pieces)
            padded[:, *(p.target for p in pieces)] = values[:, *turns]
        assert padded is not None
        return padded


def _range_boxes(grid: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that make up the flat range [start, stop) of `grid`, in order."""
    inner = math.prod(grid[1:])
    while start < stop:
        index, offset = divmod(start, inner)
        whole = 0 if offset else (stop - start) // inner
        if whole:
            yield (slice(index, index + whole), *(slice(0, n) for n in grid[1:]))
            start += whole * inner
        else:
            end = min(inner, offset + stop - start)
            for rest in _range_boxes(grid[1:], offset, end):
                yield (slice(index, index + 1), *rest)
            start += end - offset


def sample_tasks(
    measure: Callable[[int, int], Total], sides: Sequence[Samples], grid: Shape, result: int
) -> list[Range[Total]]:
    width = sum(side.features for side in sides)
    step = block_rows(grid, width, result)
    arrays = [side.array for side in sides]
    return ranges(measure, sides[0].count, step, arrays, 2 * step * width + 4 * result)


def require_same_features(batches: Sequence[Samples]) -> None:
    for samples in batches:
        if not samples.features:
            raise DimensionMismatchError(f"{samples.array.label} has no features: it is empty.")
        if samples.features != batches[0].features:
            raise DimensionMismatchError(
                f"{samples.array.label} has {samples.features} features but "
                f"{batches[0].array.label} has {batches[0].features}. "
                "The batches must all come from one layer."
            )
