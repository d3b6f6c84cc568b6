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
MAX_SPAN = 2**23


class Bytes(Protocol):
    def open(self) -> AbstractContextManager[tuple[int, int]]:
        """A file descriptor, and the position in it at which the bytes start."""


def c_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def require_shape(shape: Sequence[object]) -> None:
    if len(shape) > MAX_AXES:
        raise LimitError(f"it has {len(shape)} axes; the limit is {MAX_AXES}.")
    if not all(type(n) is int and 0 <= n < 2**48 for n in shape):
        raise SourceError(f"its header is damaged: {list(shape)} is not a shape.")


class Strided(LazyArray):
    """`offset` is in bytes and `strides` in elements."""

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
        self.data, self.offset, self.element = data, offset, element
        self.strides = c_strides(shape) if strides is None else tuple(strides)
        steps = [stride for n, stride in zip(shape, self.strides, strict=True) if n > 1]
        self.row_major = steps == sorted(steps, reverse=True)
        self.stored_bytes = span(shape, self.strides) * element.raw.itemsize
        require_backed(self.size * element.raw.itemsize, self.stored_bytes)

    def _read(self, box: Box) -> Array:
        ((_, values),) = self.scan([box])
        return values

    def scan(self, cuts: Iterable[Box]) -> Iterator[tuple[Box, Array]]:
        """A checksum covers all of `data`, so what `cuts` leave out is read too, but only once."""
        with reading(self.label), self.data.open() as (descriptor, start):
            checksum: Checksum | None = getattr(self.data, "checksum", None)
            running = checksum.start() if checksum else None
            for box in cuts:
                yield box, self._read_box(descriptor, start, box, running)
            if running:
                running.finish(descriptor, start)

    def _read_box(self, descriptor: int, start: int, box: Box, running: RunningSum | None) -> Array:
        size, strides, lengths = self.element.raw.itemsize, self.strides, extent(box)
        skipped = sum(s.start * stride for s, stride in zip(box, strides, strict=True))
        position = self.offset + size * skipped
        # Working in the stored order makes each call to the kernel as long as it can be.
        order = sorted(range(len(box)), key=lambda axis: -strides[axis])
        raw = np.empty([lengths[axis] for axis in order], self.element.raw)
        byte_strides = tuple(strides[axis] * size for axis in order)
        if raw.size:
            _gather(descriptor, start + position, byte_strides, raw)
            if running and _is_dense(raw, byte_strides):
                running.add(descriptor, start, position, raw.reshape(-1).view(np.uint8).data)
        return self.element.decode(raw).transpose([order.index(axis) for axis in range(len(box))])


def _is_dense(out: Array, strides: Shape, first_axis: int = 0) -> bool:
    """From `first_axis` on, do bytes at `strides` lie as they do in the contiguous `out`?"""
    axes = range(first_axis, out.ndim)
    return all(out.shape[k] == 1 or strides[k] == out.strides[k] for k in axes)


def _gather(descriptor: int, origin: int, strides: Shape, out: Array) -> None:
    """Fill the contiguous `out` from bytes at the descending byte `strides`."""
    if _is_dense(out, strides):
        _fill(descriptor, origin, out.reshape(-1).view(np.uint8).data)
        return
    length = span(out.shape, strides) - 1 + out.itemsize
    gap = strides[0] - span(out.shape[1:], strides[1:])
    if len(out) > 1 and gap <= GAP and length <= MAX_SPAN:
        buffer = np.empty(length, np.uint8)
        _fill(descriptor, origin, buffer.data)
        out[...] = np.ndarray(out.shape, out.dtype, buffer, strides=strides)
    elif len(out) > 1 and gap <= GAP:
        half = len(out) // 2
        _gather(descriptor, origin, strides, out[:half])
        _gather(descriptor, origin + half * strides[0], strides, out[half:])
    elif _is_dense(out, strides, first_axis=1):
        target, run = out.reshape(-1).view(np.uint8).data, out.nbytes // len(out)
        for i in range(len(out)):
            _fill(descriptor, origin + i * strides[0], target[i * run : (i + 1) * run])
    else:
        for i, part in enumerate(out):
            _gather(descriptor, origin + i * strides[0], strides[1:], part)


def _fill(descriptor: int, position: int, target: memoryview) -> None:
    while target:
        got = os.preadv(descriptor, [target], position)
        if not got:
            raise truncated(position + len(target), os.fstat(descriptor).st_size)
        position, target = position + got, target[got:]
