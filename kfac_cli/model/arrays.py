"""The lazy array that every format and layout yields, and the boxes in which it is read.

A box is a tuple of slices, one for each axis. A block is the values that lie in one box.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Shape = tuple[int, ...]
Box = tuple[slice, ...]

# Entries in a block. Smaller ones lose more to the interpreter than they gain from the cache.
BLOCK = 2**19
UNNAMED = "the array"


class LazyArray(ABC):
    """A shape and a stored type, whose values are read a box at a time.

    Instances are small and can be pickled, so that a worker can read the same data.
    A subclass implements `_read`.
    """

    label = UNNAMED  # how messages name it
    unit = 1.0  # what the stored values were multiplied by
    row_major = True  # are blocks along the first axis the cheap ones to read?
    concurrent = True  # do several threads read faster than one?

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape: Shape = tuple(int(length) for length in shape)
        self.dtype = dtype

    @property
    def ndim(self) -> int:
        """Return the number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """Return the number of entries."""
        return math.prod(self.shape)

    def name_as(self, label: str) -> None:
        """Set how messages name the array."""
        self.label = label

    def read(self, box: Box = ()) -> Array:
        """Return the values in `box`. Axes that it leaves out at the end are read whole.

        The values come in native byte order, and bfloat16 comes as float32. They may share
        memory with the source, so callers must not change them.
        """
        if not box:
            return self._read(tuple(slice(0, length) for length in self.shape))
        padded = box + (slice(None),) * (self.ndim - len(box))
        explicit = []
        for cut, length in zip(padded, self.shape, strict=True):
            start, stop, _ = cut.indices(length)
            explicit.append(slice(start, stop))
        return self._read(tuple(explicit))

    @abstractmethod
    def _read(self, box: Box) -> Array:
        """Return what `read` does, given an explicit start and stop on every axis."""

    def scan(self, cuts: Iterable[Box]) -> Iterator[tuple[Box, Array]]:
        """Yield each box of `cuts` with its values. A box has a start and a stop on every axis.

        Where a format has a checksum, this tests it in the same pass, and raises at the end. So
        a caller must take every box before it trusts any.
        """
        for box in cuts:
            yield box, self._read(box)

    def load(self) -> Floats:
        """Return a fresh float64 copy of the whole array, with no second copy on the way."""
        values = np.empty(self.shape)
        for box, block in self.scan(boxes(self)):
            values[box] = block
        return values


class InMemory(LazyArray):
    """A NumPy array with the interface of a lazy one. Its `values` are not copied."""

    def __init__(self, values: Array, label: str = "the result") -> None:
        super().__init__(values.shape, values.dtype.name)
        self.values = values
        self.label = label

    def _read(self, box: Box) -> Array:
        return np.asarray(self.values[box])


def extent(box: Box) -> Shape:
    """Return the shape of `box`, which has a start and a stop on every axis."""
    return tuple(cut.stop - cut.start for cut in box)


def relative(origin: Sequence[int], box: Sequence[slice]) -> Box:
    """Return `box` with its indices counted from `origin`: [5:8] from 4 is [1:4]."""
    return tuple(
        slice(cut.start - first, cut.stop - first) for cut, first in zip(box, origin, strict=True)
    )


def boxes(*arrays: LazyArray) -> Iterator[Box]:
    """Yield boxes that cover `arrays` of one shape, cut to suit the way they are stored."""
    shape = arrays[0].shape
    if all(array.row_major for array in arrays):
        return row_boxes(shape)
    # Near-cubes give long runs whichever axis is the fastest.
    steps = list(shape)
    while math.prod(steps) > 2 * BLOCK:
        longest = steps.index(max(steps))
        steps[longest] = (steps[longest] + 1) // 2
    return _grid(shape, steps)


def row_boxes(shape: Shape, entries: int = 0) -> Iterator[Box]:
    """Yield boxes that cover `shape` in C order, each of at most `entries` (BLOCK if 0)."""
    steps: list[int] = []
    room = entries or BLOCK
    for length in reversed(shape):
        steps.insert(0, max(1, min(length, room)))
        room //= max(1, length)
    return _grid(shape, steps)


def _grid(shape: Shape, steps: Sequence[int]) -> Iterator[Box]:
    """Yield the boxes of shape `steps` that tile `shape`. The last on an axis may be shorter."""
    if 0 in shape:
        return iter(())
    cuts_by_axis = []
    for length, step in zip(shape, steps, strict=True):
        starts = range(0, length, step)
        cuts_by_axis.append([slice(start, min(start + step, length)) for start in starts])
    return itertools.product(*cuts_by_axis)


def upper_tiles(width: int, tile: int = 128) -> Iterator[tuple[slice, slice]]:
    """Yield the (rows, columns) of the tiles on and above the diagonal of a [width, width] matrix.

    The default tile is small enough that transposing one stays in the cache. The last slices
    may run past `width`.
    """
    for top in range(0, width, tile):
        for left in range(top, width, tile):
            yield slice(top, top + tile), slice(left, left + tile)


def is_square(shape: Shape) -> bool:
    """Return whether `shape` is that of a [d, d] matrix or a [k, d, d] stack, and not empty."""
    return len(shape) in (2, 3) and shape[-1] == shape[-2] and 0 not in shape


def triangle_width(entries: int) -> int | None:
    """Return the n for which n (n + 1) / 2 = `entries`, or None if there is none.

    That is the width of the matrix whose triangle, diagonal included, has so many entries.
    """
    width = (math.isqrt(8 * entries + 1) - 1) // 2
    return width if width * (width + 1) // 2 == entries else None
