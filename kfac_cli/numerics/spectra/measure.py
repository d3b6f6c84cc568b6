"""Measures a matrix's eigenvalues, with the cheapest solver that gives what was asked for."""

import math
from dataclasses import replace

import numpy as np

from kfac_cli import refusals
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.numerics.algebra import add_to_diagonal, symmetrize_in_place
from kfac_cli.numerics.finite import BadValues, bad_values
from kfac_cli.numerics.norms import frobenius, is_moderate
from kfac_cli.numerics.precision import EPS, float_type
from kfac_cli.numerics.solvers import dense
from kfac_cli.numerics.spectra import features, hidden
from kfac_cli.numerics.spectra.measurements import Bracket, Measurements
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY, Profile, load_matrix

# A diagonal of up to this many entries is cheap to sort and to keep.
SORTED = 2**18
# Up to this asymmetry, a matrix may be a symmetric one that was once stored in a narrower type.
WIDENED_ASYMMETRY = 2 * EPS["bfloat16"]
# The smallest eigenvalue is right to this share of itself plus the damping.
ACCURACY = 1e-6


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

    By default only the smallest and the largest eigenvalue are sure to be found.

    precision:    the type whose rounding it carries, if that is not its stored type.
    complete:     find every eigenvalue, and the rank.
    skip_weight:  stop at the profile of a probable weight.
    bracket:      where the smallest eigenvalue is expected. A wrong one only costs time.
    bounds:       settle for bounds on the extremes, if they show that the matrix is sound.
    count:        find the rank too, wherever every eigenvalue is found.
    """
    if array.ndim == 1:
        measured = measure_diagonal(array, precision, complete)
        if measured.eigenvalues is None:
            return measured
        # Each entry is a feature of its own, and has all its digits.
        return measured._replace(inertia=features.count_beyond(measured.eigenvalues, 0.0))

    if damping and array.shape[0] != array.shape[1]:
        raise refusals.cannot_be_damped(array.label, array.shape)
    matrix, profile = load_matrix(array, precision)
    if profile.bad.total or (skip_weight and profile.asymmetry > WEIGHT_ASYMMETRY):
        return Measurements(profile)
    shift = damping.shift(profile.mean_eigenvalue)
    if not profile.symmetric:
        measured = _measure_asymmetric(matrix, profile, shift, array.label)
    elif complete:
        measured = Measurements.of(profile, dense.all_eigenvalues(matrix))
    else:
        bounded = _bound_extremes(matrix, profile, shift) if bounds else None
        measured = bounded or measure_ends(matrix, profile, shift, bracket)

    # The solvers overwrite the matrix, and a second copy would double the memory. So what
    # follows reads it again, which few factors need.
    del matrix
    measured = _with_hidden_negative(array, measured, shift)
    if count or complete:
        measured = measured._replace(inertia=_inertia(array, measured))
    return measured


def measure_diagonal(
    array: LazyArray, precision: str | None = None, complete: bool = False
) -> Measurements:
    """Measure the diagonal matrix of the entries of `array`, which has any shape.

    Each entry keeps its own digits, so rounding sets no noise floor above float64's resolution.
    `precision` and `complete` are as for `measure`.
    """
    require_matrix(array.label, (array.size,), copies=2)
    values = array.load().ravel()
    profile = Profile(
        shape=(array.size, array.size),
        dtype=array.dtype,
        bad=BadValues(),
        frobenius=frobenius(values),
        precision=precision or float_type(array.dtype),
    )
    if not math.isfinite(profile.frobenius):
        bad = bad_values(array)
        if bad.total:
            return Measurements(replace(profile, bad=bad))
    profile = replace(profile, trace=float(values.sum()), asymmetry=0.0, floor=profile.resolution)
    if complete or array.size <= SORTED or values.min() < 0:
        values.sort()
        inertia = features.count_beyond(values, profile.floor)
        measured = Measurements.of(profile, values)._replace(inertia=inertia)
        if -profile.floor <= values[0] < 0:
            found = hidden.find_hidden_entry(values, profile.precision, array.unit)
            return measured._replace(hidden_floor=found.floor if found else None)
        return measured
    return Measurements(profile, extremes=(float(values.min()), float(values.max())))


def measure_ends(
    matrix: Floats, profile: Profile, shift: float = 0.0, bracket: Bracket | None = None
) -> Measurements:
    """Measure at least the extremes of the symmetric `matrix` [n, n], which is overwritten.

    The smallest is accurate relative to itself plus `shift`. `bracket` is as for `measure`.
    """
    if len(matrix) >= dense.WIDE:
        from kfac_cli.numerics.solvers.extremes import extremes

        ends = extremes(matrix, profile.frobenius, profile.floor, shift, bracket)
        if ends:
            return Measurements(profile, extremes=ends)
    return Measurements.of(profile, dense.all_eigenvalues(matrix))


def _measure_asymmetric(matrix: Floats, profile: Profile, shift: float, label: str) -> Measurements:
    """Measure the singular values of `matrix` [m, n] + shift * I. It is overwritten."""
    negative = None
    if profile.resembles_factor:
        # Singular values have no sign, so its symmetric part is judged too.
        require_matrix(label, matrix.shape)
        negative = _negative_extremes(matrix, profile)
    add_to_diagonal(matrix, shift)
    return Measurements(profile, singular_values=dense.singular_values(matrix), negative=negative)


def _negative_extremes(matrix: Floats, profile: Profile) -> Bracket | None:
    """Return the extremes of (M + M^T) / 2, if neither rounding nor asymmetry explains the sign."""
    symmetric_part = matrix.copy()
    symmetrize_in_place(symmetric_part)
    ends = measure_ends(symmetric_part, profile).extremes
    # More asymmetry than a narrower type explains moves the eigenvalues by up to its own norm.
    skew = 0.0
    if profile.asymmetry > WIDENED_ASYMMETRY:
        skew = profile.asymmetry * profile.frobenius / 2
    return ends if ends and ends[0] < -profile.floor - skew else None


def _bound_extremes(matrix: Floats, profile: Profile, shift: float) -> Measurements | None:
    """Return bounds on the extremes of a sound symmetric `matrix` [n, n], which is overwritten.

    One Cholesky factorisation proves it semi-definite, and clear of the noise floor once `shift`
    is added. If that fails the result is None, and `matrix` is as it was.
    """
    from kfac_cli.numerics.solvers.shifted import Shifted

    n = len(matrix)
    norm = profile.frobenius
    if not is_moderate(norm):
        return None
    # Each bound leaves half a floor for the factorisation's own rounding.
    low = -profile.floor / 2
    if shift:
        low = max(low, 1.5 * profile.floor - shift)
    shifted = Shifted(matrix)
    row_bounds = np.full(n, low)
    if profile.outliers:
        # It must also be semi-definite on the scale of its other features.
        own_floors = profile.outliers.floor * features.excess(shifted.diagonal, profile.outliers)
        row_bounds = np.maximum(row_bounds, -own_floors / 2)
    if profile.witness_level:
        depths = hidden.least_depths(shifted.diagonal, profile.witness_level)
        row_bounds = np.maximum(row_bounds, -depths / 2)
    if not shifted.factor(row_bounds):
        shifted.restore()
        return None
    # The eigenvalues x of M - low I are not negative, so the largest is at least sum(x^2) / sum(x).
    sum_of_squares = norm * norm - 2 * low * profile.trace + n * low * low
    largest_at_least = low + sum_of_squares / (profile.trace - n * low)
    # Every diagonal entry lies between the extremes.
    largest_at_least = max(largest_at_least, float(shifted.diagonal.max()))
    smallest_at_most = float(shifted.diagonal.min())
    inner = (smallest_at_most + profile.floor, largest_at_least - profile.floor)
    return Measurements(profile, extremes=(low, norm), inner=inner)


def _with_hidden_negative(array: LazyArray, measured: Measurements, shift: float) -> Measurements:
    """Return `measured`, with a `hidden_floor` if large features hide a negative eigenvalue.

    `shift` is the damping that it was measured for.
    """
    profile = measured.profile
    if not measured.extremes or measured.inner or measured.extremes[0] < -profile.floor:
        return measured
    smallest, largest = measured.extremes
    if profile.outliers:
        floor = max(profile.outliers.floor, profile.resolution)
        if smallest < -floor and features.hides_negative(_reread(array, profile), profile.outliers):
            return measured._replace(hidden_floor=floor)

    level = profile.witness_level
    error = profile.resolution + ACCURACY * shift
    if not level or smallest - error >= -level / hidden.REACH:
        return measured
    found = hidden.find_hidden(_reread(array, profile), level, profile.precision, array.unit)
    if found is None:
        return measured
    # Beside features that are large enough, even float64's solver gives rounding alone.
    smallest = min(smallest, found.at_most) if smallest < -error else found.at_most
    return measured._replace(extremes=(smallest, largest), hidden_floor=found.floor)


def _reread(array: LazyArray, profile: Profile) -> Floats:
    """Return a new float64 copy [n, n] of the matrix that has this `profile`."""
    return load_matrix(array, profile.precision)[0]


def _inertia(array: LazyArray, measured: Measurements) -> features.Inertia | None:
    """Count the positive and negative eigenvalues, or return None unless all are known."""
    profile = measured.profile
    values = measured.eigenvalues if profile.symmetric else measured.singular_values
    if values is None:
        return None
    unscaled = features.count_beyond(values, profile.floor)
    if not profile.resembles_factor:  # so its rows are not features
        return unscaled
    if unscaled.positive == profile.size and features.is_plainly_full_rank(
        float(values[0]), profile.largest_diagonal, profile.size, profile.precision
    ):
        return unscaled
    scaled, could_be_gram = features.scaled_inertia(
        _reread(array, profile), profile.precision, array.unit, profile.symmetric
    )
    if could_be_gram:
        return scaled
    # The diagonal of any other matrix need not be its scale, so the higher count stands.
    return max(scaled, unscaled, key=sum)
