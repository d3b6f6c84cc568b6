"""The values that an average of gradients, or of their squares, can have."""

import math

from kfac_cli.commands.check.rule import ArrayHit
from kfac_cli.commands.check.state import HUGE, allowed_ratio, underflow
from kfac_cli.commands.check.subjects import ParameterCase
from kfac_cli.model.layer import Bound, Entry
from kfac_cli.numerics.precision import SMALLEST_NORMAL, float_type

DAMAGED = "The array was damaged or overwritten, or belongs to another parameter."
EITHER_DAMAGED = "One of the two moments was damaged, or belongs to another parameter."
# From here on a square is past float32's largest number.
OVERFLOWING = 2.0**64
# An unknown optimiser may average a gradient that it has already divided by the root of v. Such
# a moment is near 1, and reaches 1 / epsilon only in the few entries whose v was still zero.
SCALED_RMS = 100
SCALED_PEAK = 1e6
# Where beta1 is not saved: the least that is in common use, and so the quickest decay.
QUICK_BETA = 0.8


def all_wiped(case: ParameterCase) -> ArrayHit | None:
    """An Adam that has taken steps has seen a gradient in some parameter."""
    if not (case.stands_for_wiped and case.moments.second):
        return None
    return ArrayHit(
        f"it is all zeros at step {case.layer.schedule.step}, as is every other moment",
        "The state was saved before it was gathered or loaded, or no gradient has ever come.",
        array=case.moments.second,
    )


def negative_square(case: ParameterCase) -> ArrayHit | None:
    """A mean of squares is not negative."""
    for entry in (case.moments.second, *case.moments.squares):
        stats = case.measured.finite(entry)
        if entry and stats and stats.low < 0:
            evidence = f"it is a mean of squares, and its least entry is {stats.low:.3g}"
            cause = "Its root is NaN. It was damaged, or holds another array's values."
            return ArrayHit(evidence, cause, array=entry)
    return None


def lone_peak(case: ParameterCase) -> ArrayHit | None:
    """No entry of a gradient is both huge and beyond float32's resolution above all the others."""
    for entry in case.moments.judged:
        stats = case.measured.finite(entry)
        rest = case.measured.runners_up.get(entry.name)
        if stats and rest is not None and entry.array.size > 1:
            evidence = f"an entry is {stats.peak:.3g} in size, and the rest at most {rest:.3g}"
            cause = "No gradient does that, and a flipped bit in the exponent does."
            return ArrayHit(evidence, cause, array=entry)
    first = case.measured.finite(case.moments.first)
    if case.moments.first and first and first.peak > OVERFLOWING:
        evidence = f"it reaches {first.peak:.3g}, whose square is past float32's range"
        cause = "It was damaged, or the gradients have blown up."
        return ArrayHit(evidence, cause, array=case.moments.first)
    return None


def first_beyond_second(case: ParameterCase) -> ArrayHit | None:
    """m^2 <= B v: in every entry, in sum, or against a factor's trace, as `Moments.bound` says."""
    moments = case.moments
    first = case.measured.finite(moments.first)
    second = case.measured.finite(moments.second)
    if not (moments.first and first):
        return None
    steps = case.layer.schedule.step
    limit = allowed_ratio(moments, steps)
    if moments.bound is Bound.BY_TRACE:
        return _first_beyond_trace(case, moments.first, first.frobenius)
    if not (moments.second and second):
        return None
    floor = underflow(moments, moments.second.array)
    is_known = moments.bound is not Bound.UNKNOWN
    if not second.peak and first.peak**2 > limit * floor and (is_known or case.peers_have_second):
        evidence = f"it is all zeros, while the first moment reaches {first.peak:.3g}"
        cause = "It was lost or reset, so the next step is divided by little more than epsilon."
        return ArrayHit(evidence, cause, array=moments.second)
    if excess := case.measured.excess.entries:
        _, m, v = case.measured.excess
        evidence = (
            f"in {excess} of {moments.first.array.size} entries the first moment is beyond what "
            f"the second allows: in the worst it is {m:.3g}, and the second's root {v**0.5:.3g}"
        )
        return ArrayHit(evidence, EITHER_DAMAGED, array=moments.first)
    # A second moment that is shared by a row or by the whole stands for that many entries.
    total = (second.total + floor * moments.second.array.size) * max(
        1, moments.first.array.size / moments.second.array.size
    )
    allowed = math.sqrt(limit * total)
    rms = first.frobenius / math.sqrt(moments.first.array.size)
    may_be_scaled = not is_known and rms <= SCALED_RMS and first.peak <= SCALED_PEAK
    # HeavyBall's keys name ADOPT. It does not clip, so a unit that wakes gives g / epsilon.
    if "_adopt_" in moments.first.name and first.peak <= HUGE:
        may_be_scaled = True
    if first.frobenius > allowed and not may_be_scaled:
        evidence = f"its norm is {first.frobenius:.3g}, and the second moment allows {allowed:.3g}"
        return ArrayHit(evidence, EITHER_DAMAGED, array=moments.first)
    return None


def _first_beyond_trace(case: ParameterCase, first: Entry, norm: float) -> ArrayHit | None:
    schedule = case.layer.schedule
    if not (case.layer.laws.equal_traces and case.traces and case.moments.betas):
        return None
    limit = allowed_ratio(case.moments, schedule.step, schedule.decay)
    lost = first.array.size * underflow(case.moments, first.array)
    allowed = math.sqrt(limit * (max(0.0, *case.traces.values()) + lost))
    if norm <= allowed:
        return None
    evidence = f"its norm is {norm:.3g}, and the trace of its factors allows {allowed:.3g}"
    return ArrayHit(evidence, DAMAGED, array=first)


def first_beyond_peak(case: ParameterCase) -> ArrayHit | None:
    """Adamax's first moment averages the gradients of which `exp_inf` keeps the largest."""
    first, peak = case.moments.first, case.moments.peak
    stats = case.measured.finite(peak)
    excess, m, square = case.measured.excess
    if not (first and peak and stats and excess and case.measured.finite(first)):
        return None
    if not stats.peak:
        evidence = f"it is all zeros, while the first moment reaches {abs(m):.3g}"
        cause = "It was lost or reset, so the next step is divided by one gradient alone."
        return ArrayHit(evidence, cause, array=peak)
    evidence = (
        f"in {excess} of {first.array.size} entries the first moment is beyond what exp_inf "
        f"allows: in the worst it is {m:.3g}, and exp_inf {square**0.5:.3g}"
    )
    return ArrayHit(evidence, EITHER_DAMAGED, array=first)


def lost_first(case: ParameterCase) -> ArrayHit | None:
    """A first moment that has seen a gradient takes hundreds of steps to decay to zero."""
    moments = case.moments
    first = case.measured.finite(moments.first)
    if not (moments.first and first) or first.peak:
        return None
    if moments.bound is Bound.UNKNOWN and not case.peers_have_first:
        return None
    if second := case.measured.finite(moments.second):
        square, other = second.high, "its second moment is"
    elif moments.bound is Bound.BY_TRACE and case.traces and not case.layer.laws.start:
        square, other = min(case.traces.values()) / moments.first.array.size, "its factors are"
    else:
        return None
    steps = case.layer.schedule.step
    betas = moments.betas or (QUICK_BETA, 1.0)
    if square <= 0 or not steps or _can_have_decayed(square, betas, first.dtype, steps):
        return None
    return ArrayHit(
        f"the first moment is all zeros, and {other} not. It cannot have decayed so far by step "
        f"{steps}",
        "It was lost in saving: perhaps only the rank that owns this parameter kept it.",
        array=moments.first,
    )


def _can_have_decayed(square: float, betas: tuple[float, float], dtype: str, steps: int) -> bool:
    """Return whether m can have sunk to 0 within `steps`, while an entry of v is still `square`.

    After k steps with no gradient, m has fallen by beta1^k and the root of v by beta2^(k/2).
    """
    beta1, beta2 = betas
    if beta1 == 0:
        return True
    # When the gradients stopped, m was at least a thousandth of v's root in some entry.
    fall = math.log(SMALLEST_NORMAL[float_type(dtype)] / (1e-3 * math.sqrt(square)))
    rate = math.log(beta1 / math.sqrt(beta2))
    if fall >= 0 or rate >= 0:
        return fall >= 0
    idle = fall / rate
    log_square_then = math.log(square) - idle * math.log(beta2)
    return idle <= steps and log_square_then < math.log(HUGE)
