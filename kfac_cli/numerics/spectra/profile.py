"""A matrix held whole, and what can be said of it before any eigenvalue is known."""

import math
from dataclasses import dataclass, replace

import numpy as np

from kfac_cli import refusals
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Floats, InMemory, LazyArray, upper_tiles
from kfac_cli.numerics.algebra import symmetrize_in_place
from kfac_cli.numerics.finite import BadValues, bad_values
from kfac_cli.numerics.norms import frobenius, ratio, skew_norm
from kfac_cli.numerics.precision import RESOLUTION, float_type, noise_floor, symmetry_tolerance
from kfac_cli.numerics.spectra.features import Outliers, find_outliers
from kfac_cli.numerics.spectra.hidden import witness_level
from kfac_cli.numerics.stats import ArrayStats

# Above this asymmetry a square matrix is more likely a weight than a damaged factor.
WEIGHT_ASYMMETRY = 0.5
# Two tiles of this width stay in the cache while one is transposed.
TILE = 120


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile(ArrayStats):
    """The stats of a matrix [m, n], and the scales by which its eigenvalues are judged.

    One that holds NaN or Inf has no floor, and only a square one has the fields after that.
    """

    precision: str  # the float type whose rounding it carries
    floor: float = math.nan  # the noise floor
    dead_rows: tuple[int, ...] = ()  # those that are all zero
    largest_diagonal: float = math.nan
    outliers: Outliers | None = None
    witness_level: float = 0.0  # the size of its small features, or 0 if it has too few features

    @property
    def size(self) -> int:
        """The number of its eigenvalues, or of its singular values."""
        return min(self.shape)

    @property
    def mean_eigenvalue(self) -> float:
        """trace / n."""
        return self.trace / self.size

    @property
    def symmetric(self) -> bool:
        """Whether it is square, and symmetric but for rounding."""
        return self.asymmetry <= symmetry_tolerance(self.size, self.precision)

    @property
    def resembles_factor(self) -> bool:
        """Whether it is square, finite, and near enough to symmetric to be a damaged factor."""
        return self.asymmetry <= WEIGHT_ASYMMETRY

    @property
    def resolution(self) -> float:
        """What the smallest eigenvalue of a positive definite matrix must exceed."""
        return RESOLUTION * self.frobenius


@np.errstate(all="ignore")
def load_matrix(
    array: LazyArray, precision: str | None = None, copies: float = 1.1
) -> tuple[Floats, Profile]:
    """Return a float64 copy of `array` [m, n], and its profile.

    The copy is (M + M^T) / 2 if M is symmetric but for rounding. `precision` is the type whose
    rounding it carries, if that is not its stored type. `copies` is how many times its size the
    caller's work will take.
    """
    require_matrix(array.label, array.shape, copies)
    matrix = array.load()
    precision = precision or float_type(array.dtype)
    norm = frobenius(matrix)
    profile = Profile(
        shape=array.shape, dtype=array.dtype, bad=BadValues(), frobenius=norm, precision=precision
    )
    if not math.isfinite(norm):
        bad = bad_values(InMemory(matrix))
        if not bad.total:
            raise refusals.norm_overflows(array.label)
        return matrix, replace(profile, bad=bad)

    floor = noise_floor(matrix, norm, precision, array.unit)
    if array.shape[0] != array.shape[1]:
        return matrix, replace(profile, floor=floor)

    skew = _skew(matrix)
    profile = replace(
        profile,
        floor=floor,
        trace=float(matrix.trace()),
        asymmetry=ratio(skew, norm),
        dead_rows=_dead_rows(matrix),
        largest_diagonal=float(matrix.diagonal().max()),
    )
    if not profile.symmetric:
        return matrix, profile
    if skew:
        symmetrize_in_place(matrix)
    outliers = find_outliers(matrix, precision, array.unit)
    level = witness_level(matrix.diagonal(), precision, array.unit)
    return matrix, replace(profile, outliers=outliers, witness_level=level)


def _skew(matrix: Floats) -> float:
    """Return ||M - M^T||_F of `matrix` [n, n], with no second copy of it."""
    skew = 0.0
    for rows, columns in upper_tiles(len(matrix), TILE):
        gap = skew_norm(matrix[rows, columns], matrix[columns, rows].copy())
        mirrored_gap = 0.0 if rows == columns else gap
        skew = math.hypot(skew, gap, mirrored_gap)
    return skew


def _dead_rows(matrix: Floats) -> tuple[int, ...]:
    """Return the indices of the rows of `matrix` [n, n] that are all zero."""
    suspects = np.flatnonzero(matrix.diagonal() == 0)
    return tuple(int(i) for i in suspects if not matrix[i].any())
