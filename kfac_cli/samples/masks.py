"""Which samples are real, and which are padding."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model import arrays
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape
from kfac_cli.model.views import Unsqueezed, View
from kfac_cli.samples.rows import Samples
from kfac_cli.text import dims


class Mask(NamedTuple):
    """A flag for each sample. An example with no real position is no example."""

    flags: Samples
    samples: int
    examples: int | None

    @classmethod
    def over(cls, array: LazyArray, grid: Shape) -> "Mask":
        """`array` is [N, T] or has the shape of `grid`, the samples of the layer's output."""
        ones = tuple(n for n in array.shape if n != 1), tuple(n for n in grid if n != 1)
        flat = min(array.ndim, len(grid)) == 1
        merged = min(array.ndim, len(grid)) == 2 and array.shape[0] == grid[0]
        if (
            array.size != math.prod(grid)
            or not array.ndim
            or not (flat or merged or ones[0] == ones[1])
        ):
            raise DimensionMismatchError(
                f"the mask {array.label} is {dims(array.shape)}, but the layer's output has "
                f"{dims(grid)} positions. It must be [N, T], with 1 for a real position."
            )
        flags, total = Samples(Unsqueezed(array, array.ndim), array.ndim), array.size
        number = next((shape[0] for shape in (grid, array.shape) if len(shape) > 1), None)
        samples, seen = 0, np.zeros(number or 0, bool)
        for start in range(0, total, arrays.BLOCK):
            values = flags.rows(start, min(start + arrays.BLOCK, total), checked=False).ravel()
            if (odd := values[(values != 0) & (values != 1)]).size:
                raise InvalidParameterError(
                    f"the mask {array.label} holds {odd[0]:g}. It must have 1 for a real position "
                    "and 0 for padding."
                )
            real = start + np.flatnonzero(values)
            samples += len(real)
            if number:
                seen[real // (total // number)] = True
        return cls(flags, samples, int(seen.sum()) if number else None)

    def kept(self, start: int, stop: int) -> Array:
        """[stop - start] booleans."""
        return np.asarray(self.flags.rows(start, stop, checked=False).ravel() != 0)


class Unpadded(View):
    """The mask of the `base` ids that are not `padding`, and that `mask` keeps."""

    def __init__(self, base: LazyArray, padding: int, mask: LazyArray | None) -> None:
        super().__init__(base, base.shape)
        self.padding, self.mask = padding, mask

    def _read(self, box: Box) -> Array:
        real = self.base.read(box) != self.padding
        return np.asarray(real * self.mask.read(box) if self.mask else real)
