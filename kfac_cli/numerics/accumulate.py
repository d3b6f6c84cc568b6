"""The mergeable accumulator, and the plan that cuts samples into blocks and ranges.

The cuts depend on the shapes alone, and totals are merged in order, so a result is the same
whatever threads or machines worked them out.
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
    """A total over some samples, which can be joined with the total over others."""

    def merge(self, other: Self) -> Self:
        """Take in `other`'s samples, and return self."""


Total = TypeVar("Total", bound=Mergeable)

# The most blocks in one range. Fewer are taken when that would leave too few ranges to share out.
BLOCKS_PER_RANGE = 32
ENOUGH_RANGES = 16
# A block grows to this many entries, 16 MiB in float64, to outweigh its result or stay whole.
LARGE_BLOCK = 2**21
# How many times its usual size a block may be, for either reason.
STRETCH = 4
# What the threads of a streaming command may hold between them.
STREAMING_MEMORY = 110 * 2**20


@dataclass
class Sums:
    """Arrays that are each a sum over samples."""

    terms: list[Floats]

    def merge(self, other: Self) -> Self:
        """Add `other`'s terms to these in place, and return self."""
        for mine, theirs in zip(self.terms, other.terms, strict=True):
            mine += theirs
        return self


@dataclass
class Moments:
    """Each channel's mean, and its sum of squared distances from that mean."""

    count: int  # of samples
    mean: Floats  # [channels]
    squares: Floats  # [channels]

    def merge(self, other: Self) -> Self:
        """Take in `other`'s samples, and return self.

        This is the update of Chan, Golub and LeVeque (1979). Unlike E[x^2] - E[x]^2, it does not
        cancel when the mean is large.
        """
        total = self.count + other.count
        gap = other.mean - self.mean
        self.squares += other.squares + gap * gap * (self.count * other.count / total)
        self.mean += gap * (other.count / total)
        self.count = total
        return self


@dataclass
class Range(Generic[Total]):
    """A task: `measure` on samples [start, stop), `step` at a time. It can be pickled."""

    measure: Callable[[int, int], Total]  # gives the total over samples [start, stop)
    start: int
    stop: int
    step: int
    footprint: float  # bytes that it works in; inf if it gains nothing from running beside others

    @np.errstate(all="ignore")
    def __call__(self) -> Total:
        """Return the total over the whole range."""
        starts = range(self.start, self.stop, self.step)
        return merged(self.measure(i, min(i + self.step, self.stop)) for i in starts)


def merged(totals: Iterable[Total]) -> Total:
    """Return the first of `totals`, with each of the others merged into it in order."""
    with np.errstate(all="ignore"):
        return functools.reduce(lambda total, other: total.merge(other), totals)


def block_rows(grid: Shape, width: int, result: int) -> int:
    """Return how many samples of `width` features go in a block whose sums have `result` entries.

    `grid` is how the samples are laid out, such as [examples, image rows, image columns].
    """
    # A block is several times its result, or adding results would cost more than making them.
    # Beside a vast result, half of it is all the memory that can be spared.
    most_entries = max(LARGE_BLOCK, result // 2)
    entries = max(arrays.BLOCK, min(STRETCH * result, most_entries))
    rows = max(1, entries // max(1, width))
    # It is whole examples, or else whole image rows, where they fit.
    for axis in range(1, len(grid)):
        unit = math.prod(grid[axis:])
        if 0 < unit <= STRETCH * rows and unit * width <= max(entries, LARGE_BLOCK):
            return max(unit, rows - rows % unit)
    return rows


def ranges(
    measure: Callable[[int, int], Total],
    samples: int,
    step: int,
    sources: Iterable[LazyArray],
    entries: int,
) -> list[Range[Total]]:
    """Return tasks that between them run `measure` on all the `samples`, `step` at a time.

    `sources` are the arrays that it reads, and `entries` about how many float64s it holds at once.
    """
    blocks = samples // (step * ENOUGH_RANGES)
    span = step * max(2, min(BLOCKS_PER_RANGE, blocks))
    is_concurrent = all(source.concurrent for source in sources)
    footprint = 8 * entries if is_concurrent else math.inf
    starts = range(0, samples, span)
    return [Range(measure, start, min(start + span, samples), step, footprint) for start in starts]


def side_by_side(tasks: Sequence[Range[Total]]) -> int:
    """Return how many of `tasks` may run at once. If several may, each gets one thread of BLAS."""
    fitting = int(STREAMING_MEMORY / max(task.footprint for task in tasks))
    return max(1, min(fitting, len(tasks)))


def run_here(tasks: Sequence[Range[Total]]) -> Total:
    """Run `tasks` one after another in this thread, and return their merged total."""
    return merged(task() for task in tasks)
