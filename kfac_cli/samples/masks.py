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
    """A flag for each sample of a batch: 1 if it is real, and 0 if it is padding."""

    flags: Samples
    samples: int  # the number of real ones
    examples: int | None  # those with a real sample; None if nothing tells N from T

    @classmethod
    def over(cls, array: LazyArray, grid: Shape) -> "Mask":
        """Read and check the mask `array`, for a layer whose samples have the shape `grid`.

        It is [N, T], or has the shape of `grid`.
        """
        if not _covers(array, grid):
            raise DimensionMismatchError(
                f"the mask {array.label} is {dims(array.shape)}, but the layer's output has "
                f"{dims(grid)} positions. It must be [N, T], with 1 for a real position."
            )
        flags = Samples(Unsqueezed(array, array.ndim), array.ndim)
        examples = 0
        if len(grid) > 1:
            examples = grid[0]
        elif array.ndim > 1:
            examples = array.shape[0]

        samples = 0
        has_real_sample = np.zeros(examples, bool)
        for start in range(0, array.size, arrays.BLOCK):
            real = _real_indices(flags, start, min(start + arrays.BLOCK, array.size), array.label)
            samples += len(real)
            if examples:
                has_real_sample[real // (array.size // examples)] = True
        return cls(flags, samples, int(has_real_sample.sum()) if examples else None)

    def kept(self, start: int, stop: int) -> Array:
        """Return whether each of the samples [start, stop) is real, as [stop - start] booleans."""
        return np.asarray(self.flags.rows(start, stop, checked=False).ravel() != 0)


def _covers(mask: LazyArray, grid: Shape) -> bool:
    """Return whether `mask` has one flag for each sample of `grid`, in the same order."""
    if mask.ndim == 0 or mask.size != math.prod(grid):
        return False
    fewest_axes = min(mask.ndim, len(grid))
    if fewest_axes == 1:
        return True
    if fewest_axes == 2 and mask.shape[0] == grid[0]:
        return True  # [N, H * W] against [N, H, W]
    return [n for n in mask.shape if n != 1] == [n for n in grid if n != 1]


def _real_indices(flags: Samples, start: int, stop: int, label: str) -> Array:
    """Return the indices of the real samples in [start, stop). Raise unless all are 0 or 1."""
    values = flags.rows(start, stop, checked=False).ravel()
    invalid = values[(values != 0) & (values != 1)]
    if invalid.size:
        raise InvalidParameterError(
            f"the mask {label} holds {invalid[0]:g}. It must have 1 for a real position "
            "and 0 for padding."
        )
    return start + np.flatnonzero(values)


class Unpadded(View):
    """An Embedding's mask: 1 where the id in `base` is not `padding_id`, and `mask` keeps it."""

    def __init__(self, base: LazyArray, padding_id: int, mask: LazyArray | None) -> None:
        super().__init__(base, base.shape)
        self.padding_id = padding_id
        self.mask = mask

    def _read(self, box: Box) -> Array:
        real = self.base.read(box) != self.padding_id
        if self.mask is None:
            return np.asarray(real)
        # A product keeps any flag that is neither 0 nor 1, so that it is still refused.
        return np.asarray(real * self.mask.read(box))
