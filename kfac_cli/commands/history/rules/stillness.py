"""Rules on what should have changed between two checkpoints, and did not.

Two checkpoints that show a layer standing still both have the fault, so it began before the first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from kfac_cli.commands.history.run import Motion, Point, Run, Track
from kfac_cli.commands.history.signs import Sign, changed_settings, intervals
from kfac_cli.report.content import Severity

Interval = tuple[Point, Point]


def _is_still(point: Point) -> bool:
    """K-FAC's A can settle for good on fixed data, or go on moving when G's hook is lost."""
    watched = [axis for axis in point.axes if axis.of_gradients] or point.axes
    return bool(watched) and all(axis.same for axis in watched)


def _sign(
    rule: str, severity: Severity, track: Track, pairs: list[Interval], evidence: str, advice: str
) -> Sign:
    old, new = pairs[0]
    order = {"frozen": 4, "no-gradient": 5, "stale": 6}[rule], not track.matrix
    marks = tuple((track, point.at) for _, point in pairs)
    return Sign(
        rule,
        severity,
        new.at,
        old.at - 1,
        track,
        evidence,
        advice + changed_settings(old, new),
        order,
        marks,
    )


def _stretches(
    pairs: list[Interval], holds: Callable[[Point, Point], bool]
) -> list[list[Interval]]:
    found: list[list[Interval]] = []
    for pair in (pair for pair in pairs if holds(*pair)):
        if not found or found[-1][-1][1] is not pair[0]:
            found.append([])
        found[-1].append(pair)
    return found


def frozen(run: Run, restarts: set[int]) -> Iterator[Sign]:
    series = {track: [*intervals(track, restarts)] for track in run.tracks.values()}
    moving = {
        new.at
        for pairs in series.values()
        for _, new in pairs
        if new.change is not None and not _is_still(new)
    }
    trained = {new.at for pairs in series.values() for _, new in pairs if new.weight_change}
    # Factors that are updated less often than they are saved all stand still, and then all move.
    pauses = [at for at in range(1, len(run.checkpoints)) if at not in moving]
    ended = bool(moving) and len(pauses) > 1 and pauses[0] > max(moving) and set(pauses) <= trained
    for track, pairs in series.items():
        began = next((new.at for _, new in pairs if not _is_still(new)), math.inf)
        live = [
            pair
            for pair in pairs
            if pair[1].at > began and any(x.norm > 1e-30 for x in pair[1].axes)
        ]
        for stretch in _stretches(
            [x for x in live if x[1].at in moving or ended], lambda _, new: _is_still(new)
        )[:1]:
            old, new = stretch[0]
            evidence = f"its factors are those of step {old.step} to the bit"
            if new.weight_change:
                advice = (
                    "Its weight still moves, so its hooks were lost or its statistics are no "
                    "longer gathered."
                )
            elif new.weight_norm is not None:
                advice = (
                    "Its weight is unchanged too: it gets no gradient. Check requires_grad, and "
                    "that the layer still runs."
                )
            else:
                advice = "Check requires_grad, its hooks, and that the layer still runs."
            alone = new.at in moving
            evidence += ", while others moved" if alone else ", as are all the others"
            yield _sign("frozen", "error" if alone else "warning", track, stretch, evidence, advice)


def no_gradient(
    run: Run, restarts: set[int], spiked: set[tuple[Track | None, int]]
) -> Iterator[Sign]:
    for track in run.tracks.values():
        # After a spike, what is added is lost beside what is left of it.
        first_spike = min((at for which, at in spiked if which is track), default=math.inf)
        level = [point for point in track.points if point.at < first_spike][-1:]
        pairs = [
            (old, new)
            for old, new in intervals(track, restarts)
            if new.at <= first_spike or (level and _size(old) < 100 * _size(level[0]))
        ]
        for stretch in _stretches(pairs, _only_decays)[:1]:
            old, new = stretch[0]
            share = _size(new) / _size(old)
            evidence = (
                f"its factors are those of step {old.step} times {share:.3g}: nothing new was added"
            )
            advice = (
                "Its gradient is zero. Look for a mask, a detach or a zero_grad in the wrong "
                "place, or for dead units."
            )
            sign = _sign("no-gradient", "error", track, stretch, evidence, advice)
            # A short average can vanish within one interval, which says nothing against the last.
            vanished = any(_has_vanished(*axes) for axes in zip(old.axes, new.axes, strict=True))
            sank = any(y is old and _size(old) < 1e-3 * _size(x) for x, y in pairs)
            yield sign._replace(after=old.at) if vanished and not sank else sign


def _size(point: Point) -> float:
    return sum(axis.norm for axis in point.axes if axis.of_gradients)


def _has_vanished(old: Motion, new: Motion) -> bool:
    """It has sunk to where float32 loses its digits."""
    return new.norm < 1e-36 and old.norm > 1e-30


def _only_decays(old: Point, new: Point) -> bool:
    axes = [(x, y) for x, y in zip(old.axes, new.axes, strict=True) if y.of_gradients and x.norm]
    schedule, before = new.schedule, old.schedule.step
    steps = (
        new.step - old.step if schedule.step is None or before is None else schedule.step - before
    )
    if not axes or all(_has_vanished(x, y) for x, y in axes):
        return bool(axes)
    # A multiple of the identity keeps its direction while the average that began with it fades.
    shaped = [(x, y) for x, y in axes if y.trace < 0.999 * math.sqrt(y.width) * y.norm]
    # One of rank 1 can keep it too, so only the recorded decay can tell.
    if schedule.decay is None or not math.isclose(
        _size(new), _size(old) * schedule.decay**steps, rel_tol=0.01
    ):
        shaped = [(x, y) for x, y in shaped if y.trace > 1.001 * y.norm]
    # Each step rounds each entry anew. In a half type that hides too much to say anything.
    noise = max(y.eps for _, y in axes) * max(8, 2 * math.sqrt(max(steps, 1)))
    return bool(shaped) and all(
        y.change is not None and y.change < min(noise, 1e-3) and y.norm < x.norm * (1 - noise)
        for x, y in axes
    )


def _held(point: Point) -> bool:
    """Is a basis or root the same, though its factor has turned enough to have changed it?"""
    return any(
        axis.derived_same
        # The basis of a tiny or diagonal factor can settle to the bit, and epsilon can fix a root.
        and axis.width > 2
        and not axis.diagonal
        and axis.norm > (point.schedule.epsilon or 0.0)
        and (axis.change or 0.0) > max(1e-3, 4 * axis.eps)
        for axis in point.axes
    )


def _was_due(old: Point, new: Point) -> bool:
    last, before = new.schedule.refreshed_at, old.schedule.step
    return (
        last is not None
        and before is not None
        and last > before
        and old.schedule.period == new.schedule.period
    )


def stale(run: Run, restarts: set[int]) -> Iterator[Sign]:
    series = {track: [*intervals(track, restarts)] for track in run.tracks.values()}
    refreshed = defaultdict[int, bool](bool)
    for _, new in (pair for pairs in series.values() for pair in pairs):
        refreshed[new.at] |= any(axis.derived_same is False for axis in new.axes)
    for track, pairs in series.items():
        for i, stretch in enumerate(stretches := _stretches(pairs, lambda _, new: _held(new))):
            due = [pair for pair in stretch if _was_due(*pair)]
            old, new = (due or stretch)[0]
            evidence = (
                f"its factors moved, but its bases or roots are those of step {old.step} to the bit"
            )
            if due:
                evidence += f", though a refresh is due every {new.schedule.period} steps"
                advice = (
                    "The refresh is skipped or keeps failing. Look for the solver's warnings in "
                    "the log."
                )
                sign = _sign(
                    "stale", "error", track, stretch[stretch.index(due[0]) :], evidence, advice
                )
                # If just one refresh was due before it, and that was made, the older one is sound.
                made = any(
                    y is old is stretch[0][0]
                    and _was_due(x, y)
                    and y.step - x.step <= (y.schedule.period or 0)
                    for x, y in pairs
                )
                yield sign._replace(after=old.at) if made else sign
                break
            # Without a period: is it alone in this, or has it now waited longer than it ever did?
            waited = [x[-1][1].step - x[0][0].step for x in stretches[: i + 1]]
            longest = stretch[-1] is pairs[-1] and waited[-1] > 2 * max(waited[:-1], default=0)
            begun = not all(axis.untouched for axis in new.axes if axis.derived_same)
            if not new.schedule.period and (refreshed[new.at] or (longest and begun)):
                advice = (
                    "No refresh period is recorded, so this is sound if yours is longer than that."
                )
                yield _sign("stale", "warning", track, stretch, evidence, advice)
                break
