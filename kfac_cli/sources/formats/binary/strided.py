"""Arrays that lie in a file as plain strided bytes, which is how most formats keep them.

They are read with `preadv`, not mapped: mapped pages count as the process's memory, and a file
that shrinks under a map kills it.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from kfac_cli.errors import LimitError, SourceError
from kfac_cli.limits import MAX_AXES, require_backed
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, extent
from kfac_cli.sources.formats.binary.checksum import Checksum, RunningSum
from kfac_cli.sources.formats.binary.elements import Element
from kfac_cli.sources.formats.binary.files import reading, truncated

# A gap of this many bytes costs about as much to read through as to skip with another call.
GAP = 2**14
# The most bytes, gaps included, that are read into a buffer with one call.
MAX_SPAN = 2**23
# No real axis is this long: it would take hundreds of terabytes.
MAX_LENGTH = 2**48


class Bytes(Protocol):
    """Bytes that can be read at any offset: a file, or a member of a zip archive."""

    def open(self) -> AbstractContextManager[tuple[int, int]]:
        """Yield a file descriptor, and the position in it at which the bytes start."""


def c_strides(shape: Sequence[int]) -> Shape:
    """Return the strides, in elements, of an array of `shape` whose last axis is the fastest."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: Sequence[int]) -> Shape:
    """Return the strides, in elements, of an array of `shape` whose first axis is the fastest."""
    return tuple(math.prod(shape[:axis]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from an array's first to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def require_shape(shape: Sequence[object]) -> None:
    """Raise an error unless `shape`, as a header gave it, is a short list of possible lengths."""
    if len(shape) > MAX_AXES:
        raise LimitError(f"it has {len(shape)} axes; the limit is {MAX_AXES}.")
    if not all(type(length) is int and 0 <= length < MAX_LENGTH for length in shape):
        raise SourceError(f"its header is damaged: {list(shape)} is not a shape.")


class Strided(LazyArray):
    """An array that starts `offset` bytes into `data`.

    `strides` are in elements, and are those of C order unless they are given.
    """

    def __init__(
        self,
        data: Bytes,
        offset: int,
        element: Element,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> None:
        require_shape(shape)
        super().__init__(shape, element.name)
        self.data = data
        self.offset = offset
        self.element = element
        self.strides = c_strides(shape) if strides is None else tuple(strides)
        # The stride of an axis of length 1 means nothing.
        steps = [stride for length, stride in zip(shape, self.strides, strict=True) if length > 1]
        self.row_major = steps == sorted(steps, reverse=True)
        self.stored_bytes = span(shape, self.strides) * element.raw.itemsize
        require_backed(self.size * element.raw.itemsize, self.stored_bytes)

    def _read(self, box: Box) -> Array:
        # Unpacking runs the scan to its end, where the checksum is tested.
        [(_, values)] = self.scan([box])
        return values

    def scan(self, cuts: Iterable[Box]) -> Iterator[tuple[Box, Array]]:
        """Yield each box of `cuts` with its values, then test the checksum if there is one.

        A checksum covers all of `data`, so what `cuts` leave out is read too, but only once.
        """
        with reading(self.label), self.data.open() as (descriptor, start):
            checksum: Checksum | None = getattr(self.data, "checksum", None)
            running = checksum.start() if checksum else None
            for box in cuts:
                yield box, self._read_box(descriptor, start, box, running)
            if running:
                running.finish(descriptor, start)

    def _read_box(self, descriptor: int, start: int, box: Box, running: RunningSum | None) -> Array:
        """Return the values in `box`, and add their bytes to `running` if they have no gaps.

        `start` is where `data` begins in the file `descriptor`.
        """
        itemsize = self.element.raw.itemsize
        lengths = extent(box)
        axes = range(len(box))
        skipped = sum(cut.start * stride for cut, stride in zip(box, self.strides, strict=True))
        position = self.offset + itemsize * skipped
        # Working in the stored order makes each call to the kernel as long as it can be.
        stored_order = sorted(axes, key=lambda axis: -self.strides[axis])
        raw = np.empty([lengths[axis] for axis in stored_order], self.element.raw)
        byte_strides = tuple(self.strides[axis] * itemsize for axis in stored_order)
        if raw.size:
            _gather(descriptor, start + position, byte_strides, raw)
            if running and _is_dense(raw, byte_strides):
                running.add(descriptor, start, position, _bytes_of(raw))
        original_order = [stored_order.index(axis) for axis in axes]
        return self.element.decode(raw).transpose(original_order)


def _bytes_of(array: Array) -> memoryview:
    """Return a writable view of the memory of the contiguous `array`."""
    return array.reshape(-1).view(np.uint8).data


def _is_dense(out: Array, strides: Shape, first_axis: int = 0) -> bool:
    """Return whether, from `first_axis` on, bytes at `strides` lie as in the contiguous `out`."""
    axes = range(first_axis, out.ndim)
    return all(out.shape[axis] == 1 or strides[axis] == out.strides[axis] for axis in axes)


def _gather(descriptor: int, origin: int, strides: Shape, out: Array) -> None:
    """Fill the contiguous `out` from the file, starting at the byte `origin`.

    `strides` are in bytes, the largest first. A row is one index of the first axis.
    """
    if _is_dense(out, strides):
        _fill(descriptor, origin, _bytes_of(out))
        return
    row_stride = strides[0]
    spanned_bytes = span(out.shape, strides) - 1 + out.itemsize
    gap = row_stride - span(out.shape[1:], strides[1:])
    rows_are_close = len(out) > 1 and gap <= GAP
    if rows_are_close and spanned_bytes <= MAX_SPAN:
        buffer = np.empty(spanned_bytes, np.uint8)
        _fill(descriptor, origin, buffer.data)
        out[...] = np.ndarray(out.shape, out.dtype, buffer, strides=strides)
    elif rows_are_close:
        half = len(out) // 2
        _gather(descriptor, origin, strides, out[:half])
        _gather(descriptor, origin + half * row_stride, strides, out[half:])
    elif _is_dense(out, strides, first_axis=1):
        target = _bytes_of(out)
        row_bytes = out.nbytes // len(out)
        for i in range(len(out)):
            _fill(descriptor, origin + i * row_stride, target[i * row_bytes : (i + 1) * row_bytes])
    else:
        for i, row in enumerate(out):
            _gather(descriptor, origin + i * row_stride, strides[1:], row)


def _fill(descriptor: int, position: int, target: memoryview) -> None:
    """Fill `target` with the file's bytes from `position`. Raise SourceError if they run out."""
    while target:
        received = os.preadv(descriptor, [target], position)
        if not received:
            raise truncated(position + len(target), os.fstat(descriptor).st_size)
        position += received
        target = target[received:]
