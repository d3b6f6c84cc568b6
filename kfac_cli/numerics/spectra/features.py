"""A factor's features, when they are on very different scales.

Rounding moves an entry of a Gram matrix by a share of sqrt(M_ii M_jj). So one large feature
raises the noise floor of the whole matrix, and yet takes no digits from the others.
"""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import EPS, HALF, SMALLEST_NORMAL, floor_from_norms, noise_floor
from kfac_cli.numerics.solvers import dense

# A feature is an outlier when its values are ten times those of most others, so that its diagonal
# entry is this many times theirs.
OUTLIER = 100
# Scaled to a unit diagonal, a Gram matrix has no entry above 1. This leaves room for rounding.
NO_GRAM = 2.0


class Outliers(NamedTuple):
    """A few features that hold most of the trace."""

    indices: tuple[int, ...]  # the largest first
    share: float  # of the trace
    typical: float  # the upper quartile of the diagonal
    bulk: float  # the diagonal entry that nine in ten of the other live features do not exceed
    floor: float  # the noise floor, once they are scaled down to `typical`


class Inertia(NamedTuple):
    """How many eigenvalues are positive, and how many negative, beyond rounding."""

    positive: int
    negative: int


@np.errstate(all="ignore")
def find_outliers(matrix: Floats, precision: str, unit: float) -> Outliers | None:
    """Return the outliers of a symmetric `matrix` [n, n], if they hold over half of its trace.

    `precision` and `unit` are as for `noise_floor`.
    """
    diagonal = matrix.diagonal()
    positive = np.sort(diagonal[diagonal > 0])
    if not positive.size:
        return None
    upper_quartile = float(positive[3 * (len(positive) - 1) // 4])
    large = positive[positive > OUTLIER * upper_quartile]
    share = float(large.sum() / positive.sum())
    if share <= 0.5:
        return None
    largest_first = np.argsort(-diagonal)[: len(large)]
    others = positive[: -len(large)]
    bulk = float(np.quantile(others, 0.9, method="inverted_cdf"))
    outliers = Outliers(tuple(largest_first.tolist()), share, upper_quartile, bulk, floor=math.nan)
    return outliers._replace(floor=_floor_scaled_down(matrix, outliers, precision, unit))


def _floor_scaled_down(matrix: Floats, outliers: Outliers, precision: str, unit: float) -> float:
    """Return the noise floor that `matrix` [n, n] would have with its outliers made typical."""
    typical = outliers.typical
    shrink = 1 / excess(matrix.diagonal(), outliers)
    # A row at a time to save memory, and in units of `typical` so that the squares stay in range.
    row_squares = np.array([np.square(row / typical) @ shrink for row in matrix]) * shrink
    norm = typical * math.sqrt(row_squares.sum())
    row_norm = typical * math.sqrt(row_squares.max())
    return floor_from_norms(len(matrix), norm, row_norm, precision, unit)


def excess(diagonal: Floats, outliers: Outliers) -> Floats:
    """Return [n]: how many times the typical entry each outlier's is, and 1 for other features."""
    factors = np.ones(len(diagonal))
    places = list(outliers.indices)
    factors[places] = diagonal[places] / outliers.typical
    return factors


def hides_negative(matrix: Floats, outliers: Outliers) -> bool:
    """Return whether the symmetric `matrix` [n, n] is indefinite with its outliers scaled down.

    It is overwritten. Small features are not scaled up, since a dead one's entries may be a
    solver's rounding alone.
    """
    divide_features(matrix, np.sqrt(excess(matrix.diagonal(), outliers)))
    return bool(dense.all_eigenvalues(matrix)[0] < -outliers.floor)


def is_plainly_full_rank(smallest: float, largest_diagonal: float, n: int, precision: str) -> bool:
    """Return whether a matrix [n, n] with this `smallest` eigenvalue has full rank once scaled.

    Scaling it to a unit diagonal leaves no eigenvalue under smallest / largest_diagonal. Where
    that clears any floor that it could have, `scaled_inertia` need not be run.
    """
    if largest_diagonal <= 0 or smallest < SMALLEST_NORMAL[precision]:
        return False
    # The floor is highest when every entry of the scaled matrix is 1.
    highest_floor = floor_from_norms(n, n, math.sqrt(n), precision, unit=0.0)
    return smallest / largest_diagonal > 2 * highest_floor


@np.errstate(all="ignore")
def scaled_inertia(
    matrix: Floats, precision: str, unit: float, symmetric: bool
) -> tuple[Inertia, bool]:
    """Count the eigenvalues of D^-1/2 M D^-1/2, where D is the diagonal of `matrix` [n, n].

    That has the signs of M's eigenvalues (Sylvester's law of inertia), and is the same however
    the features are scaled. If M is not `symmetric`, singular values are counted. `matrix` is
    overwritten. The second result says whether M could be a Gram matrix, as this assumes.
    """
    # Under the normal range a type's steps stop shrinking, so no feature is scaled up from there.
    least = SMALLEST_NORMAL[precision] * unit
    is_live = np.asarray(matrix.any(axis=1))
    scales = _scales(matrix, is_live, least)
    divide_features(matrix, scales)
    could_be_gram = bool(max(matrix.max(), -matrix.min()) <= NO_GRAM)
    floor = noise_floor(matrix, frobenius(matrix), precision, unit=0.0)
    if precision in HALF:
        # The fixed step of the subnormal numbers, as the scaling magnifies it.
        floor += EPS[precision] * float(np.linalg.norm(least / scales[is_live] ** 2))
    if not math.isfinite(floor):
        return Inertia(0, 0), False
    values = dense.all_eigenvalues(matrix) if symmetric else dense.singular_values(matrix)
    return count_beyond(values, floor), could_be_gram


def count_beyond(values: Floats, floor: float) -> Inertia:
    """Count the `values` above `floor`, and those below minus `floor`."""
    return Inertia(int((values > floor).sum()), int((values < -floor).sum()))


def _scales(matrix: Floats, is_live: Array, least: float) -> Floats:
    """Return each feature's scale [n], which is sqrt(|M_ii|) and at least sqrt(`least`).

    `is_live` [n] marks the rows that are not all zero. One whose diagonal entry is zero goes by
    its other entries.
    """
    diagonal = np.abs(matrix.diagonal())
    scales = np.sqrt(np.maximum(diagonal, least or np.finfo(np.float64).tiny))
    has_scale = diagonal > 0
    for i in np.flatnonzero(is_live & ~has_scale):
        row = np.abs(matrix[i])
        by_others = (row[has_scale] / scales[has_scale]).max(initial=0)
        scales[i] = max(scales[i], by_others or math.sqrt(row.max()))
    return scales


def divide_features(matrix: Floats, scales: Floats) -> None:
    """Replace each M_ij of `matrix` [n, n] by M_ij / (scales_i * scales_j)."""
    matrix /= scales[:, None]
    matrix /= scales
