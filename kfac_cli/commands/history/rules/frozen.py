"""The rule `frozen`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.commands.history.rule import HistoryRule, RunCase, Sign
from kfac_cli.commands.history.stillness import (
    idle_weights,
    is_frozen,
    standing_sign,
    stretches,
    unless_passing,
)
from kfac_cli.commands.history.tracks import Interval, Point, Track

# A factor under this norm has sunk to where float32 cannot show a change.
VANISHED = 1e-30


class Stop(NamedTuple):
    """The sign for a layer that stands still, and the first interval in which it does."""

    sign: Sign
    interval: Interval


class Frozen(HistoryRule):
    """A layer stops changing, while others go on.

    It fires when factors that had been moving are the same to the bit at two checkpoints. A weight
    matrix with no factors is judged by itself in the same way. It is a warning if the layer moves
    again later, if it is one of a set of experts, or if all factors stop together while the weights
    still train.

    Why it matters: The layer is no longer trained, or is trained with curvature that grows older
    with every step.

    Example: After `requires_grad = False` at step 250, the factors of step 400 are those of step
    300. The last good checkpoint is step 200.

    What to do: Check requires_grad, the hooks, and that the layer still runs.
    """

    name = "frozen"
    order = 40
    severity = "error"

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        stops = list(self._stops(subject))
        # Layers that stop in one interval stop for one reason, so one's counter dates them all.
        vouched = {x.interval.old.at for x in stops if _counter_vouches(subject, x.interval)}
        for sign, interval in stops:
            old = interval.old
            is_vouched = old.counter is None and old.at in vouched
            if is_vouched or _counter_vouches(subject, interval):
                yield replace(sign, after=old.at)
            else:
                yield sign

    def _stops(self, subject: RunCase) -> Iterator[Stop]:
        """Yield each layer whose factors, or else whose weight, stopped changing."""
        points = [new for intervals in subject.intervals.values() for _, new in intervals]
        moving = {point.at for point in points if point.change is not None and not _is_still(point)}
        trained = {point.at for point in points if point.weight_change}
        pauses = set(range(1, len(subject.run.checkpoints))) - moving
        # Factors that are updated less often than they are saved all pause, and then all move.
        all_ended = bool(moving) and len(pauses) > 1 and min(pauses) > max(moving)
        watched = moving | pauses if all_ended and pauses <= trained else moving
        for track, intervals in subject.intervals.items():
            live = [x for x in _once_moving(intervals) if x.new.at in watched]
            if still := stretches(live, lambda interval: _is_still(interval.new)):
                sign = _sign(track, still[-1], others_move=still[-1][0].new.at in moving)
                yield Stop(unless_passing(sign, still[-1], live), still[-1][0])
        for track, stretch, intervals in idle_weights(subject):
            if is_frozen(stretch[0]):
                evidence = f"its weight is that of step {stretch[0].old.step} to the bit"
                advice = "Check requires_grad, and that the layer still runs."
                sign = standing_sign(track, stretch, f"{evidence}, while others moved", advice)
                yield Stop(unless_passing(sign, stretch, intervals), stretch[0])


def _counter_vouches(case: RunCase, interval: Interval) -> bool:
    """Return whether the layer's own counter shows that it was trained up to the older checkpoint.

    It does if it stops there, and is as high there as any other layer's.
    """
    old, new = interval
    if not old.counter or new.counter != old.counter:
        return False
    # SOAP does not count its first step, and may share a checkpoint with an Adam that does.
    return old.counter >= case.highest_counters[old.at] - 1


def _is_still(point: Point) -> bool:
    """Return whether its factors of gradients are as they were, to the bit.

    K-FAC's A can settle for good on fixed data, or go on moving when G's hook is lost.
    """
    watched = [axis for axis in point.axes if axis.of_gradients] or point.axes
    return bool(watched) and all(axis.same for axis in watched)


def _once_moving(intervals: Sequence[Interval]) -> list[Interval]:
    """Return the intervals after the first in which the layer moved, while its factors last."""
    began = next((new.at for _, new in intervals if not _is_still(new)), math.inf)
    return [
        interval
        for interval in intervals
        if interval.new.at > began and any(axis.norm > VANISHED for axis in interval.new.axes)
    ]


def _sign(track: Track, stretch: Sequence[Interval], others_move: bool) -> Sign:
    old, new = stretch[0]
    if new.weight_change:
        advice = (
            "Its weight still moves, so its hooks were lost or its statistics are no longer "
            "gathered."
        )
    elif new.weight_norm is not None:
        advice = (
            "Its weight is unchanged too: it gets no gradient. Check requires_grad, and that the "
            "layer still runs."
        )
    else:
        advice = "Check requires_grad, its hooks, and that the layer still runs."
    evidence = f"its factors are those of step {old.step} to the bit"
    if others_move:
        return standing_sign(track, stretch, f"{evidence}, while others moved", advice)
    sign = standing_sign(track, stretch, f"{evidence}, as are all the others", advice)
    return replace(sign, severity="warning")
