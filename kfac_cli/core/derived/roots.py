"""An inverse or an inverse root X = T^(-1/p), against its factor L.

X is judged by the matrix that it stands for, Y = X^-p. Holding X itself against T^(-1/p) would
weigh the null directions of L most, where a sound root is all rounding.
"""

import math

import numpy as np

from kfac_cli.core.derived.verdicts import (
    ALONE,
    MARGIN,
    NARROW,
    UNRECORDED,
    Flaw,
    Verdict,
    probes,
    rounding,
)
from kfac_cli.core.precision import EPS, HALF
from kfac_cli.core.solvers.dense import all_eigenvalues, eigenpairs
from kfac_cli.core.survey import frobenius, ratio
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.model.upkeep import Upkeep

# Newton's iterations stop when they cease to gain, and the libraries accept this much error.
ITERATIVE = 0.1
# If rounding X could move Y by more than this share, X says nothing about L.
BLURRED = 0.5
# The powers that one root is mistaken for: those of tensors with up to four axes.
POWERS = 1, 2, 3, 4, 6, 8
LOST = "its range is too wide for its type to keep its smallest eigenvalues"


def root(
    x: Array, factor: Array | None, power: float | None, upkeep: Upkeep, types: tuple[str, str]
) -> Verdict:
    """`x` and `factor` are [n, n], and `types` are their precisions."""
    n, own, unheld = len(x), types[0], ALONE if factor is None else UNRECORDED
    if n > NARROW and _looks_sound(x, factor, power, upkeep, types):
        held = factor is not None and power and (upkeep.fresh or _is_bounded(upkeep))
        return Verdict(partial="" if held else unheld)
    x = x.astype(np.float64)
    if not x.any():
        return Verdict(Flaw.ZERO)
    skew, loose = (
        ratio(frobenius(x - x.T), frobenius(x)),
        rounding(n, own) + ITERATIVE * upkeep.iterative,
    )
    if skew <= EPS["float32"] * 8:
        signed, vectors = eigenpairs((x + x.T) / 2)
        values = np.abs(signed)
    else:
        vectors, values, right = np.linalg.svd(x)
        signed = values * (vectors * right.T).sum(axis=0)
    # How far rounding can have moved an eigenvalue of X. Errors of entries mostly cancel.
    blur = (EPS[own] if own in HALF else 4 * EPS[own]) * values.max()
    # Each eigenvalue of Y is in doubt by this share. Where that passes 1 the solver saw only
    # noise, and an SVD then gives X either sign there, or pairs its two sides' vectors at random.
    doubt = rounding(n, min(own, "float32", key=EPS.__getitem__)) * (
        values / max(values.min(), blur)
    ) ** (power or 4)
    if skew > loose + doubt.max():
        return Verdict(Flaw.ASYMMETRIC, skew, loose)
    if (negative := signed[(signed < -blur) & (doubt < 1)]).size:
        return Verdict(Flaw.NEGATIVE, float(negative.min()), float(values.max()))
    if factor is None or power is None:
        return Verdict(partial=unheld)
    verdict = _held(values, vectors.T @ factor @ vectors, power, upkeep, types[1], blur)
    if upkeep.iterative and verdict.flaw in (Flaw.UNFIT, Flaw.AHEAD):
        # Newton's error in float32 grows with the condition number, in every direction.
        condition = (values.max() / max(values.min(), blur)) ** power
        if verdict.size <= verdict.limit + EPS["float32"] * condition * math.sqrt(n):
            return Verdict(partial="it is too ill-conditioned for Newton's iteration to be exact")
    return verdict


def _is_bounded(upkeep: Upkeep) -> bool:
    return bool(upkeep.kept) and upkeep.epsilon is not None


def _held(
    values: Floats, factor: Floats, power: float, upkeep: Upkeep, precision: str, blur: float
) -> Verdict:
    """In the eigenbasis of X, where Y is the diagonal matrix of values^-power."""
    factor, kept, norm = (factor + factor.T) / 2, upkeep.kept, frobenius(factor)
    base = _base(len(values), power, precision, upkeep)
    # A sound X has no eigenvalue under this, whatever is stored.
    least = (
        (norm / kept + upkeep.epsilon) ** (-1 / power)
        if kept and upkeep.epsilon is not None
        else 0.0
    )
    limit = base + power * ratio(blur, max(float(values.min()), least))
    if limit > BLURRED:
        return Verdict(partial=LOST)
    values = np.maximum(values, blur)
    y = values**-power
    if upkeep.fresh:
        size, flaw = _misfit(y, factor, upkeep), Flaw.UNFIT
    elif _is_bounded(upkeep):
        shift = (upkeep.epsilon or 0.0) + upkeep.relative_epsilon * y.max()
        lowest = all_eigenvalues(factor - np.diag(kept * (y - shift)))[0]
        # The factor may have grown since, and its rounding with it.
        size, flaw = ratio(-lowest - rounding(len(y), precision) * norm, kept * y.max()), Flaw.AHEAD
    else:
        size, flaw = 0.0, Flaw.UNFIT
    if not (upkeep.fresh and size <= limit) and (
        other := _other_power(values, factor, power, limit)
    ):
        return Verdict(Flaw.POWER, -1 / other, -1 / power)
    if not size <= limit:
        return Verdict(flaw, size, limit)
    return Verdict(partial="" if upkeep.fresh or _is_bounded(upkeep) else UNRECORDED)


def _base(n: int, power: float, precision: str, upkeep: Upkeep) -> float:
    """The misfit of a sound Y. The power magnifies the solver's error, but not the factor's."""
    solver = rounding(n, "float64" if precision == "float64" and not upkeep.lags else "float32")
    return 2 * max(1.0, power) * solver + rounding(n, precision) + ITERATIVE * upkeep.iterative


def _misfit(y: Floats, factor: Floats, upkeep: Upkeep) -> float:
    """||Y - T|| / ||T||, where T = c L + s I with c and s as recorded, or else as fit best."""
    identity, scale = np.eye(len(y)), 1 / (upkeep.kept or 1.0)
    if upkeep.scaled:
        centred = factor - factor.diagonal().mean() * identity
        scale = max(0.0, ratio(float(centred.diagonal() @ y), frobenius(centred) ** 2))
    shift = float((y - scale * factor.diagonal()).mean())
    if upkeep.epsilon is not None:
        # An optimiser may add less than its epsilon, where the factor needs less.
        most = upkeep.epsilon + upkeep.relative_epsilon * y.max()
        shift = min(max(shift, 0.0 if upkeep.lags else most), most)
    due = scale * factor + max(shift, 0.0) * identity
    return ratio(frobenius(due - np.diag(y)), frobenius(due))


def _other_power(values: Floats, factor: Floats, power: float, limit: float) -> float | None:
    """The power that X fits, where it fits one tightly and its own far less. Lag cannot do that."""
    free, tight = Upkeep(scaled=True, epsilon=None), min(limit, 0.01)
    if len(values) < 4 or _misfit((values / values.min()) ** -power, factor, free) < 10 * tight:
        return None
    fits = {
        p: _misfit((values / values.min()) ** -p, factor, free)
        for p in (*POWERS, 2 * power, power / 2)
    }
    best = min(fits, key=fits.__getitem__)
    return best if fits[best] <= tight else None


def _looks_sound(
    x: Array, factor: Array | None, power: float | None, upkeep: Upkeep, types: tuple[str, str]
) -> bool:
    """The same tests on a few vectors, in O(n^2). What fails them is then examined whole."""
    n, x = len(x), x.astype(np.float64, copy=False)
    v = probes(n, x.dtype)
    image = x @ v
    skew = ratio(frobenius(image - x.T @ v), frobenius(image))
    if (
        not (x.diagonal() > 0).all()
        or not skew <= rounding(n, types[0]) + ITERATIVE * upkeep.iterative
    ):
        return False
    if factor is None or power is None:
        return True
    if power != round(power):
        return False
    factor, limit = (
        factor.astype(np.float64, copy=False),
        _base(n, power, types[1], upkeep) / MARGIN,
    )

    def powered(block: Floats) -> Floats:
        for _ in range(round(power)):
            block = x @ block
        return block

    # Random vectors see the norm of a misfit, and the leading ones a fault in a few directions.
    leading = np.linalg.qr(factor @ np.linalg.qr(factor @ v)[0])[0]
    w = np.hstack([v / math.sqrt(n), leading])
    lw, kept = factor @ w, upkeep.kept or 1.0
    # T X^p T = T. A shift in the outer two would only add the null directions' rounding.
    back = factor @ powered(lw + (upkeep.epsilon or 0.0) * kept * w) / kept
    if not upkeep.scaled and ratio(frobenius(back - lw), frobenius(lw)) <= limit:
        return True
    if upkeep.fresh:
        return False
    # One that commutes with its factor does not lag, so it may be another power of it.
    xl = x @ (factor @ leading)
    if ratio(frobenius(xl - factor @ (x @ leading)), frobenius(xl)) <= limit:
        return False
    if not _is_bounded(upkeep):
        return True
    # L >= c (Y - s I) is the same as X^p >= c (L + c s I)^-1.
    shift = (upkeep.epsilon or 0.0) * kept + upkeep.relative_epsilon * frobenius(factor)
    u = factor @ leading + shift * leading
    gap = u.T @ powered(u) - kept * leading.T @ u
    return bool(np.linalg.eigvalsh(gap + gap.T)[0] >= 0)
