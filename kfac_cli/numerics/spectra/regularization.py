"""Clamps a symmetric matrix's eigenvalues so that the bounds survive rounding to its type."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.model.arrays import Array, Floats, InMemory, LazyArray, row_boxes
from kfac_cli.numerics.algebra import load_finite, representable
from kfac_cli.numerics.precision import EPS, narrow
from kfac_cli.numerics.solvers import dense
from kfac_cli.numerics.spectra.clamper import Clamper
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements, measure, measure_ends
from kfac_cli.numerics.spectra.profile import (
    WEIGHT_ASYMMETRY,
    add_to_diagonal,
    load_matrix,
    symmetrize_in_place,
)
from kfac_cli.numerics.survey import frobenius, ratio, require_finite
from kfac_cli.spelling import option


class Bounds(NamedTuple):
    min_eigenvalue: float | None = None
    max_eigenvalue: float | None = None
    max_condition: float | None = None

    def validate(self) -> None:
        require_range("min_eigenvalue", self.min_eigenvalue, 0)
        require_range("max_eigenvalue", self.max_eigenvalue, 0)
        require_range("max_condition", self.max_condition, 1)
        if self.least > self.most:
            raise InvalidParameterError(
                f"{option('min_eigenvalue', self.least)} is above "
                f"{option('max_eigenvalue', self.most)}, so the bounds contradict each other."
            )

    @property
    def least(self) -> float:
        return -math.inf if self.min_eigenvalue is None else self.min_eigenvalue

    @property
    def most(self) -> float:
        return math.inf if self.max_eigenvalue is None else self.max_eigenvalue

    def floor(self, largest: float) -> float:
        """The smallest eigenvalue allowed beside a largest one."""
        if self.max_condition is None:
            return self.least
        return max(self.least, min(largest, self.most) / self.max_condition)

    def hold(self, found: Conditioning) -> bool:
        low, high = _ends(found)
        if self.max_condition and not (found.invertible and found.condition <= self.max_condition):
            return False
        return self.least <= low and high <= self.most


class Regularized(NamedTuple):
    matrix: Array  # in the type that it is written in
    before: Conditioning
    after: Conditioning
    relative_change: float
    # The floor that was asked for, if the margin for rounding more than doubled it.
    overshot: float | None = None


@np.errstate(all="ignore")
def regularize(
    array: LazyArray,
    bounds: Bounds,
    damping: float,
    dtype: str,
    precision: str | None = None,
    skip_weight: bool = False,
) -> Regularized | None:
    """Symmetrise `array` [n, n], add damping * I, and clamp its eigenvalues to `bounds`.

    Returns None for a probable weight if `skip_weight` is set.
    """
    if array.ndim == 1:
        return _diagonal(array, bounds, damping, dtype)
    matrix, profile = load_matrix(array, precision, copies=5)
    if profile.bad.total:
        require_finite(matrix, array)
    if skip_weight and profile.asymmetry > WEIGHT_ASYMMETRY:
        return None
    before = None
    if not profile.symmetric:
        before = Measurements(
            profile, singular_values=dense.singular_values(matrix.copy())
        ).damped()
        symmetrize_in_place(matrix)
    measured = measure_ends(matrix.copy(), profile)
    before, after = before or measured.damped(), measured.damped(damping)
    add_to_diagonal(matrix, damping)

    # A matrix within bounds stays as it is, down to an asymmetry that is only rounding.
    as_stored = array.unit == 1 and array.dtype == profile.precision == dtype
    if as_stored and profile.symmetric and not damping and bounds.hold(after):
        return Regularized(np.array(array.read()), before, after, 0.0)
    written, ends = narrow(matrix, dtype, array.label), _ends(after)
    if bounds.hold(after):
        after = measure(InMemory(written)).damped()
    overshot = None
    if not bounds.hold(after):
        written, after = _clamp(matrix, ends, bounds, dtype, array.label)
        asked = bounds.floor(ends[1])
        if asked > 0 and _ends(after)[0] > 2 * max(asked, ends[0]):
            overshot = asked
    change = math.hypot(
        *(
            frobenius(np.subtract(written[box], array.read(box), dtype=np.float64))
            for box in row_boxes(array.shape)
        )
    )
    return Regularized(written, before, after, ratio(change, profile.frobenius), overshot)


def _diagonal(array: LazyArray, bounds: Bounds, damping: float, dtype: str) -> Regularized:
    """Of a diagonal matrix that is stored as a vector, whose entries are its eigenvalues."""
    values = load_finite(array)
    written = narrow(values + damping, dtype, array.label)
    if not bounds.hold(measure(InMemory(written)).damped()):
        top = float(written.max())
        _require_floor(floor := bounds.floor(top), bounds, array.label)
        # The margin is for the division that gives the condition number.
        floor *= 1 + 4 * EPS["float64"] * (bounds.least < floor < min(top, bounds.most))
        written = np.clip(written, *representable(floor, bounds.most, dtype))
    change = ratio(frobenius(written - values), frobenius(values))
    return Regularized(
        written, measure(array).damped(), measure(InMemory(written)).damped(), change
    )


def _require_floor(floor: float, bounds: Bounds, label: str) -> None:
    if bounds.max_condition and floor <= 0:
        raise InvalidParameterError(
            f"{label} has no positive eigenvalue, so {option('max_condition')} cannot set a floor. "
            f"Add a positive {option('min_eigenvalue')} or {option('damping')}."
        )


def _clamp(
    matrix: Floats,
    ends: tuple[float, float],
    bounds: Bounds,
    dtype: str,
    label: str,
) -> tuple[Array, Conditioning]:
    """Clamp, round, measure, and widen the margins until the rounded matrix is within bounds."""
    floor, ceiling = bounds.floor(ends[1]), bounds.most
    _require_floor(floor, bounds, label)
    # Another solver must also find the bounds kept, so they are cleared by its error too.
    wide, top = len(matrix) >= dense.WIDE, max(min(ends[1], ceiling), floor)
    slack = 4 * EPS["float64"] * max(min(max(map(abs, ends)), ceiling), floor)
    slack *= math.sqrt(len(matrix)) if wide else 1
    low_slack, high_slack = (slack + 1e-9 * wide * max(end, 0) for end in (floor, top))
    lift, drop = 2 * low_slack, 2 * high_slack
    clamper = Clamper(matrix, ends, EPS[dtype])
    if wide:  # a second attempt is dear, so start from an estimate
        lift += clamper.rounding(floor + lift, ceiling - drop)
    for attempt in range(100):
        if floor + lift >= ceiling - drop or (bounds.max_condition and floor + lift >= top):
            break
        written = narrow(clamper.clamped(floor + lift, ceiling - drop), dtype, label)
        bracket = (floor, floor + lift) if ends[0] < floor else None
        measured = measure(InMemory(written), bracket=bracket)
        after = measured.damped()
        low, high = _ends(after)
        needed = bounds.floor(high)
        if bounds.max_condition:
            needed = max(needed, measured.profile.resolution)
        short, over = needed + low_slack - low, high + high_slack - ceiling
        if short <= 0 and over <= 0 and bounds.hold(after):
            return written, after
        growth = 1.05 + attempt / 10
        lift = lift * growth + 1.2 * short if short > 0 else lift
        drop = drop * growth + 1.2 * over if over > 0 else drop
    # The margins leave no room between the bounds. A multiple of I needs no margin.
    level = np.clip(ends[1], *representable(max(floor, bounds.least), ceiling, dtype))
    written = narrow(level * np.eye(len(matrix)), dtype, label)
    return written, measure(InMemory(written)).damped()


def _ends(found: Conditioning) -> tuple[float, float]:
    assert found.low is not None
    assert found.high is not None
    return found.low, found.high
