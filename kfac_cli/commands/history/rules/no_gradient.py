"""The rule `no-gradient`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kfac_cli.commands.history.rule import HistoryRule, RunCase, Sign
from kfac_cli.commands.history.stillness import (
    SUNK,
    fading_momenta,
    idle_sign,
    idle_weights,
    is_frozen,
    momentum_lives,
    standing_sign,
    stretches,
    unless_passing,
)
from kfac_cli.commands.history.tracks import Interval, Motion, Point, Track

# While a factor is this many times what it was before a spike, what is added is lost beside it.
AFTER_SPIKE = 100
ADVICE = (
    "Its gradient is zero. Look for a mask, a detach or a zero_grad in the wrong place, or for "
    "dead units."
)


class NoGradient(HistoryRule):
    """A layer only decays: nothing new is added to it.

    It fires when the factors have shrunk between two checkpoints, and have kept their direction to
    within the rounding of that many steps. Any gradient would have turned them. A weight matrix
    with no factors is judged by its own direction, or by a first moment that only decays. It is a
    warning if the layer moves again later, or is one of a set of experts.

    Why it matters: The layer does not learn. Its factors sink towards zero, so when a gradient does
    come, the step is huge.

    Example: With a decay of 0.95, the factors of step 400 are those of step 300 times 0.0059, which
    is 0.95 to the power 100.

    What to do: Look for a mask, a detach or a zero_grad in the wrong place, or for dead units.
    """

    name = "no-gradient"
    order = 50
    severity = "error"

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        first_spike: dict[Track | None, int] = {}
        for sign in subject.found_by("blow-up"):
            for track, at in sign.marks:
                first_spike[track] = min(at, first_spike.get(track, at))
        for track, intervals in subject.intervals.items():
            if track in first_spike:
                intervals = _clear_of_spike(track, intervals, first_spike[track])
            if decaying := stretches(intervals, _only_decays):
                yield unless_passing(_sign(track, decaying[-1], intervals), decaying[-1], intervals)
        idle = set()
        for track, stretch, intervals in idle_weights(subject):
            idle.add(track)
            if not is_frozen(stretch[0]):
                evidence = f"its weight has the direction that it had at step {stretch[0].old.step}"
                sign = idle_sign(track, stretch, f"{evidence}, while others turned", ADVICE)
                yield unless_passing(sign, stretch, intervals)
        for track, stretch, intervals in fading_momenta(subject):
            if track not in idle:
                yield unless_passing(_faded_sign(track, stretch), stretch, _until_sunk(intervals))


def _faded_sign(track: Track, stretch: Sequence[Interval]) -> Sign:
    old, new = stretch[0]
    if _until_sunk(stretch[:1]):
        evidence = f"its first moment has only decayed since step {old.step}"
        return standing_sign(track, stretch, evidence, ADVICE)
    # It can vanish within one long interval, which says nothing against the last checkpoint.
    evidence = f"its first moment has decayed to nothing by step {new.step}"
    return replace(standing_sign(track, stretch, evidence, ADVICE), after=old.at)


def _until_sunk(intervals: Sequence[Interval]) -> list[Interval]:
    """Return the intervals but those that end with no first moment left, and so show no return."""
    return [x for x in intervals if x.new.state and (x.new.state.first_norm or 0.0) >= SUNK]


def _clear_of_spike(track: Track, intervals: Sequence[Interval], spike: int) -> list[Interval]:
    """Return the intervals up to the checkpoint `spike`, and those where it has worn off."""
    earlier = [point for point in track.points if point.at < spike]
    ceiling = AFTER_SPIKE * _size(earlier[-1]) if earlier else 0.0
    return [x for x in intervals if x.new.at <= spike or _size(x.old) < ceiling]


def _sign(track: Track, stretch: Sequence[Interval], intervals: Sequence[Interval]) -> Sign:
    old, new = stretch[0]
    sign = standing_sign(
        track,
        stretch,
        f"its factors are those of step {old.step} times {_size(new) / _size(old):.3g}: nothing "
        "new was added",
        ADVICE,
    )
    # A short average can vanish within one interval, which says nothing against the last.
    vanished = any(_has_vanished(*axes) for axes in stretch[0].axes)
    had_sunk = any(x.new is old and _size(old) < 1e-3 * _size(x.old) for x in intervals)
    return replace(sign, after=old.at) if vanished and not had_sunk else sign


def _size(point: Point) -> float:
    """Return the summed norms of its factors of gradients."""
    return sum(axis.norm for axis in point.axes if axis.of_gradients)


def _has_vanished(old: Motion, new: Motion) -> bool:
    """Return whether a factor has sunk to where float32 loses its digits."""
    return new.norm < 1e-36 and old.norm > 1e-30


def _only_decays(interval: Interval) -> bool:
    """Return whether each factor of gradients is a smaller multiple of what it was."""
    old, new = interval
    axes = [(before, now) for before, now in interval.axes if now.of_gradients and before.norm]
    # Beside what is left of an early spike, gradients may be too small to turn the factors.
    if not axes or momentum_lives(interval):
        return False
    if all(_has_vanished(before, now) for before, now in axes):
        return True
    steps = new.step - old.step
    if old.counter is not None and new.counter is not None:
        steps = new.counter - old.counter
    decay = new.layer.schedule.decay
    by_its_decay = decay is not None and math.isclose(
        _size(new), _size(old) * decay**steps, rel_tol=0.01
    )
    if not any(_would_have_turned(now, by_its_decay) for _, now in axes):
        return False
    # Each step rounds each entry anew. In a half type that hides too much to say anything.
    noise = max(now.eps for _, now in axes) * max(8, 2 * math.sqrt(max(steps, 1)))
    return all(
        now.change is not None
        and now.change < min(noise, 1e-3)
        and now.norm < before.norm * (1 - noise)
        for before, now in axes
    )


def _would_have_turned(factor: Motion, by_its_decay: bool) -> bool:
    """Return whether a factor that keeps its direction proves that no gradient came.

    A multiple of the identity keeps it while the average that began with it fades. One of rank 1
    can keep it too, so that counts only if it shrank by just the recorded decay.
    """
    is_identity = factor.trace >= 0.999 * math.sqrt(factor.width) * factor.norm
    has_rank_one = factor.trace <= 1.001 * factor.norm
    return not is_identity and (by_its_decay or not has_rank_one)
