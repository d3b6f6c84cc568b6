"""The rule `stale`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.stillness import standing_sign, stretches, unless_passing
from kfac_cli.commands.history.tracks import Interval, Point, Track
from kfac_cli.rules.rule import Need


class Stale(HistoryRule):
    """A basis or root is not refreshed, though its factor moves.

    It fires when a factor has turned by more than its rounding, a refresh was due, and the basis or
    root is the same to the bit. Where no period is recorded it is a warning, and fires only if
    other layers were refreshed, or if this one has waited twice as long as ever before. So it is
    for an expert, which misses a refresh that falls on a step where it gets no token.

    With no factors, as in PSGD, it fires when the preconditioner is still a multiple of the
    identity at two checkpoints between which the weight moved.

    Why it matters: The update is preconditioned with the curvature of long ago. Libraries often
    catch a solver's failure and keep the old root, so nothing else shows.

    Example: With a refresh every 10 steps, the root of step 400 is that of step 300.

    What to do: Look for the solver's warnings in the log.
    """

    name = "stale"
    order = 60
    severity = "error"
    needs = frozenset({Need.DERIVED})

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        refreshed = {
            new.at
            for intervals in subject.intervals.values()
            for _, new in intervals
            if any(axis.derived_same is False for axis in new.axes)
        }
        # A layer that freezes between two checkpoints first shows by the refresh that it missed.
        freezing = {Mark(sign.track, sign.at - 1) for sign in subject.found_by("frozen")}
        for track, intervals in subject.intervals.items():
            sign = _first_sign(track, intervals, refreshed)
            if sign and Mark(track, sign.at) not in freezing:
                yield sign
            untouched = stretches(
                intervals, lambda x: x.new.still_identity and bool(x.new.weight_moved)
            )
            if untouched and untouched[-1][-1] is intervals[-1] and track.is_matrix:
                evidence = (
                    f"its preconditioner is still the identity at step {intervals[-1].new.step}"
                )
                advice = "It is never updated, or its update is not stored, so this is plain SGD."
                yield standing_sign(track, untouched[-1], evidence, advice)


def _first_sign(track: Track, intervals: Sequence[Interval], refreshed: set[int]) -> Sign | None:
    """Return the first sign in `track`. At the places `refreshed`, some layer had a refresh."""
    longest_wait = 0
    for stretch in stretches(intervals, _is_held):
        due = [i for i, interval in enumerate(stretch) if _was_due(interval)]
        if due:
            sign = _overdue(track, stretch, due[0], intervals)
            return unless_passing(sign, stretch, intervals) if _may_miss(track, stretch) else sign
        old, new = stretch[0]
        wait = stretch[-1].new.step - old.step
        waits_longest = stretch[-1] is intervals[-1] and wait > 2 * longest_wait
        has_begun = not all(axis.untouched for axis in new.axes if axis.derived_same)
        is_odd = new.at in refreshed or (waits_longest and has_begun)
        if is_odd and not new.layer.schedule.period:
            advice = "No refresh period is recorded, so this is sound if yours is longer than that."
            sign = standing_sign(track, stretch, _evidence(old), advice)
            return replace(sign, severity="warning")
        longest_wait = max(longest_wait, wait)
    return None


def _may_miss(track: Track, stretch: Sequence[Interval]) -> bool:
    """Return whether the layer may have had no gradient on the steps of the refreshes."""
    return track.is_expert or stretch[0].new.layer.schedule.shared_by > 1


def _overdue(
    track: Track, stretch: Sequence[Interval], first_due: int, intervals: Sequence[Interval]
) -> Sign:
    """Return the sign for a `stretch` in whose interval `first_due` a refresh was missed."""
    old, new = stretch[first_due]
    sign = standing_sign(
        track,
        stretch[first_due:],
        f"{_evidence(old)}, though a refresh is due every {new.layer.schedule.period} steps",
        "The refresh is skipped or keeps failing. Look for the solver's warnings in the log.",
    )
    # If just one refresh was due before it, and that was made, the older checkpoint is sound.
    was_refreshed = first_due == 0 and any(
        x.new is old and _was_due(x) and old.step - x.old.step <= (old.layer.schedule.period or 0)
        for x in intervals
    )
    return replace(sign, after=old.at) if was_refreshed else sign


def _evidence(old: Point) -> str:
    return f"its factors moved, but its bases or roots are those of step {old.step} to the bit"


def _is_held(interval: Interval) -> bool:
    """Return whether a basis or root is the same, though its factor turned enough to change it."""
    epsilon = interval.new.layer.schedule.epsilon or 0.0
    for axis in interval.new.axes:
        # The basis of a tiny or diagonal factor can settle to the bit, and epsilon can fix a root.
        can_settle = axis.width <= 2 or axis.diagonal or axis.norm <= epsilon
        has_turned = (axis.change or 0.0) > max(1e-3, 4 * axis.eps)
        if axis.derived_same and has_turned and not can_settle:
            return True
    return False


def _was_due(interval: Interval) -> bool:
    """Return whether the schedule had a refresh within `interval`."""
    old, new = interval.old.layer.schedule, interval.new.layer.schedule
    if new.refreshed_at is None or old.step is None:
        return False
    return new.refreshed_at > old.step and old.period == new.period
