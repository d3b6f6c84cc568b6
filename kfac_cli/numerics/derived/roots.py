"""An inverse or an inverse root X = T^(-1/p), against its factor M. T is the damped M.

`root_limits.py` gives the tolerances, and says why X is judged by Y = X^-p.
"""

import math

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.derived import root_limits
from kfac_cli.numerics.derived.probes import NARROW
from kfac_cli.numerics.derived.root_limits import FREE, Limits, misfit, rival_powers
from kfac_cli.numerics.derived.verdicts import Flaw, Partial, Verdict
from kfac_cli.numerics.norms import frobenius, ratio, skew_norm
from kfac_cli.numerics.precision import EPS, decomposition_error
from kfac_cli.numerics.solvers.dense import all_eigenvalues, eigenpairs

# The power of Shampoo's roots for a matrix, which stands in where the dump records none.
USUAL_POWER = 4
# A scale, a shift and a power can be chosen to fit any three eigenvalues.
FEWEST_TO_TELL_POWER = 4


def judge_root(stored: Array, factor: Array | None, power: float | None, limits: Limits) -> Verdict:
    """Judge the root `stored` [n, n], which should be its damped `factor` [n, n] to -1 / `power`.

    With no `factor` or no `power`, it need only be symmetric and positive definite.
    """
    root = stored.astype(np.float64, copy=False)
    if not root.any():
        return Verdict(Flaw.ZERO)
    asymmetry = ratio(skew_norm(root, root), frobenius(root))
    if factor is None:
        if_sound = Verdict(partial=Partial.NO_FACTOR)
    else:
        factor = factor.astype(np.float64, copy=False)
        is_held_in_full = power and limits.is_held_in_full
        if_sound = Verdict() if is_held_in_full else Verdict(partial=Partial.UNRECORDED)
    if len(root) > NARROW:
        from kfac_cli.numerics.derived.wide_roots import is_cleared

        if is_cleared(root, asymmetry, factor, power, limits):
            return if_sound
    return _objection(root, asymmetry, factor, power, limits) or if_sound


def _objection(
    root: Floats, asymmetry: float, factor: Floats | None, power: float | None, limits: Limits
) -> Verdict | None:
    """Return a flaw, or why none could show, or None. This takes every eigenpair of X."""
    signed, values, vectors = _decompose(root, asymmetry)
    blur = limits.blur(values.max())
    spread = values / max(values.min(), blur)
    # Each eigenvalue of Y is in doubt by this share. Where that passes 1 the solver saw only
    # noise, and an SVD then gives X either sign there, or pairs its two sides' vectors at random.
    solver_type = "float64" if limits.root_type == "float64" else "float32"
    doubt = decomposition_error(len(root), solver_type) * spread ** (power or USUAL_POWER)
    if asymmetry > limits.asymmetry + doubt.max():
        return Verdict(Flaw.ASYMMETRIC, asymmetry, limits.asymmetry)
    negative = signed[(signed < -blur) & (doubt < 1)]
    if negative.size:
        return Verdict(Flaw.NEGATIVE, float(negative.min()), float(values.max()))
    if factor is None or power is None:
        return None

    rotated = vectors.T @ factor @ vectors
    verdict = _against_factor(values, (rotated + rotated.T) / 2, power, limits)
    if verdict and limits.schedule.iterative and verdict.flaw in (Flaw.UNFIT, Flaw.AHEAD):
        # Newton's error in float32 grows with the condition number, in every direction.
        newton_error = EPS["float32"] * spread.max() ** power * math.sqrt(len(root))
        if verdict.size <= verdict.limit + newton_error:
            return Verdict(partial=Partial.ILL_CONDITIONED)
    return verdict


def _decompose(root: Floats, asymmetry: float) -> tuple[Floats, Floats, Floats]:
    """Return the eigenvalues [n] of X, their sizes [n], and their vectors [n, n] as columns.

    An X that is not symmetric gives its singular values, and its left singular vectors. Each value
    is signed by the cosine between its left and its right vector.
    """
    if asymmetry <= root_limits.SYMMETRIC:
        signed, vectors = eigenpairs((root + root.T) / 2)
        return signed, np.abs(signed), vectors
    left, values, right = np.linalg.svd(root)
    cosines = (left * right.T).sum(axis=0)
    return values * cosines, values, left


def _against_factor(values: Floats, factor: Floats, power: float, limits: Limits) -> Verdict | None:
    """Return an objection to a root with these eigenvalues [n], or None if it fits its factor.

    `factor` [n, n] is in the eigenbasis of X, where Y is the diagonal matrix of values^-power.
    """
    schedule = limits.schedule
    n = len(values)
    factor_norm = frobenius(factor)
    limit = limits.misfit(power, float(values.min()), float(values.max()), factor_norm)
    if limit > root_limits.BLURRED:
        return Verdict(partial=Partial.RANGE_TOO_WIDE)
    blur = limits.blur(values.max())
    zero_in_root = values <= blur
    zero_in_factor = factor.diagonal() <= decomposition_error(n, limits.factor_type) * factor_norm
    if schedule.epsilon is None and zero_in_root.any() and zero_in_factor[zero_in_root].all():
        return Verdict(partial=Partial.PSEUDO_INVERSE)

    values = np.maximum(values, blur)
    implied = values**-power  # the eigenvalues of Y
    top = implied.max()
    size = 0.0
    if schedule.fresh:
        size = misfit(np.diag(implied), factor, np.eye(n), schedule, top)
        if size <= limit:
            return None
    elif limits.has_lower_bound:
        # M has gained only semi-definite terms since the refresh, so M - kept * Y is one too.
        shortfall = -all_eigenvalues(factor - np.diag(schedule.kept * implied))[0]
        size = ratio(shortfall - limits.allowed_shortfall(top, factor_norm), schedule.kept * top)

    other = _other_power(values, factor, power, limit)
    if other:
        return Verdict(Flaw.POWER, -1 / other, -1 / power)
    if size <= limit:
        return None
    return Verdict(Flaw.UNFIT if schedule.fresh else Flaw.AHEAD, size, limit)


def _other_power(values: Floats, factor: Floats, power: float, limit: float) -> float | None:
    """Return the power that X fits, if it fits one tightly and its own far less. Lag cannot."""
    if len(values) < FEWEST_TO_TELL_POWER:
        return None
    # A root that is still c I but for rounding, as before any gradient came, fits any power.
    if power * np.ptp(values) <= limit * values.max():
        return None
    identity = np.eye(len(values))

    def free_misfit(candidate: float) -> float:
        implied = (values / values.min()) ** -candidate
        return misfit(np.diag(implied), factor, identity, FREE)

    tight = min(limit, root_limits.TIGHT_FIT)
    if free_misfit(power) < root_limits.FAR_LOOSER * tight:
        return None
    misfits = {rival: free_misfit(rival) for rival in rival_powers(power)}
    best = min(misfits, key=lambda rival: misfits[rival])
    return best if misfits[best] <= tight else None
