"""An eigenbasis Q [n, n] and its eigenvalues w [n], against their factor L [n, n]."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.numerics.derived.verdicts import (
    MARGIN,
    NARROW,
    PROBES,
    UNRECORDED,
    Flaw,
    Verdict,
    probes,
)
from kfac_cli.numerics.survey import frobenius, ratio

# A lagging basis is called transposed when a sound one would look so less often than this, even
# if it were so old as to be random. One that old is itself rare.
CHANCE = 0.02
# In a wide basis any gain is beyond chance, but structure such as dead units gives small ones.
CLEARLY = 0.7


def orthogonality(q: Array, limit: float) -> Verdict:
    """By the largest norm of a row of Q^T Q - I, which one bad column is enough to raise."""
    if len(q) > NARROW:
        v = probes(len(q), q.dtype)
        if np.linalg.norm(q.T @ (q @ v) - v, axis=1).max() <= limit / MARGIN:
            return Verdict()
    q = q.astype(np.float64)
    size = float(np.linalg.norm(q.T @ q - np.eye(len(q)), axis=1).max())
    return Verdict(None if size <= limit else Flaw.SKEWED if q.any() else Flaw.ZERO, size, limit)


class Rotated(NamedTuple):
    """Q^T L Q: its diagonal, and the share of its norm that lies off that."""

    diagonal: Floats
    off: float


def rotated(q: Array, factor: Array, exact: bool) -> Rotated:
    if exact:
        q = q.astype(np.float64)
        whole = q.T @ factor @ q
        diagonal, norm = whole.diagonal().copy(), frobenius(whole)
        np.fill_diagonal(whole, 0)
        return Rotated(diagonal, ratio(frobenius(whole), norm))
    v = probes(len(q), q.dtype)
    image = (q.T @ (factor @ (q @ v))).astype(np.float64)
    diagonal = (v * image).sum(axis=1)
    off = frobenius(image - diagonal[:, None] * v) * math.sqrt(PROBES / (PROBES - 1))
    return Rotated(diagonal, ratio(off, frobenius(image)))


def fit(
    q: Array, values: Floats | None, factor: Array, schedule: RefreshSchedule, limit: float
) -> tuple[Verdict, Verdict]:
    """The verdicts on an orthogonal `q` and on its `values`. `limit` is what rounding explains."""
    if schedule.epsilon:  # it may be added before the solver runs, which then rounds on its scale
        limit *= 1 + ratio(schedule.epsilon * math.sqrt(len(q)), frobenius(factor))
    # Probes give the diagonal only of a matrix that is diagonal, which a lagging Q^T L Q is not.
    if len(q) > NARROW and (values is None or (schedule.fresh and not schedule.iterative)):
        rough = _fit(q, values, factor, schedule, limit / MARGIN, exact=False)
        if not (rough[0].flaw or rough[1].flaw):
            return rough
    return _fit(q, values, factor, schedule, limit, exact=True)


def _fit(
    q: Array,
    values: Floats | None,
    factor: Array,
    schedule: RefreshSchedule,
    limit: float,
    exact: bool,
) -> tuple[Verdict, Verdict]:
    diagonal, off = rotated(q, factor, exact)
    if not off <= limit:
        turned = rotated(q.T, factor, exact)
        if turned.off <= limit and not schedule.lags:
            return Verdict(Flaw.TRANSPOSED, off, turned.off), Verdict()
        if schedule.lags and _is_transposed(off, turned, factor, limit, exact):
            return Verdict(Flaw.TRANSPOSED, off, turned.off), Verdict()
        if schedule.fresh and not schedule.iterative:
            return Verdict(Flaw.UNFIT, off, limit), Verdict()
    if values is None:
        return Verdict(), Verdict()
    return Verdict(), eigenvalues(values, diagonal, schedule, limit, diagonalised=off <= limit)


def _is_transposed(off: float, turned: Rotated, factor: Array, limit: float, exact: bool) -> bool:
    """Does Q^T fit so much better than Q that neither chance nor lag explains it?"""
    n = len(factor)
    if not turned.off < off * (CLEARLY if exact else 1):
        return False
    # Where L is nearly diagonal as it stands, any near-permutation fits it.
    plain = math.sqrt(max(0.0, 1 - ratio(frobenius(factor.diagonal()), frobenius(factor)) ** 2))
    gain = ratio(turned.off, min(off, plain))
    if not exact:
        return gain < (1 + CLEARLY) / 2
    if n > 2 and turned.off <= limit and gain < 0.01:
        return True
    # At worst L has rank 1, and then one of n random directions is this near to its own with a
    # chance of about n * gain^(n - 1). Libraries sort their bases, so it must also be at an end.
    places = 2 if int(turned.diagonal.argmax()) in (0, n - 1) else n * n
    return n > 3 and gain < CLEARLY and places * gain ** (n - 1) < CHANCE


def eigenvalues(
    values: Floats, diagonal: Floats, schedule: RefreshSchedule, limit: float, diagonalised: bool
) -> Verdict:
    """`values` against the `diagonal` of Q^T L Q."""
    if schedule.fresh:
        size = _misfit(values, diagonal, schedule)
        if size <= limit:
            return Verdict()
        backwards = _misfit(values[::-1], diagonal, schedule) <= limit
        return Verdict(Flaw.REVERSED if backwards else Flaw.UNFIT, size, limit)
    if diagonalised and len(values) > 2:
        free = schedule._replace(scaled=True, epsilon=None)
        if (
            _misfit(values[::-1], diagonal, free)
            <= limit
            < (size := _misfit(values, diagonal, free)) / 100
        ):
            return Verdict(Flaw.REVERSED, size, limit)
    if not schedule.kept or schedule.epsilon is None:
        return Verdict(partial=UNRECORDED)
    least = schedule.kept * (values - schedule.epsilon)
    size = ratio(max(0.0, float((least - diagonal).max())), schedule.kept * frobenius(values))
    # The factor may have grown since, and its rounding with it.
    limit *= max(1.0, ratio(frobenius(diagonal), schedule.kept * frobenius(values)))
    return Verdict(Flaw.AHEAD if size > limit else None, size, limit)


def _misfit(values: Floats, diagonal: Floats, schedule: RefreshSchedule) -> float:
    """||w - (c d + s)|| / ||w||, with c and s as recorded, or else as fit best."""
    if schedule.scaled:
        centred = diagonal - diagonal.mean() * (schedule.epsilon != 0)
        due = diagonal * max(0.0, ratio(float(centred @ values), float(centred @ centred)))
    else:
        due = diagonal / (schedule.kept or 1.0)
    most = math.inf if schedule.epsilon is None and schedule.lags else schedule.epsilon or 0.0
    due = due + np.clip((values - due).mean(), 0, most)
    return ratio(frobenius(values - due), max(frobenius(values), frobenius(due)))
