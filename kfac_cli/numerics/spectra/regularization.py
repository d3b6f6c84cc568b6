"""Clamps a symmetric matrix's eigenvalues so that the bounds survive rounding to its type."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli import refusals
from kfac_cli.model.arrays import Array, Floats, InMemory, LazyArray, row_boxes
from kfac_cli.numerics.algebra import add_to_diagonal, symmetrize_in_place
from kfac_cli.numerics.finite import load_finite, require_finite
from kfac_cli.numerics.norms import frobenius, ratio
from kfac_cli.numerics.precision import EPS, narrow, representable
from kfac_cli.numerics.solvers import dense
from kfac_cli.numerics.spectra.clamper import Clamper
from kfac_cli.numerics.spectra.measure import measure, measure_ends
from kfac_cli.numerics.spectra.measurements import Bracket, Conditioning, Measurements
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY, load_matrix

# How many float64 copies of the matrix the work holds at its peak.
COPIES = 5
# The share of the largest eigenvalue by which two dense solvers may differ.
SOLVER_ERROR = 4 * EPS["float64"]
# The share of an extreme eigenvalue by which the iterative solver of a wide matrix may be off.
ITERATION_ERROR = 1e-9
# The margins grow faster at each attempt, so they close the interval long before this many.
ATTEMPTS = 100


class Bounds(NamedTuple):
    """What the eigenvalues must keep to. None sets no bound."""

    min_eigenvalue: float | None = None
    max_eigenvalue: float | None = None
    max_condition: float | None = None

    @property
    def least(self) -> float:
        """`min_eigenvalue`, or -inf."""
        return -math.inf if self.min_eigenvalue is None else self.min_eigenvalue

    @property
    def most(self) -> float:
        """`max_eigenvalue`, or inf."""
        return math.inf if self.max_eigenvalue is None else self.max_eigenvalue

    def floor(self, largest: float) -> float:
        """Return the smallest eigenvalue that is allowed in a matrix with this `largest` one."""
        if self.max_condition is None:
            return self.least
        return max(self.least, min(largest, self.most) / self.max_condition)

    def hold(self, matrix: Conditioning) -> bool:
        """Return whether a symmetric matrix with this conditioning is within every bound."""
        if self.max_condition and not matrix.invertible:
            return False
        if self.max_condition and not matrix.condition <= self.max_condition:
            return False
        low, high = _ends(matrix)
        return self.least <= low and high <= self.most


class Regularized(NamedTuple):
    """A regularised matrix, and what was done to it."""

    matrix: Array  # in the type that it is written in
    before: Conditioning
    after: Conditioning
    relative_change: float  # ||new - old||_F / ||old||_F
    # The floor that was asked for, if the margin for rounding more than doubled it.
    overshot: float | None = None


@np.errstate(all="ignore")
def regularize(
    array: LazyArray,
    bounds: Bounds,
    shift: float,
    dtype: str,
    precision: str | None = None,
    skip_weight: bool = False,
) -> Regularized | None:
    """Symmetrise `array` [n, n], add shift * I, and clamp its eigenvalues to `bounds`.

    The bounds hold for the result as it is rounded to `dtype`. A vector [n] is a diagonal matrix.
    `precision` is the type whose rounding `array` carries, if that is not its stored type.
    With `skip_weight`, the result for a probable weight is None.
    """
    if array.ndim == 1:
        return _regularize_diagonal(array, bounds, shift, dtype)
    matrix, profile = load_matrix(array, precision, COPIES)
    if profile.bad.total:
        require_finite(matrix, array)
    if skip_weight and profile.asymmetry > WEIGHT_ASYMMETRY:
        return None

    if profile.symmetric:
        measured = measure_ends(matrix.copy(), profile)
        before = measured.damped()
    else:
        singular_values = dense.singular_values(matrix.copy())
        before = Measurements(profile, singular_values=singular_values).damped()
        symmetrize_in_place(matrix)
        measured = measure_ends(matrix.copy(), profile)
    damped = measured.damped(shift)
    add_to_diagonal(matrix, shift)

    # A matrix within bounds stays as it is, down to an asymmetry that is only rounding.
    keeps_its_type = array.unit == 1 and array.dtype == profile.precision == dtype
    if keeps_its_type and profile.symmetric and not shift and bounds.hold(damped):
        return Regularized(np.array(array.read()), before, damped, relative_change=0.0)

    written = narrow(matrix, dtype, array.label)
    # Rounding alone may take it out of bounds.
    after = _conditioning(written) if bounds.hold(damped) else damped
    overshot = None
    if not bounds.hold(after):
        written, after = _clamp(matrix, _ends(damped), bounds, dtype, array.label)
        overshot = _overshot_floor(bounds, damped, after)
    change = ratio(_distance(written, array), profile.frobenius)
    return Regularized(written, before, after, change, overshot)


def _regularize_diagonal(array: LazyArray, bounds: Bounds, shift: float, dtype: str) -> Regularized:
    """Regularise a diagonal matrix that is stored as a vector [n] of its eigenvalues."""
    values = load_finite(array)
    written = narrow(values + shift, dtype, array.label)
    if not bounds.hold(_conditioning(written)):
        largest = float(written.max())
        floor = _floor(bounds, largest, array.label)
        is_set_by_condition = bounds.least < floor < min(largest, bounds.most)
        if is_set_by_condition:
            # A margin for the division that gives the condition number.
            floor *= 1 + 4 * EPS["float64"]
        written = np.clip(written, *representable(floor, bounds.most, dtype))
    change = ratio(frobenius(written - values), frobenius(values))
    return Regularized(written, measure(array).damped(), _conditioning(written), change)


def _clamp(
    matrix: Floats, ends: Bracket, bounds: Bounds, dtype: str, label: str
) -> tuple[Array, Conditioning]:
    """Return `matrix` [n, n], whose extreme eigenvalues are `ends`, in `dtype` and within bounds.

    Rounding moves the eigenvalues. So they are clamped to [floor + lift, ceiling - drop], and the
    two margins are widened until the rounded matrix measures within bounds.
    """
    smallest, largest = ends
    floor = _floor(bounds, largest, label)
    ceiling = bounds.most
    top = max(min(largest, ceiling), floor)  # the largest eigenvalue once it is clamped
    magnitude = max(min(max(abs(smallest), abs(largest)), ceiling), floor)
    # Another solver must also find the bounds kept, so they are cleared by its error too.
    low_slack = _solver_error(len(matrix), magnitude, floor)
    high_slack = _solver_error(len(matrix), magnitude, top)
    lift = 2 * low_slack
    drop = 2 * high_slack
    clamper = Clamper(matrix, ends, EPS[dtype])
    if len(matrix) >= dense.WIDE:  # a second attempt is dear, so start from an estimate
        lift += clamper.rounding(floor + lift, ceiling - drop)

    for attempt in range(ATTEMPTS):
        if floor + lift >= ceiling - drop or (bounds.max_condition and floor + lift >= top):
            break
        written = narrow(clamper.clamped(floor + lift, ceiling - drop), dtype, label)
        bracket = (floor, floor + lift) if smallest < floor else None
        measured = measure(InMemory(written), bracket=bracket)
        after = measured.damped()
        low, high = _ends(after)
        needed = bounds.floor(high)
        if bounds.max_condition:
            needed = max(needed, measured.profile.resolution)
        shortfall = needed + low_slack - low
        excess = high + high_slack - ceiling
        if shortfall <= 0 and excess <= 0 and bounds.hold(after):
            return written, after
        lift = _widened(lift, shortfall, attempt)
        drop = _widened(drop, excess, attempt)

    # The margins leave no room between the bounds. A multiple of I needs no margin.
    level = np.clip(largest, *representable(max(floor, bounds.least), ceiling, dtype))
    written = narrow(level * np.eye(len(matrix)), dtype, label)
    return written, _conditioning(written)


def _solver_error(n: int, magnitude: float, eigenvalue: float) -> float:
    """Return how far off a solver may find `eigenvalue`, where the largest has `magnitude`."""
    error = SOLVER_ERROR * magnitude
    if n < dense.WIDE:
        return error
    return error * math.sqrt(n) + ITERATION_ERROR * max(eigenvalue, 0)


def _widened(margin: float, missed_by: float, attempt: int) -> float:
    """Return the next margin for a bound. It grows by more than the miss, and faster each time."""
    if missed_by > 0:
        return margin * (1.05 + attempt / 10) + 1.2 * missed_by
    return margin


def _floor(bounds: Bounds, largest: float, label: str) -> float:
    """Return `bounds.floor(largest)`, which must be positive if the condition is bounded."""
    floor = bounds.floor(largest)
    if bounds.max_condition and floor <= 0:
        raise refusals.no_positive_eigenvalue(label)
    return floor


def _overshot_floor(bounds: Bounds, unclamped: Conditioning, clamped: Conditioning) -> float | None:
    """Return the floor that `bounds` ask for if clamping overshot it, and otherwise None.

    It overshot if the smallest eigenvalue is over twice that floor, and over twice what it was.
    """
    smallest, largest = _ends(unclamped)
    reached, _ = _ends(clamped)
    asked = bounds.floor(largest)
    return asked if asked > 0 and reached > 2 * max(asked, smallest) else None


def _distance(written: Array, array: LazyArray) -> float:
    """Return ||written - array||_F, a block at a time."""
    distances = [
        frobenius(np.subtract(written[box], array.read(box), dtype=np.float64))
        for box in row_boxes(array.shape)
    ]
    return math.hypot(*distances)


def _conditioning(written: Array) -> Conditioning:
    """Return the conditioning that a reader of `written` would find."""
    return measure(InMemory(written)).damped()


def _ends(matrix: Conditioning) -> Bracket:
    """Return the smallest and the largest eigenvalue of a symmetric matrix."""
    assert matrix.low is not None
    assert matrix.high is not None
    return matrix.low, matrix.high
