"""How two arrays differ, and whether that is within a tolerance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray, boxes, extent
from kfac_cli.model.views import Divided
from kfac_cli.numerics.accumulate import Range, ranges, run_here
from kfac_cli.numerics.norms import frobenius, ratio
from kfac_cli.numerics.precision import RTOL

PASSING = ("equal", "close")
# Dividing by a fitted scale rounds, so a scaled pair cannot be held to exact equality.
SCALING_RTOL = 1e-13


@dataclass
class Difference:
    """Sizes of `actual - expected` and of `expected`, over the entries where both are finite."""

    entries: int = 0
    error_max: float = 0.0
    error_norm: float = 0.0
    expected_max: float = 0.0
    expected_norm: float = 0.0
    slope: float = 0.0  # the least-squares c in actual = c * expected
    bad_matched: int = 0  # the same NaN or Inf on both sides
    bad_unmatched: int = 0
    # Blocks that are the same on both sides. Their sizes matter only if another block is not.
    identical: list[Box] = field(default_factory=list)

    def merge(self, other: Self) -> Self:
        norm = math.hypot(self.expected_norm, other.expected_norm)
        if norm:
            self.slope += (other.slope - self.slope) * (other.expected_norm / norm) ** 2
        self.expected_norm = norm
        self.error_norm = math.hypot(self.error_norm, other.error_norm)
        self.error_max = max(self.error_max, other.error_max)
        self.expected_max = max(self.expected_max, other.expected_max)
        self.entries += other.entries
        self.identical += other.identical
        self.bad_matched += other.bad_matched
        self.bad_unmatched += other.bad_unmatched
        return self


Runner = Callable[[Sequence[Range[Difference]]], Difference]


class Tolerance(NamedTuple):
    atol: float
    rtol: float

    @classmethod
    def choose(cls, atol: float | None, rtol: float | None, dtypes: Sequence[str]) -> "Tolerance":
        """The tolerances given, or else the rtol of the coarser float type."""
        if atol is None and rtol is None:
            return cls(0.0, max(RTOL.get(dtype, 0.0) for dtype in dtypes))
        return cls(atol or 0.0, rtol or 0.0)

    def admits(self, found: Difference) -> bool:
        """Is the error small by both its largest entry and its root mean square?"""
        root = math.sqrt(max(1, found.entries))
        # The cap keeps rounding from lifting a mean above the largest value it is a mean of.
        error_rms = min(found.error_norm / root, found.error_max)
        expected_rms = min(found.expected_norm / root, found.expected_max)
        return (
            found.error_max <= self.atol + self.rtol * found.expected_max < math.inf
            and error_rms <= self.atol + self.rtol * expected_rms
        )


class Agreement(NamedTuple):
    status: str
    max_abs_error: float | None = None
    relative_error: float | None = None
    scale: float | None = None
    hint: str | None = None
    cause: str | None = None

    @property
    def passed(self) -> bool:
        return self.status in PASSING


class Comparison(NamedTuple):
    """The rules that a pair of arrays is judged by."""

    tolerance: Tolerance
    equal_nan: bool = False
    up_to_scale: bool = False
    run: Runner = run_here

    def judge(self, actual: LazyArray, expected: LazyArray) -> Agreement:
        if actual.shape != expected.shape:
            return Agreement("shape")
        if not actual.size:
            return Agreement("equal", 0.0, 0.0)
        cuts = list(boxes(actual, expected))
        found = self._over(partial(_measure, actual, expected), cuts, actual, expected)
        if len(found.identical) == len(cuts):
            return Agreement("equal", 0.0, 0.0, 1.0 if found.expected_max else None)
        if found.identical:
            found.merge(self._over(partial(_measure_one, expected), found.identical, expected))
        if found.bad_unmatched or (found.bad_matched and not self.equal_nan):
            return Agreement("non-finite", math.nan, math.nan)
        scale = found.slope if found.expected_norm else None
        if (
            self.up_to_scale
            and scale
            and 0 < scale < math.inf
            and found.error_max
            and not is_one(scale)
        ):
            verdict = self.unscaled(actual, expected, scale)
            return verdict._replace(status="close" if verdict.passed else "different", scale=scale)
        if not found.error_max:
            status = "equal"
        else:
            status = "close" if self.tolerance.admits(found) else "different"
        return Agreement(
            status, found.error_max, ratio(found.error_norm, found.expected_norm), scale
        )

    def _over(
        self, measure: Callable[[Box], Difference], cuts: list[Box], *arrays: LazyArray
    ) -> Difference:
        held = 4 * math.prod(extent(cuts[0]))
        return self.run(ranges(partial(_at, measure, cuts), len(cuts), 1, arrays, held))

    def unscaled(self, actual: LazyArray, expected: LazyArray, scale: float) -> Agreement:
        tolerance = self.tolerance._replace(rtol=max(self.tolerance.rtol, SCALING_RTOL))
        plain = self._replace(tolerance=tolerance, up_to_scale=False)
        return plain.judge(Divided(actual, scale), expected)


def is_one(scale: float) -> bool:
    return abs(scale - 1) <= SCALING_RTOL


def _at(measure: Callable[[Box], Difference], cuts: list[Box], index: int, _: int) -> Difference:
    return measure(cuts[index])


def _measure(actual: LazyArray, expected: LazyArray, box: Box) -> Difference:
    left, right = actual.read(box), expected.read(box)
    # Across types, == would round both to a common one.
    if left.dtype == right.dtype and (left == right).all() and math.isfinite(peak := _peak(right)):
        return Difference(expected_max=peak, identical=[box])
    return _difference(left, right)


def _measure_one(expected: LazyArray, box: Box) -> Difference:
    values = expected.read(box)
    return Difference(values.size, 0.0, 0.0, _peak(values), frobenius(values), 1.0)


def _difference(actual: Array, expected: Array) -> Difference:
    actual, expected = actual.ravel(), expected.ravel()
    reference = expected.astype(np.float64, copy=False)
    found = Difference(actual.size, 0.0, 0.0, _peak(expected), frobenius(reference), 1.0)
    if not math.isfinite(found.expected_max) or not np.isfinite(actual).all():
        finite = np.isfinite(actual) & np.isfinite(expected)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        found = _difference(actual[finite], expected[finite])
        found.bad_matched = int(np.count_nonzero(same & ~finite))
        found.bad_unmatched = int(np.count_nonzero(~same & ~finite))
        return found
    values = actual.astype(np.float64, copy=False)
    error = values - reference
    if any(x.dtype.itemsize >= 8 and x.dtype != np.float64 for x in (actual, expected)):
        error = _exact_difference(actual, expected)
    found.error_max, found.error_norm = _peak(error), frobenius(error)
    if 1e-100 < found.expected_norm < 1e100 and found.error_max < 1e100:
        found.slope = float(np.dot(values, reference) / np.dot(reference, reference))
    elif found.expected_norm:
        found.slope = float(values @ (reference / found.expected_norm)) / found.expected_norm
    return found


def _exact_difference(actual: Array, expected: Array) -> Array:
    """For types with more digits than float64, in which 2**53 + 1 would round to 2**53."""

    def split(values: Array) -> tuple[Array, Array]:
        high = (values >> 11 << 11 if values.dtype.str[1:] in ("i8", "u8") else values).astype(
            float
        )
        return high, (
            values - high.astype(values.dtype) if values.itemsize >= 8 else 0 * high
        ).astype(float)

    (a, rest_a), (e, rest_e) = split(actual), split(expected)
    return np.asarray((a - e) + (rest_a - rest_e))


def _peak(values: Array) -> float:
    """The largest absolute entry, or NaN if there is one."""
    return abs(max(float(values.max(initial=0)), -float(values.min(initial=0))))
