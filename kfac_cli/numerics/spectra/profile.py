"""A matrix held whole, and what can be said of it before any eigenvalue is known."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import InvalidParameterError
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Floats, InMemory, LazyArray, Shape, upper_tiles
from kfac_cli.numerics.precision import RESOLUTION, float_type, noise_floor, symmetry_tolerance
from kfac_cli.numerics.spectra.features import Outliers, find_outliers
from kfac_cli.numerics.survey import BadValues, bad_values, frobenius, ratio, skew_norm

# Above this asymmetry a square matrix is more likely a weight than a damaged factor.
WEIGHT_ASYMMETRY = 0.5


class Profile(NamedTuple):
    shape: Shape
    dtype: str
    precision: str  # the float type whose rounding it carries
    bad: BadValues
    frobenius: float = math.nan
    trace: float = math.nan
    asymmetry: float = math.nan  # ||M - M^T||_F / ||M||_F
    floor: float = math.nan
    dead_rows: tuple[int, ...] = ()
    largest_diagonal: float = math.nan
    outliers: Outliers | None = None

    @property
    def size(self) -> int:
        return min(self.shape)

    @property
    def mean_eigenvalue(self) -> float:
        return self.trace / self.size

    @property
    def symmetric(self) -> bool:
        return self.asymmetry <= symmetry_tolerance(self.size, self.precision)

    @property
    def resolution(self) -> float:
        """What the smallest eigenvalue of a positive definite matrix must exceed."""
        return RESOLUTION * self.frobenius


@np.errstate(all="ignore")
def load_matrix(
    array: LazyArray, precision: str | None = None, copies: float = 1.1
) -> tuple[Floats, Profile]:
    """`array` [m, n] in float64, as (M + M^T) / 2 if it is symmetric, and its profile.

    `copies` is how many times its size the caller's work will take.
    """
    require_matrix(array.label, array.shape, copies)
    matrix, precision = array.load(), precision or float_type(array.dtype)
    profile = Profile(array.shape, array.dtype, precision, BadValues(), frobenius(matrix))
    if not math.isfinite(profile.frobenius):
        bad = bad_values(InMemory(matrix))
        if bad.total:
            return matrix, profile._replace(bad=bad)
        raise InvalidParameterError(f"the norm of {array.label} overflows float64. Scale it down.")
    profile = profile._replace(floor=noise_floor(matrix, profile.frobenius, precision, array.unit))
    if array.shape[0] != array.shape[1]:
        return matrix, profile
    skew = 0.0
    for rows, columns in upper_tiles(len(matrix), 120):
        gap = skew_norm(matrix[rows, columns], matrix[columns, rows].copy())
        skew = math.hypot(skew, gap, 0 if rows == columns else gap)
    suspects = np.flatnonzero(matrix.diagonal() == 0)
    profile = profile._replace(
        trace=float(matrix.trace()),
        asymmetry=ratio(skew, profile.frobenius),
        dead_rows=tuple(int(i) for i in suspects if not matrix[i].any()),
        largest_diagonal=float(matrix.diagonal().max()),
    )
    if skew and profile.symmetric:
        symmetrize_in_place(matrix)
    if profile.symmetric:
        profile = profile._replace(outliers=find_outliers(matrix, precision, array.unit))
    return matrix, profile


def symmetrize_in_place(matrix: Floats) -> None:
    """M <- (M + M^T) / 2 on the last two axes."""
    for rows, columns in upper_tiles(matrix.shape[-1]):
        mean = 0.5 * matrix[..., rows, columns] + 0.5 * matrix[..., columns, rows].mT
        matrix[..., rows, columns], matrix[..., columns, rows] = mean, mean.mT


def add_to_diagonal(matrix: Floats, shift: float) -> None:
    np.fill_diagonal(matrix, matrix.diagonal() + shift)
