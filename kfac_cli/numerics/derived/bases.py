"""An eigenbasis Q [n, n] and its eigenvalues w [n], against their factor M [n, n].

If they are sound and fresh, Q^T Q is I and Q^T M Q is diag(w). An optimiser's lag behind M
loosens the second test, and never the first.
"""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.numerics.derived.probes import MARGIN, NARROW, PROBES, probes
from kfac_cli.numerics.derived.verdicts import Flaw, Partial, Verdict
from kfac_cli.numerics.norms import frobenius, ratio

# A lagging basis is called transposed when a sound one would look so less often than this, even
# if it were so old as to be random. One that old is itself rare.
CHANCE = 0.02
# In a wide basis any gain is beyond chance, but structure such as dead units gives small ones.
CLEARLY = 0.7
# Lag does not explain a transposed or reversed array that fits to rounding, and so many times
# better than the array as it is.
FAR_BETTER = 100
# A shift, a scale or an order explains wrong eigenvalues only if it leaves less than this share of
# their error. Otherwise an error that is just past rounding could be fitted by chance.
UNEXPLAINED = 0.1


class PairVerdict(NamedTuple):
    """The verdicts on a basis and on its eigenvalues. The default says that both are sound."""

    basis: Verdict = Verdict()
    values: Verdict = Verdict()


class Rotated(NamedTuple):
    """A factor as seen in a basis, Q^T M Q."""

    diagonal: Floats  # [n]
    off_share: float  # the share of its norm that lies off the diagonal


def judge_orthogonality(basis: Array, limit: float) -> Verdict:
    """Judge Q by the largest norm of a row of Q^T Q - I, which one bad column is enough to raise.

    `limit` is what rounding explains.
    """
    n = len(basis)
    if n > NARROW:
        vectors = probes(n, basis.dtype)
        estimate = np.linalg.norm(basis.T @ (basis @ vectors) - vectors, axis=1).max()
        if estimate <= limit / MARGIN:
            return Verdict()
    basis = basis.astype(np.float64)
    size = float(np.linalg.norm(basis.T @ basis - np.eye(n), axis=1).max())
    if size <= limit:
        return Verdict(None, size, limit)
    return Verdict(Flaw.SKEWED if basis.any() else Flaw.ZERO, size, limit)


def judge_fit(
    basis: Array, values: Floats | None, factor: Array, schedule: RefreshSchedule, limit: float
) -> PairVerdict:
    """Judge an orthogonal `basis` and its `values`, if it has any, against `factor`.

    `limit` is the relative error that rounding explains.
    """
    n = len(basis)
    if schedule.epsilon:  # it may be added before the solver runs, which then rounds on its scale
        limit *= 1 + ratio(schedule.epsilon * math.sqrt(n), frobenius(factor))
    # Probes give the diagonal only of a matrix that is diagonal, which a lagging Q^T M Q is not.
    if n > NARROW and (values is None or _must_diagonalise(schedule)):
        estimate = _judge_fit(basis, values, factor, schedule, limit / MARGIN, exact=False)
        if not (estimate.basis.flaw or estimate.values.flaw):
            return estimate
    return _judge_fit(basis, values, factor, schedule, limit, exact=True)


def off_diagonal_share(basis: Array, factor: Array) -> float:
    """Return the share of Q^T M Q that lies off its diagonal. A stack [k, n, n] gives its worst."""
    n = basis.shape[-1]
    members = zip(basis.reshape(-1, n, n), factor.reshape(-1, n, n), strict=True)
    return max(_rotate(q, m, exact=True).off_share for q, m in members)


def _judge_fit(
    basis: Array,
    values: Floats | None,
    factor: Array,
    schedule: RefreshSchedule,
    limit: float,
    exact: bool,
) -> PairVerdict:
    """Do the work of `judge_fit`, with Q^T M Q formed whole if `exact`, or else probed."""
    diagonal, off_share = _rotate(basis, factor, exact)
    is_diagonalised = off_share <= limit
    if not is_diagonalised:
        transposed = _rotate(basis.T, factor, exact)
        if schedule.lags:
            is_transposed = _fits_beyond_chance(transposed, off_share, factor, limit, exact)
        else:
            is_transposed = transposed.off_share <= limit
        if is_transposed:
            return PairVerdict(basis=Verdict(Flaw.TRANSPOSED, off_share, transposed.off_share))
        if _must_diagonalise(schedule):
            return PairVerdict(basis=Verdict(Flaw.UNFIT, off_share, limit))
    if values is None:
        return PairVerdict()
    if schedule.fresh:
        return PairVerdict(values=_judge_fresh_values(values, diagonal, schedule, limit))
    on_values = _judge_lagging_values(values, diagonal, schedule, limit, is_diagonalised)
    return PairVerdict(values=on_values)


def _must_diagonalise(schedule: RefreshSchedule) -> bool:
    """Return whether the basis was solved for exactly, from the factor as it is saved."""
    return schedule.fresh and not schedule.iterative


def _rotate(basis: Array, factor: Array, exact: bool) -> Rotated:
    """Return Q^T M Q: formed whole if `exact`, or else estimated from the probes."""
    if exact:
        basis = basis.astype(np.float64)
        whole = basis.T @ factor @ basis
        diagonal = whole.diagonal().copy()
        norm = frobenius(whole)
        np.fill_diagonal(whole, 0)
        return Rotated(diagonal, ratio(frobenius(whole), norm))
    vectors = probes(len(basis), basis.dtype)
    image = (basis.T @ (factor @ (basis @ vectors))).astype(np.float64)
    diagonal = (vectors * image).sum(axis=1)
    # Fitting the diagonal uses up one of each row's PROBES degrees of freedom.
    off_norm = frobenius(image - diagonal[:, None] * vectors) * math.sqrt(PROBES / (PROBES - 1))
    return Rotated(diagonal, ratio(off_norm, frobenius(image)))


def _fits_beyond_chance(
    transposed: Rotated, off_share: float, factor: Array, limit: float, exact: bool
) -> bool:
    """Return whether Q^T fits so much better than Q that neither chance nor lag explains it.

    `transposed` is the factor as seen in Q^T, and `off_share` is what Q itself leaves. Unless they
    are `exact` the test is looser, since it only sends the basis on to the exact one.
    """
    n = len(factor)
    to_beat = CLEARLY * off_share if exact else off_share
    if not transposed.off_share < to_beat:
        return False
    # Where M is nearly diagonal as it stands, any near-permutation fits it.
    diagonal_share = ratio(frobenius(factor.diagonal()), frobenius(factor))
    unrotated_off_share = math.sqrt(max(0.0, 1 - diagonal_share**2))
    remaining = ratio(transposed.off_share, min(off_share, unrotated_off_share))
    if not exact:
        return remaining < (1 + CLEARLY) / 2
    if n > 2 and transposed.off_share <= limit and remaining < 1 / FAR_BETTER:
        return True
    if n <= 3 or not remaining < CLEARLY:
        return False
    # At worst M has rank 1, and then one of n random directions is this near to its own with a
    # chance of about n * remaining^(n - 1). Libraries sort their bases, so it must also be at an
    # end, which leaves two directions. Anywhere else it takes more to convince.
    is_at_an_end = int(transposed.diagonal.argmax()) in (0, n - 1)
    places = 2 if is_at_an_end else n * n
    return places * remaining ** (n - 1) < CHANCE


def _judge_fresh_values(
    values: Floats, diagonal: Floats, schedule: RefreshSchedule, limit: float
) -> Verdict:
    """Judge `values` [n], which must match the `diagonal` [n] of Q^T M Q."""
    size = _misfit(values, diagonal, schedule)
    if size <= limit:
        return Verdict()
    if _misfit(values[::-1], diagonal, schedule) <= limit:
        return Verdict(Flaw.REVERSED, size, limit)
    explained = _explain(values, diagonal, schedule, min(limit, UNEXPLAINED * size))
    if explained is None:
        return Verdict(Flaw.UNFIT, size, limit)
    return explained


def _explain(
    values: Floats, diagonal: Floats, schedule: RefreshSchedule, limit: float
) -> Verdict | None:
    """Return the shift, scale or order that makes wrong `values` [n] fit `diagonal` [n] to `limit`.

    It is None unless exactly one does. Where all eigenvalues are equal, a shift is also a scale.
    """
    due = diagonal / (schedule.kept or 1.0)
    explanations = []
    shift = float((values - due).mean())
    if _misfit(values - shift, diagonal, schedule) <= limit:
        explanations.append(Verdict(Flaw.SHIFTED, shift, limit))
    scale = ratio(float(values @ due), float(due @ due))
    if 0 < scale < math.inf and _misfit(values / scale, diagonal, schedule) <= limit:
        explanations.append(Verdict(Flaw.SCALED, scale, limit))
    if _misfit(np.sort(values), np.sort(diagonal), schedule) <= limit:
        explanations.append(Verdict(Flaw.PERMUTED, _misfit(values, diagonal, schedule), limit))
    return explanations[0] if len(explanations) == 1 else None


def _judge_lagging_values(
    values: Floats, diagonal: Floats, schedule: RefreshSchedule, limit: float, is_diagonalised: bool
) -> Verdict:
    """Judge old `values` [n]. The `diagonal` [n] of Q^T M Q is at least what they decay to."""
    if is_diagonalised and len(values) > 2:  # any scale and shift fit two values
        free = schedule._replace(scaled=True, epsilon=None)
        size = _misfit(values, diagonal, free)
        if _misfit(values[::-1], diagonal, free) <= limit < size / FAR_BETTER:
            return Verdict(Flaw.REVERSED, size, limit)
    if not schedule.kept or schedule.epsilon is None:
        return Verdict(partial=Partial.UNRECORDED)
    decayed = schedule.kept * (values - schedule.epsilon)
    decayed_norm = schedule.kept * frobenius(values)
    shortfall = max(0.0, float((decayed - diagonal).max()))
    size = ratio(shortfall, decayed_norm)
    # The factor may have grown since, and its rounding with it.
    limit *= max(1.0, ratio(frobenius(diagonal), decayed_norm))
    return Verdict(Flaw.AHEAD if size > limit else None, size, limit)


def _misfit(values: Floats, diagonal: Floats, schedule: RefreshSchedule) -> float:
    """Return the relative distance of `values` from c * `diagonal` + s.

    The scale c and the shift s are as `schedule` records them, or else as fit best.
    """
    if schedule.scaled:
        centred = diagonal if schedule.epsilon == 0 else diagonal - diagonal.mean()
        best_scale = ratio(float(centred @ values), float(centred @ centred))
        due = diagonal * max(0.0, best_scale)
    else:
        due = diagonal / (schedule.kept or 1.0)
    largest_shift = schedule.epsilon or 0.0
    if schedule.epsilon is None and schedule.lags:
        largest_shift = math.inf
    due = due + np.clip((values - due).mean(), 0, largest_shift)
    return ratio(frobenius(values - due), max(frobenius(values), frobenius(due)))
