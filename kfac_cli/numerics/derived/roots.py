"""An inverse or an inverse root X = T^(-1/p), against its factor L."""

import math

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.derived import root_limits
from kfac_cli.numerics.derived.root_limits import FREE, Limits, misfit, rival_powers
from kfac_cli.numerics.derived.verdicts import ALONE, NARROW, UNRECORDED, Flaw, Verdict, rounding
from kfac_cli.numerics.precision import EPS
from kfac_cli.numerics.solvers.dense import all_eigenvalues, eigenpairs
from kfac_cli.numerics.survey import frobenius, ratio, skew_norm

LOST = "its range is too wide for its type to keep its smallest eigenvalues"


def root(stored: Array, factor: Array | None, power: float | None, limits: Limits) -> Verdict:
    """Judge the root `stored` [n, n], which should be its damped `factor` to -1 / `power`."""
    x = stored.astype(np.float64, copy=False)
    if not x.any():
        return Verdict(Flaw.ZERO)
    asymmetry = ratio(skew_norm(x, x), frobenius(x))
    if factor is None:
        sound = Verdict(partial=ALONE)
    else:
        factor = factor.astype(np.float64, copy=False)
        sound = Verdict() if power and limits.is_held_in_full else Verdict(partial=UNRECORDED)
    if len(x) > NARROW:
        from kfac_cli.numerics.derived.wide_roots import is_cleared

        if is_cleared(x, asymmetry, factor, power, limits):
            return sound
    return _objection(x, asymmetry, factor, power, limits) or sound


def _objection(
    x: Floats, asymmetry: float, factor: Floats | None, power: float | None, limits: Limits
) -> Verdict | None:
    """Return a flaw, or why none could show. This takes every eigenpair of X."""
    if asymmetry <= root_limits.SYMMETRIC:
        signed, vectors = eigenpairs((x + x.T) / 2)
        values = np.abs(signed)
    else:
        vectors, values, right = np.linalg.svd(x)
        signed = values * (vectors * right.T).sum(axis=0)
    blur = limits.blur(values.max())
    spread = values / max(values.min(), blur)
    # Each eigenvalue of Y is in doubt by this share. Where that passes 1 the solver saw only
    # noise, and an SVD then gives X either sign there, or pairs its two sides' vectors at random.
    solver_type = min(limits.root_type, "float32", key=EPS.__getitem__)
    doubt = rounding(len(x), solver_type) * spread ** (power or 4)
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
        newton = EPS["float32"] * spread.max() ** power * math.sqrt(len(x))
        if verdict.size <= verdict.limit + newton:
            return Verdict(partial="it is too ill-conditioned for Newton's iteration to be exact")
    return verdict


def _against_factor(values: Floats, factor: Floats, power: float, limits: Limits) -> Verdict | None:
    """`factor` is in the eigenbasis of X, where Y is the diagonal matrix of values^-power."""
    schedule, norm = limits.schedule, frobenius(factor)
    limit = limits.misfit(power, float(values.min()), float(values.max()), norm)
    if limit > root_limits.BLURRED:
        return Verdict(partial=LOST)
    lost = values <= limits.blur(values.max())
    null = factor.diagonal() <= rounding(len(values), limits.factor_type) * norm
    if schedule.epsilon is None and lost.any() and null[lost].all():
        return Verdict(partial="it is zero where its factor is, as a pseudo-inverse is")
    values = np.maximum(values, limits.blur(values.max()))
    y = values**-power
    size = 0.0
    if schedule.fresh:
        size = misfit(np.diag(y), factor, np.eye(len(y)), schedule, y.max())
        if size <= limit:
            return None
    elif limits.has_lower_bound:
        lowest = all_eigenvalues(factor - np.diag(schedule.kept * y))[0]
        size = ratio(-lowest - limits.allowed_shortfall(y.max(), norm), schedule.kept * y.max())
    if other := _other_power(values, factor, power, limit):
        return Verdict(Flaw.POWER, -1 / other, -1 / power)
    if size <= limit:
        return None
    return Verdict(Flaw.UNFIT if schedule.fresh else Flaw.AHEAD, size, limit)


def _other_power(values: Floats, factor: Floats, power: float, limit: float) -> float | None:
    """Return the power that X fits, if it fits one tightly and its own far less. Lag cannot."""
    identity = np.eye(len(values))

    def free_misfit(p: float) -> float:
        return misfit(np.diag((values / values.min()) ** -p), factor, identity, FREE)

    tight = min(limit, root_limits.TIGHT_FIT)
    if len(values) < 4 or free_misfit(power) < root_limits.FAR_LOOSER * tight:
        return None
    fits = {p: free_misfit(p) for p in rival_powers(power)}
    best = min(fits, key=fits.__getitem__)
    return best if fits[best] <= tight else None
