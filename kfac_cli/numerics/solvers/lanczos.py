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

# Says, from an estimate, its residual and the steps so far, whether the iteration may stop.
StoppingTest = Callable[[float, float, int], bool]


class Ritz(NamedTuple):
    """An estimate of the largest eigenvalue, and of its vector.

    `value` is at most the largest eigenvalue, and within `residual` of some eigenvalue.
    """

    value: float
    residual: float
    vector: Floats  # [n]
    converged: bool = False


def random_start(*shape: int, seed: int = 20_151_503) -> Floats:
    """Return normal random numbers of `shape`. They are seeded, so that results repeat."""
    return np.random.default_rng(seed).standard_normal(shape)


def worst_error(n: int, steps: int) -> float:
    """Return a bound on the relative error after `steps` on a positive definite operator [n, n].

    Kuczynski and Wozniakowski (1992) show, for any spectrum, that a random start leaves an error
    above e with a chance of at most 1.648 sqrt(n) exp(-sqrt(e) (2 steps - 1)). This is the e for
    a chance of one in a thousand.
    """
    return (math.log(1648 * math.sqrt(n)) / (2 * steps - 1)) ** 2


def lanczos(
    apply: Callable[[Floats], Floats], start: Floats, steps: int, may_stop: StoppingTest
) -> Ritz:
    """Return an estimate of the largest eigenvalue of the operator that `apply` multiplies by.

    It iterates from `start` [n] until `may_stop`, or for `steps` steps. The value is NaN if the
    operator overflows.
    """
    basis = np.empty((len(start), steps), order="F")
    # In that basis the operator is a tridiagonal matrix.
    diagonal = np.zeros(steps)
    off_diagonal = np.empty(steps)
    vector = start
    norm = float(blas.dnrm2(start))
    for k in range(steps):
        known = basis[:, : k + 1]
        known[:, k] = vector / norm
        vector = apply(known[:, k])
        # Take out what the basis already spans. The second pass removes what rounding left.
        for _ in range(2):
            overlap = blas.dgemv(1.0, known, vector, trans=1)
            vector = blas.dgemv(-1.0, known, overlap, 1.0, vector)
            diagonal[k] += overlap[k]
        norm = float(blas.dnrm2(vector))
        if not np.isfinite(norm):
            return Ritz(np.nan, np.nan, start)
        off_diagonal[k] = norm
        largest, coordinates = eigh_tridiagonal(
            diagonal[: k + 1], off_diagonal[:k], select="i", select_range=(k, k)
        )
        value = float(largest[0])
        residual = norm * abs(float(coordinates[-1, 0]))
        converged = norm == 0 or may_stop(value, residual, k + 1)
        if converged:
            break
    eigenvector = np.asarray(blas.dgemv(1.0, known, coordinates[:, 0]))
    return Ritz(value, residual, eigenvector, converged)
