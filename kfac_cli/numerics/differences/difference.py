"""Measures how two arrays differ, one block at a time."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray
from kfac_cli.numerics.norms import frobenius

# Between this size and its reciprocal, a sum of products neither overflows nor underflows.
SAFE_TO_SQUARE = 1e100
# The low bits of a 64-bit integer that float64's 53 cannot hold.
SURPLUS_BITS = 11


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
        """Add the measurements of other blocks to these, in place, and return the sum."""
        norm = math.hypot(self.expected_norm, other.expected_norm)
        if norm:
            # The slope of the whole is the mean of the slopes, weighted by the squared norms.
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


def measure_block(actual: LazyArray, expected: LazyArray, box: Box) -> Difference:
    """Return how two arrays differ within `box`. Of an identical block only the peak is taken."""
    actual_block = actual.read(box)
    expected_block = expected.read(box)
    # Across types, == would round both to a common one.
    if actual_block.dtype == expected_block.dtype and (actual_block == expected_block).all():
        peak = _peak(expected_block)
        if math.isfinite(peak):
            return Difference(expected_max=peak, identical=[box])
    return _difference(actual_block.ravel(), expected_block.ravel())


def measure_identical_block(expected: LazyArray, box: Box) -> Difference:
    """Return the sizes that `measure_block` left out, for a block that is the same on each side."""
    values = expected.read(box)
    return Difference(
        values.size, expected_max=_peak(values), expected_norm=frobenius(values), slope=1.0
    )


def _difference(actual: Array, expected: Array) -> Difference:
    """Return how two vectors [n] differ."""
    expected_max = _peak(expected)
    if not math.isfinite(expected_max) or not np.isfinite(actual).all():
        return _difference_with_non_finite(actual, expected)
    values = actual.astype(np.float64, copy=False)
    reference = expected.astype(np.float64, copy=False)
    if _wider_than_float64(actual) or _wider_than_float64(expected):
        error = _exact_difference(actual, expected)
    else:
        error = values - reference
    error_max = _peak(error)
    norm = frobenius(reference)
    slope = 1.0
    if 1 / SAFE_TO_SQUARE < norm < SAFE_TO_SQUARE and error_max < SAFE_TO_SQUARE:
        slope = float(np.dot(values, reference) / np.dot(reference, reference))
    elif norm:
        slope = float(values @ (reference / norm)) / norm
    return Difference(actual.size, error_max, frobenius(error), expected_max, norm, slope)


def _difference_with_non_finite(actual: Array, expected: Array) -> Difference:
    """Measure two vectors where both are finite, and count the other entries."""
    finite = np.isfinite(actual) & np.isfinite(expected)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    difference = _difference(actual[finite], expected[finite])
    difference.bad_matched = int(np.count_nonzero(same & ~finite))
    difference.bad_unmatched = int(np.count_nonzero(~same & ~finite))
    return difference


def _wider_than_float64(values: Array) -> bool:
    """Return whether their type has more digits than float64, as int64 and long double have."""
    return values.dtype.itemsize >= 8 and values.dtype != np.float64


def _exact_difference(actual: Array, expected: Array) -> Array:
    """Subtract with all the digits. In float64, 2**53 + 1 would first round to 2**53."""
    actual_high, actual_low = _split(actual)
    expected_high, expected_low = _split(expected)
    return np.asarray((actual_high - expected_high) + (actual_low - expected_low))


def _split(values: Array) -> tuple[Array, Array]:
    """Return two arrays of float64, the leading digits and the rest, whose sum is `values`."""
    if values.itemsize < 8:
        return values.astype(float), np.zeros(values.shape)
    leading = values
    if values.dtype.kind in "iu":
        leading = (values >> SURPLUS_BITS) << SURPLUS_BITS
    high = leading.astype(float)
    low = values - high.astype(values.dtype)
    return high, low.astype(float)


def _peak(values: Array) -> float:
    """Return the largest absolute entry, or NaN if there is one."""
    return abs(max(float(values.max(initial=0)), -float(values.min(initial=0))))
