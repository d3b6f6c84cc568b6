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

# A feature is an outlier when its values are ten times those of most others.
OUTLIER = 100
# Scaled to a unit diagonal, a Gram matrix has no entry above 1. This leaves room for rounding.
NO_GRAM = 2.0


class Outliers(NamedTuple):
    """A few features that hold most of the trace."""

    indices: tuple[int, ...]  # the largest first
    share: float  # of the trace
    typical: float  # the upper quartile of the diagonal
    floor: float  # the noise floor, once they are scaled down to `typical`


class Inertia(NamedTuple):
    """How many eigenvalues are positive, and how many negative, beyond rounding."""

    positive: int
    negative: int


@np.errstate(all="ignore")
def find_outliers(matrix: Floats, precision: str, unit: float) -> Outliers | None:
    """Return the outliers of `matrix` [n, n]. `precision` and `unit` are as for `noise_floor`."""
    diagonal = matrix.diagonal()
    live = np.sort(diagonal[diagonal > 0])
    if not live.size:
        return None
    typical = float(live[3 * (len(live) - 1) // 4])
    count = int((live > OUTLIER * typical).sum())
    share = float(live[len(live) - count :].sum() / live.sum())
    if share <= 0.5:
        return None
    found = Outliers(tuple(np.argsort(-diagonal)[:count].tolist()), share, typical, math.nan)
    shrink = 1 / excess(diagonal, found)
    # In units of `typical`, so that the squares stay in range.
    rows = np.array([np.square(row / typical) @ shrink for row in matrix]) * shrink
    norm = typical * math.sqrt(rows.sum())
    row_norm = typical * math.sqrt(rows.max())
    return found._replace(floor=floor_from_norms(len(matrix), norm, row_norm, precision, unit))


def excess(diagonal: Floats, outliers: Outliers) -> Floats:
    """Return [n]: how many times the typical entry each outlier's is, and 1 for other features."""
    factors = np.ones(len(diagonal))
    places = list(outliers.indices)
    factors[places] = diagonal[places] / outliers.typical
    return factors


def hides_negative(matrix: Floats, outliers: Outliers) -> bool:
    """With its outliers scaled down, is the symmetric `matrix` indefinite? It is overwritten.

    Small features are not scaled up: a dead one's entries may be a solver's rounding alone.
    """
    _divide(matrix, np.sqrt(excess(matrix.diagonal(), outliers)))
    return bool(dense.all_eigenvalues(matrix)[0] < -outliers.floor)


def is_plainly_full_rank(smallest: float, largest_diagonal: float, n: int, precision: str) -> bool:
    """Does the `smallest` eigenvalue show full rank on any scaling, with no more work?"""
    if largest_diagonal <= 0 or smallest < SMALLEST_NORMAL[precision]:
        return False
    # The floor is highest when every entry of the scaled matrix is 1.
    highest = floor_from_norms(n, n, math.sqrt(n), precision, unit=0.0)
    return smallest / largest_diagonal > 2 * highest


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
    live = np.asarray(matrix.any(axis=1))
    scales = _scales(matrix, live, least)
    _divide(matrix, scales)
    could_be_gram = bool(max(matrix.max(), -matrix.min()) <= NO_GRAM)
    floor = noise_floor(matrix, frobenius(matrix), precision, unit=0.0)
    if precision in HALF:
        floor += EPS[precision] * float(np.linalg.norm(least / scales[live] ** 2))
    if not math.isfinite(floor):
        return Inertia(0, 0), False
    values = dense.all_eigenvalues(matrix) if symmetric else dense.singular_values(matrix)
    return count_beyond(values, floor), could_be_gram


def count_beyond(values: Floats, floor: float) -> Inertia:
    """Count the `values` above `floor`, and those below minus `floor`."""
    return Inertia(int((values > floor).sum()), int((values < -floor).sum()))


def _scales(matrix: Floats, live: Array, least: float) -> Floats:
    """Return sqrt(|M_ii|). A row whose diagonal entry is zero goes by its other entries."""
    diagonal = np.abs(matrix.diagonal())
    scales = np.sqrt(np.maximum(diagonal, least or np.finfo(np.float64).tiny))
    known = diagonal > 0
    for i in np.flatnonzero(live & ~known):
        row = np.abs(matrix[i])
        by_others = (row[known] / scales[known]).max(initial=0)
        scales[i] = max(scales[i], by_others or math.sqrt(row.max()))
    return scales


def _divide(matrix: Floats, scales: Floats) -> None:
    matrix /= scales[:, None]
    matrix /= scales
