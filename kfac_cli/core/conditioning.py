"""A matrix's extreme eigenvalues, and its condition number and status under a damping."""

import math
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np

from kfac_cli.arrays import Floats, LazyArray
from kfac_cli.core.profile import WEIGHT_ASYMMETRY, Profile, add_to_diagonal, load_matrix
from kfac_cli.errors import DimensionMismatchError
from kfac_cli.text import dims

# From this width SciPy repays its import: it works in place, and has what the fast paths need.
WIDE = 1000

Bracket = tuple[float, float]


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


class Analysis(NamedTuple):
    """What the eigensolver found. It is small, so that it can travel from a worker."""

    profile: Profile
    # Ascending and undamped. Only the two ends where the matrix is proved not indefinite.
    eigenvalues: Floats | None = None
    # Ascending, for a matrix that is not symmetric, with the damping given to `analyse`.
    singular_values: Floats | None = None

    def damped(self, damping: float = 0.0) -> Conditioning:
        """The conditioning of M + damping * I."""
        profile = self.profile
        if self.eigenvalues is not None:
            values = self.eigenvalues + damping
            ends = float(values[0]), float(values[-1])
        elif self.singular_values is not None:
            values, ends = self.singular_values, None
        else:
            return Conditioning(math.nan, Status.NON_FINITE)
        least, most = float(np.abs(values).min()), float(np.abs(values).max())
        condition = most / least if least > profile.resolution else math.inf
        if values[0] < -profile.floor:
            status = Status.INDEFINITE
        elif values[0] <= profile.resolution:
            condition, status = math.inf, Status.SINGULAR
        else:
            status = Status.NEAR_SINGULAR if values[0] <= profile.floor else Status.OK
        return Conditioning(condition, status, *(ends or ()))


def analyse(
    array: LazyArray,
    damping: float = 0.0,
    *,
    precision: str | None = None,
    complete: bool = False,
    skip_weight: bool = False,
    bracket: Bracket | None = None,
) -> Analysis:
    """Analyse the matrix `array` [m, n], accurately enough to add `damping` or more.

    `complete` asks for every eigenvalue. `skip_weight` stops at the profile of a probable weight.
    `bracket` is where the smallest eigenvalue is expected; a wrong one only costs time.
    """
    if damping and array.shape[0] != array.shape[1]:
        raise DimensionMismatchError(
            f"{array.label} is {dims(array.shape)}, and only a square matrix can be damped. "
            "Leave out --damping."
        )
    matrix, profile = load_matrix(array, precision)
    if profile.bad.total or (skip_weight and profile.asymmetry > WEIGHT_ASYMMETRY):
        return Analysis(profile)
    if not profile.symmetric:
        add_to_diagonal(matrix, damping)
        return Analysis(profile, singular_values=singular_values(matrix))
    if complete:
        return Analysis(profile, all_eigenvalues(matrix))
    return Analysis(profile, end_eigenvalues(matrix, profile, damping, bracket))


def end_eigenvalues(
    matrix: Floats, profile: Profile, damping: float = 0.0, bracket: Bracket | None = None
) -> Floats:
    """Ascending eigenvalues of a symmetric matrix, which is overwritten.

    They may be just the two ends, unless one lies below minus the noise floor.
    """
    if len(matrix) >= WIDE:
        from kfac_cli.core.extremes import extremes

        ends = extremes(matrix, profile.frobenius, profile.floor, damping, bracket)
        if ends is not None:
            return ends
    return all_eigenvalues(matrix)


def all_eigenvalues(matrix: Floats) -> Floats:
    """Ascending eigenvalues of a symmetric matrix, which may be overwritten."""
    if len(matrix) < WIDE:
        return np.asarray(np.linalg.eigvalsh(matrix), dtype=np.float64)
    import scipy.linalg

    values = scipy.linalg.eigvalsh(matrix.T, overwrite_a=True, check_finite=False, driver="evd")
    return np.asarray(values, dtype=np.float64)


def eigenpairs(matrix: Floats) -> tuple[Floats, Floats]:
    """Ascending eigenvalues [n] and eigenvectors [n, n], as columns, of a symmetric matrix."""
    if len(matrix) < WIDE:
        values, vectors = np.linalg.eigh(matrix)
    else:
        import scipy.linalg

        # Divide and conquer is the quicker, but its workspace size overflows from 32,767.
        driver: Literal["evd", "evr"] = "evd" if len(matrix) < 32_767 else "evr"
        values, vectors = scipy.linalg.eigh(matrix.T, check_finite=False, driver=driver)
    return np.asarray(values, dtype=np.float64), np.asarray(vectors, dtype=np.float64)


def singular_values(matrix: Floats) -> Floats:
    """Ascending singular values of a matrix, which may be overwritten."""
    if min(matrix.shape) < WIDE:
        values = np.linalg.svdvals(matrix)
    else:
        import scipy.linalg

        values = scipy.linalg.svdvals(matrix.T, overwrite_a=True, check_finite=False)
    return np.asarray(values[::-1], dtype=np.float64)
