"""The lazy array that every format and layout yields, and the views built on it."""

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
    """

    label = UNNAMED  # how messages name it
    unit = 1.0  # what the stored values were multiplied by
    row_major = True  # are blocks along the first axis the cheap ones to read?
    concurrent = True  # do several threads read faster than one?

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape: Shape = tuple(int(n) for n in shape)
        self.dtype = dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def name_as(self, label: str) -> None:
        """Set how messages name it."""
        self.label = label

    def read(self, box: Box = ()) -> Array:
        """The values in `box`, which may leave out trailing axes. Callers must not change them.

        They come in native byte order, and bfloat16 comes as float32.
        """
        if not box:
            return self._read(tuple(slice(0, n) for n in self.shape))
        whole = box + (slice(None),) * (self.ndim - len(box))
        return self._read(
            tuple(slice(*s.indices(n)[:2]) for s, n in zip(whole, self.shape, strict=True))
        )

    @abstractmethod
    def _read(self, box: Box) -> Array:
        """As `read`, given an explicit start and stop on every axis."""

    def scan(self, cuts: Iterable[Box]) -> Iterator[tuple[Box, Array]]:
        """Yield each box with its values. The boxes have a start and a stop on every axis.

        Where a format has a checksum, this tests it in the same pass, and raises at the end. So
        a caller must take every box before it trusts any.
        """
        for box in cuts:
            yield box, self._read(box)

    def load(self) -> Floats:
        """A fresh float64 copy of the whole array, with no second copy on the way."""
        values = np.empty(self.shape)
        for box, block in self.scan(boxes(self)):
            values[box] = block
        return values


class InMemory(LazyArray):
    def __init__(self, values: Array, label: str = "the result") -> None:
        super().__init__(values.shape, values.dtype.name)
        self.values, self.label = values, label

    def _read(self, box: Box) -> Array:
        return np.asarray(self.values[box])


def extent(box: Box) -> Shape:
    return tuple(s.stop - s.start for s in box)


def relative(origin: Sequence[int], box: Sequence[slice]) -> Box:
    """`box` as seen from the index `origin`."""
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, origin, strict=True))


def boxes(*arrays: LazyArray) -> Iterator[Box]:
    """Boxes that cover arrays of one shape, cut to suit the way they are stored."""
    shape = arrays[0].shape
    if all(array.row_major for array in arrays):
        return row_boxes(shape)
    # Near-cubes give long runs whichever axis is the fastest.
    steps = list(shape)
    while math.prod(steps) > 2 * BLOCK:
        longest = steps.index(max(steps))
        steps[longest] = -(-steps[longest] // 2)
    return _grid(shape, steps)


def row_boxes(shape: Shape, entries: int = 0) -> Iterator[Box]:
    """Boxes of about `entries` that follow one another in C order."""
    steps, room = [], entries or BLOCK
    for length in reversed(shape):
        steps.append(max(1, min(length, room)))
        room //= max(1, length)
    return _grid(shape, steps[::-1])


def _grid(shape: Shape, steps: Sequence[int]) -> Iterator[Box]:
    if 0 in shape:
        return iter(())
    cuts = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, steps, strict=True)
    ]
    return itertools.product(*cuts)


def upper_tiles(width: int, tile: int = 128) -> Iterator[tuple[slice, slice]]:
    """Tiles on and above the diagonal, small enough that transposing one stays in cache."""
    for i in range(0, width, tile):
        for j in range(i, width, tile):
            yield slice(i, i + tile), slice(j, j + tile)


def is_square(shape: Shape) -> bool:
    """Is this a [d, d] matrix or a [k, d, d] stack, with something in it?"""
    return len(shape) in (2, 3) and shape[-1] == shape[-2] and 0 not in shape


def triangle_width(entries: int) -> int | None:
    """The n for which a triangle of an [n, n] matrix has so many `entries`."""
    width = (math.isqrt(8 * entries + 1) - 1) // 2
    return width if width * (width + 1) // 2 == entries else None
