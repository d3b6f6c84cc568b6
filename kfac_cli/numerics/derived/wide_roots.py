"""Clears a wide root without its eigenvectors, which would take many times as long.

Each step here shows that the test of the same name in `roots.py` would pass. A root that is not
cleared gets those tests, so the verdict is the same at every width.
"""

import math

import numpy as np
from scipy.linalg import lapack

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.derived import root_limits
from kfac_cli.numerics.derived.root_limits import FREE, Limits, misfit, rival_powers
from kfac_cli.numerics.derived.verdicts import MARGIN, probes
from kfac_cli.numerics.spectra.profile import add_to_diagonal
from kfac_cli.numerics.survey import frobenius, ratio

# Steps of the power iteration that bounds the largest eigenvalue of X from below.
STEPS = 4


def is_cleared(
    x: Floats, asymmetry: float, factor: Floats | None, power: float | None, limits: Limits
) -> bool:
    """Is the root `x` [n, n] shown to be sound? `asymmetry` is ||X - X^T|| / ||X||."""
    if not asymmetry <= limits.asymmetry:
        return False
    triangle = _cholesky((x + x.T) / 2)
    if triangle is None:
        return False
    if factor is None or power is None:
        return True
    symmetric = asymmetry <= root_limits.SYMMETRIC
    # Y is (X X^T)^(-p / 2), which products give only for these.
    if power % (1 if symmetric else 2):
        return False
    inverse = _inverse_from(triangle) if symmetric else np.linalg.inv(x)
    del triangle
    return _fits(x, np.asarray(inverse, np.float64), factor, round(power), limits)


def _fits(x: Floats, inverse: Floats, factor: Floats, power: int, limits: Limits) -> bool:
    """Every estimate of a range errs towards a smaller tolerance than the true one."""
    schedule, norm = limits.schedule, frobenius(factor)
    vectors = probes(len(x), x.dtype)
    of_factor = (factor @ vectors + factor.T @ vectors) / 2
    powers = _powers(inverse, vectors, max(8, 2 * power))
    inverse_norm = ratio(frobenius(powers[-1]), frobenius(powers[-2]))
    if not 0 < inverse_norm < math.inf:
        return False
    limit = limits.misfit(power, 1 / inverse_norm, _least_norm(x, vectors), norm)
    if limit > root_limits.BLURRED:
        return False
    top = float(np.float64(inverse_norm) ** power)
    if schedule.fresh:
        return misfit(powers[power], of_factor, vectors, schedule, top) <= limit / MARGIN
    if not _fits_no_other_power(powers, of_factor, power, limit):
        return False
    if not limits.has_lower_bound:
        return True
    slack = _whole_power(inverse, power)
    slack *= -schedule.kept
    slack += (factor + factor.T) / 2
    add_to_diagonal(slack, limits.allowed_shortfall(top, norm) + limit * schedule.kept * top)
    return _cholesky(slack) is not None


def _fits_no_other_power(powers: list[Floats], of_factor: Floats, power: int, limit: float) -> bool:
    def free_misfit(p: float) -> float:
        return misfit(powers[round(p)], of_factor, powers[0], FREE)

    tight = min(limit, root_limits.TIGHT_FIT)
    if free_misfit(power) < root_limits.FAR_LOOSER * tight / MARGIN:
        return True
    loose = MARGIN * root_limits.TIGHT_FIT
    return all(p == round(p) and free_misfit(p) > loose for p in rival_powers(power))


def _powers(inverse: Floats, vectors: Floats, last: int) -> list[Floats]:
    """Return V, X^-1 V, X^-T X^-1 V and so on, up to the power `last`."""
    found = [vectors]
    for step in range(last):
        found.append((inverse.T if step % 2 else inverse) @ found[-1])
    return found


def _least_norm(x: Floats, vectors: Floats) -> float:
    """Return a number that the largest singular value of `x` is at least."""
    for _ in range(STEPS):
        vectors = x @ (vectors / frobenius(vectors))
    return frobenius(vectors)


def _whole_power(inverse: Floats, power: int) -> Floats:
    """Return Y, in a new array. A product with one's own transpose takes half the time."""
    if power == 1:
        return inverse.copy()
    if power % 2:
        return _whole_power(inverse, power - 1) @ inverse
    if power % 4:
        return np.asarray(np.linalg.matrix_power(inverse.T @ inverse, power // 2), np.float64)
    half = _whole_power(inverse, power // 2)
    return half.T @ half


def _cholesky(matrix: Floats) -> Floats | None:
    """Return U with U^T U = `matrix`, which is overwritten, or None if that is not definite."""
    triangle, failed = lapack.dpotrf(matrix.T, overwrite_a=1)
    sound = not failed and np.isfinite(triangle.diagonal()).all()
    return np.asarray(triangle, np.float64) if sound else None


def _inverse_from(triangle: Floats) -> Floats:
    upper = np.asarray(lapack.dpotri(triangle, overwrite_c=1)[0], np.float64)
    whole = upper + upper.T
    np.fill_diagonal(whole, upper.diagonal())
    return whole
