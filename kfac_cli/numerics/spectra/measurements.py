"""A matrix's extreme eigenvalues, and its condition number and status under a damping."""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import DimensionMismatchError
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.numerics.precision import EPS, float_type
from kfac_cli.numerics.solvers import dense
from kfac_cli.numerics.spectra import features
from kfac_cli.numerics.spectra.profile import (
    WEIGHT_ASYMMETRY,
    Profile,
    add_to_diagonal,
    load_matrix,
    symmetrize_in_place,
)
from kfac_cli.numerics.survey import BadValues, bad_values, frobenius
from kfac_cli.spelling import option
from kfac_cli.text import dims

Bracket = tuple[float, float]
# A diagonal of up to this many entries is cheap to sort and to keep.
SORTED = 2**18


class Status(StrEnum):
    """Worst first."""

    NON_FINITE = "non-finite"
    INDEFINITE = "indefinite"
    SINGULAR = "singular"
    NEAR_SINGULAR = "near-singular"
    OK = "ok"


class Conditioning(NamedTuple):
    """A damped matrix or layer. The eigenvalues are None unless it is symmetric."""

    condition: float
    status: Status
    low: float | None = None
    high: float | None = None

    @property
    def invertible(self) -> bool:
        return self.status in (Status.OK, Status.NEAR_SINGULAR)


class Measurements(NamedTuple):
    """What is known of a matrix. It is small, so that it can travel from a worker."""

    profile: Profile
    # Of a symmetric matrix, undamped: its smallest and largest eigenvalue.
    extremes: Bracket | None = None
    # All of them, ascending. They are there if they were asked for, or if it is indefinite.
    eigenvalues: Floats | None = None
    # Ascending, for a matrix that is not symmetric, with the damping given to `measure`.
    singular_values: Floats | None = None
    # The extremes of such a matrix's symmetric part, if they show a negative eigenvalue.
    negative: Bracket | None = None
    # If this is set, each extreme is known only to lie between it and `extremes`, the outer bounds.
    inner: Bracket | None = None
    # Counted whatever the features' scales, if that was asked for and all eigenvalues are known.
    inertia: features.Inertia | None = None
    # It has a negative eigenvalue beyond rounding, though within the floor that its outliers set.
    hidden_negative: bool = False

    @classmethod
    def of(cls, profile: Profile, eigenvalues: Floats) -> "Measurements":
        return cls(profile, (float(eigenvalues[0]), float(eigenvalues[-1])), eigenvalues)

    @property
    def rank(self) -> int | None:
        """How many eigenvalues are positive beyond rounding, if they were counted."""
        return self.inertia.positive if self.inertia else None

    @property
    def negative_floor(self) -> float:
        """How far below zero rounding can have moved an eigenvalue."""
        profile = self.profile
        if self.hidden_negative and profile.outliers:
            return max(profile.outliers.floor, profile.resolution)
        return profile.floor

    def under(self, damping: Damping) -> Conditioning:
        """Return the conditioning of M + L I, for the L that `damping` gives this matrix."""
        return self.damped(damping.shift(self.profile.mean_eigenvalue))

    def damped(self, damping: float = 0.0) -> Conditioning:
        """The conditioning of M + damping * I."""
        profile, ends = self.profile, None
        if self.extremes:
            ends = self.extremes[0] + damping, self.extremes[1] + damping
            low, most = ends[0], max(-ends[0], ends[1])
            known = self.eigenvalues if low < 0 else None
            least = abs(low) if known is None else float(np.abs(known + damping).min())
        elif self.singular_values is not None:
            low = least = float(self.singular_values[0])
            most = float(self.singular_values[-1])
        else:
            return Conditioning(math.nan, Status.NON_FINITE)
        condition = most / least if least > profile.resolution else math.inf
        if self.negative and self.negative[0] + damping < -profile.floor:
            return Conditioning(condition, Status.INDEFINITE, *(x + damping for x in self.negative))
        if low < -self.negative_floor:
            status = Status.INDEFINITE
        elif low <= profile.resolution:
            condition, status = math.inf, Status.SINGULAR
        else:
            status = Status.NEAR_SINGULAR if low <= profile.floor else Status.OK
        return Conditioning(condition, status, *(ends or ()))


def measure(
    array: LazyArray,
    damping: Damping = NO_DAMPING,
    *,
    precision: str | None = None,
    complete: bool = False,
    skip_weight: bool = False,
    bracket: Bracket | None = None,
    bounds: bool = False,
    count: bool = False,
) -> Measurements:
    """Measure a matrix [m, n] or its diagonal [n], accurately enough to add `damping` or more.

    `complete` asks for every eigenvalue. `skip_weight` stops at the profile of a probable weight.
    `bracket` is where the smallest eigenvalue is expected; a wrong one only costs time.
    `bounds` settles for bounds on the extremes, if they show that it is sound.
    `count` asks for the rank too, where all eigenvalues are found. `complete` implies it.
    """
    if array.ndim == 1:
        found = measure_diagonal(array, precision, complete)
        if found.eigenvalues is None:
            return found
        # Each entry is a feature of its own, and has all its digits.
        return found._replace(inertia=features.count_beyond(found.eigenvalues, 0.0))
    found = _measure_matrix(array, damping, precision, complete, skip_weight, bracket, bounds)
    # The solvers overwrite the matrix, and a second copy would double the memory. So what
    # follows reads it again, which few factors need.
    found = found._replace(hidden_negative=_hides_negative(array, found))
    return found._replace(inertia=_inertia(array, found)) if count or complete else found


def _hides_negative(array: LazyArray, found: Measurements) -> bool:
    profile = found.profile
    if not (profile.outliers and found.extremes) or found.inner:
        return False
    if not -profile.floor <= found.extremes[0] < -max(profile.outliers.floor, profile.resolution):
        return False
    return features.hides_negative(load_matrix(array, profile.precision)[0], profile.outliers)


def _inertia(array: LazyArray, found: Measurements) -> features.Inertia | None:
    profile = found.profile
    values = found.eigenvalues if profile.symmetric else found.singular_values
    if values is None:
        return None
    unscaled = features.count_beyond(values, profile.floor)
    # A matrix that is far from symmetric, or not square, has no features.
    if not profile.asymmetry <= WEIGHT_ASYMMETRY:
        return unscaled
    if unscaled.positive == profile.size and features.is_plainly_full_rank(
        float(values[0]), profile.largest_diagonal, profile.size, profile.precision
    ):
        return unscaled
    matrix = load_matrix(array, profile.precision)[0]
    scaled, is_gram = features.scaled_inertia(
        matrix, profile.precision, array.unit, profile.symmetric
    )
    # The diagonal of any other matrix need not be its scale, so the better count stands.
    return scaled if is_gram else max(scaled, unscaled, key=sum)


def _measure_matrix(
    array: LazyArray,
    damping: Damping,
    precision: str | None,
    complete: bool,
    skip_weight: bool,
    bracket: Bracket | None,
    bounds: bool,
) -> Measurements:
    if damping and array.shape[0] != array.shape[1]:
        raise DimensionMismatchError(
            f"{array.label} is {dims(array.shape)}, and only a square matrix can be damped. "
            f"Leave out {option('damping')}."
        )
    matrix, profile = load_matrix(array, precision)
    if profile.bad.total or (skip_weight and profile.asymmetry > WEIGHT_ASYMMETRY):
        return Measurements(profile)
    shift = damping.shift(profile.mean_eigenvalue)
    if not profile.symmetric:
        negative = _negative(matrix, profile, array.label)
        add_to_diagonal(matrix, shift)
        return Measurements(profile, None, None, dense.singular_values(matrix), negative)
    if complete:
        return Measurements.of(profile, dense.all_eigenvalues(matrix))
    if bounds and (found := _bounded(matrix, profile, shift)):
        return found
    return measure_ends(matrix, profile, shift, bracket)


def _bounded(matrix: Floats, profile: Profile, damping: float) -> Measurements | None:
    """One factorisation proves it semi-definite, and clear of the noise floor once it is damped.

    Half a floor is left for the factorisation's own rounding. On None, `matrix` is as it was.
    """
    from kfac_cli.numerics.solvers.shifted import Shifted

    n, norm, shifted = len(matrix), profile.frobenius, Shifted(matrix)
    low = max(-profile.floor / 2, 1.5 * profile.floor - damping if damping else -math.inf)
    shifts = np.full(n, low)
    if outliers := profile.outliers:
        # It must also be semi-definite on the scale of its other features.
        own_floors = outliers.floor * features.excess(shifted.diagonal, outliers)
        shifts = np.maximum(shifts, -own_floors / 2)
    if not (1e-100 < norm < 1e100 and shifted.factor(shifts)):
        shifted.restore()
        return None
    # Of numbers that are not negative, the largest is at least sum(x^2) / sum(x).
    squares = norm * norm - 2 * low * profile.trace + n * low * low
    high = max(low + squares / (profile.trace - n * low), float(shifted.diagonal.max()))
    inner = float(shifted.diagonal.min()) + profile.floor, high - profile.floor
    return Measurements(profile, (low, norm), inner=inner)


def measure_diagonal(
    array: LazyArray, precision: str | None = None, complete: bool = False
) -> Measurements:
    """Measure the diagonal matrix of the entries of `array`, which has any shape.

    Each entry keeps its own digits, so rounding sets no noise floor above float64's resolution.
    """
    require_matrix(array.label, (array.size,), copies=2)
    values, shape = array.load().ravel(), (array.size, array.size)
    profile = Profile(
        shape, array.dtype, precision or float_type(array.dtype), BadValues(), frobenius(values)
    )
    if not math.isfinite(profile.frobenius) and (bad := bad_values(array)).total:
        return Measurements(profile._replace(bad=bad))
    profile = profile._replace(trace=float(values.sum()), asymmetry=0.0, floor=profile.resolution)
    if complete or array.size <= SORTED or values.min() < 0:
        values.sort()
        inertia = features.count_beyond(values, profile.floor)
        return Measurements.of(profile, values)._replace(inertia=inertia)
    return Measurements(profile, (float(values.min()), float(values.max())))


def _negative(matrix: Floats, profile: Profile, label: str) -> Bracket | None:
    """Singular values have no sign, so a nearly symmetric matrix is also judged as a factor."""
    if not profile.asymmetry <= WEIGHT_ASYMMETRY:
        return None
    require_matrix(label, matrix.shape)
    symmetrize_in_place(symmetric := matrix.copy())
    ends = measure_ends(symmetric, profile).extremes
    # More asymmetry than a narrower type explains moves the eigenvalues by up to its own norm.
    skew = (
        profile.asymmetry * profile.frobenius / 2 if profile.asymmetry > 2 * EPS["bfloat16"] else 0
    )
    return ends if ends and ends[0] < -profile.floor - skew else None


def measure_ends(
    matrix: Floats, profile: Profile, damping: float = 0.0, bracket: Bracket | None = None
) -> Measurements:
    """The extremes of a symmetric matrix, which is overwritten."""
    if len(matrix) >= dense.WIDE:
        from kfac_cli.numerics.solvers.extremes import extremes

        if ends := extremes(matrix, profile.frobenius, profile.floor, damping, bracket):
            return Measurements(profile, ends)
    return Measurements.of(profile, dense.all_eigenvalues(matrix))
