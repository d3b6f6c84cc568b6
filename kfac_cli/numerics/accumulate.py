"""The mergeable accumulator, and the plan that cuts samples into blocks and ranges.

The cuts depend on the shapes alone, and parts are merged in order, so a result is the same
whatever threads or machines worked out the parts.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from kfac_cli.model import arrays
from kfac_cli.model.arrays import Floats, LazyArray, Shape


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self:
        """Take in `other`'s samples, and return self."""


Total = TypeVar("Total", bound=Mergeable)

# The most blocks in one range. Fewer are taken when that would leave too few ranges to share out.
BLOCKS_PER_RANGE, ENOUGH_RANGES = 32, 16


@dataclass
class Sums:
    """Sums over samples."""

    terms: list[Floats]

    def merge(self, other: Self) -> Self:
        for mine, theirs in zip(self.terms, other.terms, strict=True):
            mine += theirs
        return self


@dataclass
class Moments:
    """Each channel's mean, and its sum of squared distances from that mean."""

    count: int
    mean: Floats
    squares: Floats

    def merge(self, other: Self) -> Self:
        # Chan's update. Unlike E[x^2] - E[x]^2, it does not cancel when the mean is large.
        total, gap = self.count + other.count, other.mean - self.mean
        self.squares += other.squares + gap * gap * (self.count * other.count / total)
        self.mean += gap * (other.count / total)
        self.count = total
        return self


@dataclass
class Range(Generic[Total]):
    """A task: `measure` on samples [start, stop), `step` at a time. It can be pickled."""

    measure: Callable[[int, int], Total]
    start: int
    stop: int
    step: int
    footprint: float  # bytes that it works in; inf if it gains nothing from running beside others

    @np.errstate(all="ignore")
    def __call__(self) -> Total:
        starts = range(self.start, self.stop, self.step)
        return merged(self.measure(i, min(i + self.step, self.stop)) for i in starts)


def merged(parts: Iterable[Total]) -> Total:
    with np.errstate(all="ignore"):
        return functools.reduce(lambda total, part: total.merge(part), parts)


def block_rows(grid: Shape, width: int, result: int) -> int:
    """Samples in a block of `width` features whose sums have `result` entries.

    A block is several times its result, or adding results would cost more than making them.
    It is whole examples, or whole image rows, where they fit.
    """
    entries = max(arrays.BLOCK, min(4 * result, max(2**21, result // 2)))
    rows = max(1, entries // max(1, width))
    for axis in range(1, len(grid)):
        unit = math.prod(grid[axis:])
        if 0 < unit <= 4 * rows and unit * width <= max(entries, 2**21):
            return max(unit, rows - rows % unit)
    return rows


def ranges(
    measure: Callable[[int, int], Total],
    samples: int,
    step: int,
    sources: Iterable[LazyArray],
    entries: int,
) -> list[Range[Total]]:
    """Tasks that cover `samples`, read from `sources`, each holding about `entries` float64s."""
    span = step * max(2, min(BLOCKS_PER_RANGE, samples // (step * ENOUGH_RANGES)))
    footprint = 8 * entries if all(source.concurrent for source in sources) else math.inf
    starts = range(0, samples, span)
    return [Range(measure, i, min(i + span, samples), step, footprint) for i in starts]


def run_here(tasks: Sequence[Range[Total]]) -> Total:
    return merged(task() for task in tasks)
