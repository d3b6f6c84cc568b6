"""Whether two arrays agree within a tolerance."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from kfac_cli.model.arrays import Box, LazyArray, boxes, extent
from kfac_cli.model.views import Divided
from kfac_cli.numerics.accumulate import Range, Total, ranges, run_here
from kfac_cli.numerics.differences.difference import (
    Difference,
    measure_block,
    measure_identical_block,
)
from kfac_cli.numerics.norms import ratio
from kfac_cli.numerics.precision import RTOL

# Dividing by a fitted scale rounds, so a scaled pair cannot be held to exact equality.
SCALING_RTOL = 1e-13
# How many arrays of a block's size are in memory while it is measured.
BLOCKS_HELD = 4


class Runner(Protocol):
    """Runs the tasks that each measure some blocks."""

    def __call__(self, tasks: Sequence[Range[Total]], /) -> Total:
        """Return the results of `tasks`, merged."""


class Tolerance(NamedTuple):
    """The bound size(actual - expected) <= atol + rtol * size(expected)."""

    atol: float
    rtol: float

    @classmethod
    def choose(cls, atol: float | None, rtol: float | None, dtypes: Sequence[str]) -> "Tolerance":
        """Return the tolerances given. With neither, return the rtol of the coarsest type."""
        if atol is None and rtol is None:
            return cls(0.0, max(RTOL.get(dtype, 0.0) for dtype in dtypes))
        return cls(atol or 0.0, rtol or 0.0)

    def admits(self, difference: Difference) -> bool:
        """Return whether the error is small by both its largest entry and its root mean square."""
        root = math.sqrt(max(1, difference.entries))
        # The cap keeps rounding from lifting a mean above the largest value it is a mean of.
        error_rms = min(difference.error_norm / root, difference.error_max)
        expected_rms = min(difference.expected_norm / root, difference.expected_max)
        return (
            difference.error_max <= self.atol + self.rtol * difference.expected_max < math.inf
            and error_rms <= self.atol + self.rtol * expected_rms
        )


class Where(NamedTuple):
    """The rows and the columns that hold a difference. None stands for all."""

    rows: list[int] | None
    columns: list[int] | None
    cross: bool = False  # it runs along each of them, and is not only where they meet


class Agreement(NamedTuple):
    """The verdict on a pair of arrays."""

    status: str  # equal, close, different, non-finite, shape, missing or extra
    max_abs_error: float | None = None
    relative_error: float | None = None  # ||actual - expected||_F / ||expected||_F
    scale: float | None = None  # the least-squares c in actual = c * expected
    hint: str | None = None
    cause: str | None = None
    where: Where | None = None
    expected_rms: float = 0.0  # the root mean square of its entries, where the two differ at all

    @property
    def passed(self) -> bool:
        """Whether the two are equal, or within the tolerance."""
        return self.status in ("equal", "close")


class Comparison(NamedTuple):
    """The rules that a pair of arrays is judged by."""

    tolerance: Tolerance
    equal_nan: bool = False  # accept the same NaN or Inf in the same place
    up_to_scale: bool = False  # divide out a positive fitted scale first
    run: Runner = run_here

    def judge(self, actual: LazyArray, expected: LazyArray) -> Agreement:
        """Return the verdict, with no hint, on two arrays of any shape. Neither is held whole."""
        if actual.shape != expected.shape:
            return Agreement("shape")
        if not actual.size:
            return Agreement("equal", 0.0, 0.0)
        blocks = list(boxes(actual, expected))
        difference = self.total(partial(measure_block, actual, expected), blocks, actual, expected)
        if len(difference.identical) == len(blocks):
            return Agreement("equal", 0.0, 0.0, 1.0 if difference.expected_max else None)
        if difference.identical:
            measure = partial(measure_identical_block, expected)
            difference.merge(self.total(measure, difference.identical, expected))
        if difference.bad_unmatched or (difference.bad_matched and not self.equal_nan):
            return Agreement("non-finite", math.nan, math.nan)

        scale = difference.slope if difference.expected_norm else None
        if not difference.error_max:
            status = "equal"
        elif self.up_to_scale and scale and 0 < scale < math.inf and not is_one(scale):
            verdict = self.unscaled(actual, expected, scale)
            return verdict._replace(status="close" if verdict.passed else "different", scale=scale)
        elif self.tolerance.admits(difference):
            status = "close"
        else:
            status = "different"
        relative_error = ratio(difference.error_norm, difference.expected_norm)
        rms = difference.expected_norm / math.sqrt(difference.entries or 1)
        return Agreement(status, difference.error_max, relative_error, scale, expected_rms=rms)

    def unscaled(self, actual: LazyArray, expected: LazyArray, scale: float) -> Agreement:
        """Return the verdict on actual / scale against expected."""
        tolerance = self.tolerance._replace(rtol=max(self.tolerance.rtol, SCALING_RTOL))
        comparison = self._replace(tolerance=tolerance, up_to_scale=False)
        return comparison.judge(Divided(actual, scale), expected)

    def total(
        self, measure: Callable[[Box], Total], blocks: list[Box], *arrays: LazyArray
    ) -> Total:
        """Return `measure` of each of `blocks`, merged. `arrays` are those that it reads."""
        entries = BLOCKS_HELD * math.prod(extent(blocks[0]))
        tasks = ranges(partial(_measure_at, measure, blocks), len(blocks), 1, arrays, entries)
        return self.run(tasks)


def is_one(scale: float) -> bool:
    """Return whether a fitted scale is 1, but for the rounding of the fit."""
    return abs(scale - 1) <= SCALING_RTOL


def _measure_at(
    measure: Callable[[Box], Total], blocks: list[Box], start: int, _stop: int
) -> Total:
    """Measure the one block of a step of `ranges`."""
    return measure(blocks[start])
