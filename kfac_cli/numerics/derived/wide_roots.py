"""Clears a wide root X without its eigenvectors, which would take many times as long.

Each step here shows that a test in `roots.py` would pass. A root that is not cleared gets those
tests, so the verdict is the same at every width. As there, Y = X^-p and M is the factor.
"""

import math

import numpy as np
from scipy.linalg import lapack

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.algebra import add_to_diagonal
from kfac_cli.numerics.derived import root_limits
from kfac_cli.numerics.derived.probes import MARGIN, probes
from kfac_cli.numerics.derived.root_limits import FREE, Limits, misfit, rival_powers
from kfac_cli.numerics.norms import frobenius, ratio

# Steps of the power iteration that bounds the largest eigenvalue of X from below.
STEPS = 4


def is_cleared(
    root: Floats, asymmetry: float, factor: Floats | None, power: float | None, limits: Limits
) -> bool:
    """Return whether `root` [n, n] is shown to be sound. False does not say that it is flawed.

    `asymmetry` is ||X - X^T|| / ||X||, and the other arguments are as for `roots.judge_root`.
    """
    if not asymmetry <= limits.asymmetry:
        return False
    triangle = _cholesky((root + root.T) / 2)
    if triangle is None:
        return False
    if factor is None or power is None:
        return True
    symmetric = asymmetry <= root_limits.SYMMETRIC
    # Y is (X X^T)^(-p / 2). Products give that for an even p, or any whole p if X is symmetric.
    power_step = 1 if symmetric else 2
    if power % power_step != 0:
        return False
    inverse = _inverse_from(triangle) if symmetric else np.linalg.inv(root)
    del triangle  # to free its memory
    return _fits(root, np.asarray(inverse, np.float64), factor, round(power), limits)


def _fits(root: Floats, inverse: Floats, factor: Floats, power: int, limits: Limits) -> bool:
    """Return whether `inverse` to `power` plainly fits `factor`, as its schedule has it.

    Every estimate of a range errs towards a smaller tolerance than the true one.
    """
    schedule = limits.schedule
    factor_norm = frobenius(factor)
    vectors = probes(len(root), root.dtype)
    probed_factor = (factor @ vectors + factor.T @ vectors) / 2
    highest_rival = max(*root_limits.POWERS, 2 * power)
    probed_powers = _probed_powers(inverse, vectors, highest_rival)
    # Those products are a power iteration too.
    inverse_norm = ratio(frobenius(probed_powers[-1]), frobenius(probed_powers[-2]))
    if not 0 < inverse_norm < math.inf:
        return False
    limit = limits.misfit(power, 1 / inverse_norm, _least_norm(root, vectors), factor_norm)
    if limit > root_limits.BLURRED:
        return False
    top = float(np.float64(inverse_norm) ** power)  # the largest eigenvalue of Y
    if schedule.fresh:
        return misfit(probed_powers[power], probed_factor, vectors, schedule, top) <= limit / MARGIN
    if not _fits_no_other_power(probed_powers, probed_factor, power, limit):
        return False
    if not limits.has_lower_bound:
        return True
    # M - kept * Y must be positive definite, once what is allowed is added. It is built in place.
    remainder = _whole_power(inverse, power)
    remainder *= -schedule.kept
    remainder += (factor + factor.T) / 2
    allowed = limits.allowed_shortfall(top, factor_norm) + limit * schedule.kept * top
    add_to_diagonal(remainder, allowed)
    return _cholesky(remainder) is not None


def _fits_no_other_power(
    probed_powers: list[Floats], probed_factor: Floats, power: int, limit: float
) -> bool:
    """Return whether X plainly fits its own `power`, or else plainly fits none of its rivals."""
    vectors = probed_powers[0]

    def free_misfit(candidate: float) -> float:
        return misfit(probed_powers[round(candidate)], probed_factor, vectors, FREE)

    tight = min(limit, root_limits.TIGHT_FIT)
    if free_misfit(power) < root_limits.FAR_LOOSER * tight / MARGIN:
        return True
    loose = MARGIN * root_limits.TIGHT_FIT
    # A rival that is not a whole number cannot be ruled out by products.
    return all(
        rival == round(rival) and free_misfit(rival) > loose for rival in rival_powers(power)
    )


def _probed_powers(inverse: Floats, vectors: Floats, last: int) -> list[Floats]:
    """Return V, X^-1 V, X^-T X^-1 V and so on, each [n, k], up to the power `last`."""
    products = [vectors]
    for step in range(last):
        operator = inverse if step % 2 == 0 else inverse.T
        products.append(operator @ products[-1])
    return products


def _least_norm(root: Floats, vectors: Floats) -> float:
    """Return a number that the largest singular value of `root` is at least."""
    for _ in range(STEPS):
        vectors = root @ (vectors / frobenius(vectors))
    return frobenius(vectors)


def _whole_power(inverse: Floats, power: int) -> Floats:
    """Return Y, in a new array. A product with one's own transpose takes half the time."""
    if power == 1:
        return inverse.copy()
    if power % 2 == 1:
        return _whole_power(inverse, power - 1) @ inverse
    if power % 4 == 2:
        return np.asarray(np.linalg.matrix_power(inverse.T @ inverse, power // 2), np.float64)
    half = _whole_power(inverse, power // 2)
    return half.T @ half


def _cholesky(matrix: Floats) -> Floats | None:
    """Return U with U^T U = `matrix`, which is overwritten, or None if that is not definite."""
    triangle, failed = lapack.dpotrf(matrix.T, overwrite_a=1)
    if failed or not np.isfinite(triangle.diagonal()).all():
        return None
    return np.asarray(triangle, np.float64)


def _inverse_from(triangle: Floats) -> Floats:
    """Return (U^T U)^-1, given the `triangle` U [n, n], which is overwritten."""
    upper, _ = lapack.dpotri(triangle, overwrite_c=1)
    whole = np.asarray(upper + upper.T, np.float64)
    np.fill_diagonal(whole, upper.diagonal())
    return whole
