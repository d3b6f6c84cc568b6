"""The Lanczos iteration for the largest eigenvalue of a symmetric operator.

Everything here calls SciPy's BLAS. NumPy has its own, and two thread pools taking turns on the
same cores slow each other down.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, eigh_tridiagonal

from kfac_cli.model.arrays import Floats


class Ritz(NamedTuple):
    """`value` is at most the largest eigenvalue, and within `residual` of some eigenvalue."""

    value: float
    residual: float
    vector: Floats
    enough: bool = False


def random_start(*shape: int, seed: int = 20_151_503) -> Floats:
    """Seeded, so that the same input gives the same output."""
    return np.random.default_rng(seed).standard_normal(shape)


def worst_error(n: int, steps: int) -> float:
    """A bound on the relative error after `steps` steps on a positive definite operator.

    It is Kuczynski and Wozniakowski's (1992), and holds for any spectrum on all but one random
    start in a thousand.
    """
    return (math.log(1648 * math.sqrt(n)) / (2 * steps - 1)) ** 2


def lanczos(
    apply: Callable[[Floats], Floats],
    start: Floats,
    steps: int,
    enough: Callable[[float, float, int], bool],
) -> Ritz:
    """Iterate from `start` [n] until `enough(value, residual, steps)`, or for `steps` steps."""
    basis = np.empty((len(start), steps), order="F")
    diagonal, off_diagonal = np.empty(steps), np.empty(steps)
    vector, norm = start, float(blas.dnrm2(start))
    for k in range(steps):
        known = basis[:, : k + 1]
        known[:, k] = vector / norm
        vector, diagonal[k] = apply(known[:, k]), 0.0
        for _ in range(2):  # the second pass removes what rounding left of the first
            overlap = blas.dgemv(1.0, known, vector, trans=1)
            vector = blas.dgemv(-1.0, known, overlap, 1.0, vector)
            diagonal[k] += overlap[k]
        off_diagonal[k] = norm = float(blas.dnrm2(vector))
        if not np.isfinite(norm):
            return Ritz(np.nan, np.nan, start)
        values, mixes = eigh_tridiagonal(
            diagonal[: k + 1], off_diagonal[:k], select="i", select_range=(k, k)
        )
        value, residual = float(values[0]), norm * abs(float(mixes[-1, 0]))
        if done := not norm or enough(value, residual, k + 1):
            break
    return Ritz(value, residual, np.asarray(blas.dgemv(1.0, known, mixes[:, 0])), done)
