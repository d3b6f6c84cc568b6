"""Views that put a recording's examples end to end: those of several ranks or passes."""

import math
from collections.abc import Sequence

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray, extent
from kfac_cli.model.views import View


class Combined(View):
    """A view of several `parts`."""

    def __init__(self, parts: Sequence[LazyArray], shape: Sequence[int]) -> None:
        super().__init__(parts[0], shape)
        self.parts = list(parts)

    @property
    def bases(self) -> list[LazyArray]:
        """Return the parts."""
        return self.parts


class Concatenated(Combined):
    """`parts` joined along their first axis. On the others, the shorter are padded with zeros."""

    def __init__(self, parts: Sequence[LazyArray]) -> None:
        lengths_by_axis = list(zip(*(part.shape for part in parts), strict=True))
        super().__init__(parts, [sum(lengths_by_axis[0]), *map(max, lengths_by_axis[1:])])

    def _read(self, box: Box) -> Array:
        blocks = []
        offset = 0
        for part in self.parts:
            rows = slice(max(0, box[0].start - offset), max(0, box[0].stop - offset))
            offset += part.shape[0]
            # `read` cuts the box off at the part's own edges.
            block = part.read((rows, *box[1:]))
            missing = np.subtract(extent(box)[1:], block.shape[1:])
            blocks.append(np.pad(block, [(0, 0), *((0, length) for length in missing)]))
        return np.concatenate(blocks)


class Summed(Combined):
    """The sum of `parts`, which have one shape, in float64."""

    def __init__(self, parts: Sequence[LazyArray]) -> None:
        super().__init__(parts, parts[0].shape)

    def _read(self, box: Box) -> Array:
        total = np.zeros(extent(box))
        for part in self.parts:
            total += part.read(box)
        return total


class Ones(LazyArray):
    """The mask of a batch that has no padding."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape, "uint8")

    def _read(self, box: Box) -> Array:
        return np.ones(extent(box), np.uint8)


class Repeated(View):
    """`base` [N, ...] as [N * times, ...], with each example so many `times` in a row."""

    def __init__(self, base: LazyArray, times: int) -> None:
        super().__init__(base, (base.shape[0] * times, *base.shape[1:]))
        self.times = times

    def _read(self, box: Box) -> Array:
        first = box[0].start // self.times
        last = math.ceil(box[0].stop / self.times)
        examples = np.arange(box[0].start, box[0].stop) // self.times
        return np.asarray(self.base.read((slice(first, last), *box[1:]))[examples - first])


class ByPass(View):
    """sqrt(K) times `base` [N, K, ...], as [N * K, ...], in float64.

    With that factor, a mean of g g^T over the N * K rows is the mean over examples of the sum over
    their K passes.
    """

    def __init__(self, base: LazyArray) -> None:
        examples, passes, *rest = base.shape
        super().__init__(base, (examples * passes, *rest))
        self.passes = passes

    def _read(self, box: Box) -> Array:
        values = np.empty(extent(box))
        row = box[0].start
        while row < box[0].stop:
            example, first_pass = divmod(row, self.passes)
            left = box[0].stop - row
            if first_pass == 0 and left >= self.passes:
                cuts = slice(example, example + left // self.passes), slice(0, self.passes)
            else:
                cuts = slice(example, example + 1), slice(first_pass, first_pass + left)
            block = self.base.read((*cuts, *box[1:]))
            rows = block.shape[0] * block.shape[1]
            done = row - box[0].start
            values[done : done + rows] = block.reshape(rows, *block.shape[2:])
            row += rows
        values *= math.sqrt(self.passes)
        return values
