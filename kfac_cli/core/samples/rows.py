"""An array seen as [samples, features], read a range of samples at a time."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kfac_cli.core.samples.geometry import Geometry
from kfac_cli.core.survey import require_finite
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape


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
    """The patches of 4-D activations, in the order (c, kh, kw), made as they are asked for."""

    def __init__(self, array: LazyArray, axis: int, geometry: Geometry) -> None:
        super().__init__(array, axis)
        self.geometry, self.channels = geometry, self.features
        self.image = self.grid[1], self.grid[2]
        self.grid = (self.grid[0], *geometry.output_size(self.image))
        self.features = self.channels * geometry.taps

    def pixels(self, box: Box) -> Array:
        """The activations [n, h, w, channels] in a box of (example, row, column)."""
        return super()._values(box, checked=True)

    def _values(self, box: Box, checked: bool) -> Array:
        geometry = self.geometry
        inside, margins = [], []
        for axis, outputs in enumerate(box[1:]):
            stride, padding = geometry.stride[axis], geometry.padding[axis]
            first = outputs.start * stride - padding
            last = (outputs.stop - 1) * stride - padding + geometry.reach(axis)
            low, high = (min(max(edge, 0), self.image[axis]) for edge in (first, last))
            before = min(max(low - first, 0), last - first)
            inside.append(slice(low, high))
            margins.append((before, last - first - before - (high - low)))
        pixels = self.pixels((box[0], *inside))
        if self.axis == 1:
            padded = np.pad(np.moveaxis(pixels, -1, 0), [(0, 0), (0, 0), *margins])
            padded = np.moveaxis(padded, 0, -1)
        else:
            padded = np.pad(pixels, [(0, 0), *margins, (0, 0)])
        reach = geometry.reach(0), geometry.reach(1)
        windows = sliding_window_view(padded, reach, axis=(1, 2))
        (sh, sw), (dh, dw) = geometry.stride, geometry.dilation
        return np.asarray(windows[:, ::sh, ::sw, :, ::dh, ::dw])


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
