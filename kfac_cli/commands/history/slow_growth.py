"""Evidence of a blow-up that no one weight shows in any one interval."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfac_cli.commands.history.movement import Movement, finite_median, growth_of, trained_matrices
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Point, Track
from kfac_cli.commands.history.wording import changed_settings, times

# Weights that are this many times what they were, and grew faster than the step, are no longer
# what was learnt. Up to half of it they may be.
BUILT_UP = 5
# Initialisations give a weight's rows a norm near 1, so that a layer keeps its input's size.
LARGE_ROWS = 10
# Most weights at once do not grow this much in an interval, once a run is past its start.
SURGE = 1.5
SURGE_AT_A_RAISED_RATE = 1.25


class BuildUp(NamedTuple):
    """How far most weights have outgrown the step at one checkpoint.

    Steady training makes a norm grow with the step at most. So growth is counted from the base:
    the checkpoint up to here where the typical size was least for its step.
    """

    base: int
    size: float  # the median over the matrices of the typical norm of a row
    growth: float  # since the base
    stretch: float  # the step, over the base's
    last_sound: int  # the last place up to here where the weights were still what had been learnt


def build_ups(case: RunCase) -> dict[int, BuildUp]:
    """Return the BuildUp at each checkpoint after step 0 that has weights, by its place."""
    steps = [checkpoint.step for checkpoint in case.run.checkpoints]
    sizes = {at: finite_median(own.values()) for at, own in enumerate(_row_norms(case))}
    known = {at: size for at, size in sizes.items() if size and steps[at] > 0}
    base = min(known, default=0)
    last_sound = base
    by_place = {}
    for at, size in known.items():
        if size / known[base] <= steps[at] / steps[base]:
            base = at
        growth = size / known[base]
        if growth <= BUILT_UP / 2:
            last_sound = at
        by_place[at] = BuildUp(base, size, growth, steps[at] / steps[base], last_sound)
    return by_place


def built_up_growth(case: RunCase) -> Iterator[Sign]:
    """Yield a sign if most weights have grown far, and faster than the step, over some intervals.

    A warm-up makes a norm grow with the square of the step, but not to large rows.
    """
    for at, build_up in build_ups(case).items():
        base, size, growth, stretch, last_sound = build_up
        if growth <= BUILT_UP or (size <= LARGE_ROWS and growth <= stretch**2):
            continue
        rows = _row_norms(case)
        shared = [track for track in rows[at] if track in rows[base]]
        marks = [Mark(track, later) for later in range(at, len(rows)) for track in rows[later]]
        yield Sign(
            f"most weights have grown {times(growth)} since step "
            f"{case.run.checkpoints[base].step}, which is faster than the step",
            "The growth built up over several checkpoints.",
            at=at,
            after=min(last_sound, case.growth.began_after(at, None)),
            track=max(shared, key=lambda track: rows[at][track] / rows[base][track]),
            marks=marks,
        )
        return


def before_build_up(case: RunCase, place: int) -> int:
    """Return `place`, or an earlier one if most weights had far outgrown the step by then.

    That is no fault in a run that goes on well. Where a blow-up follows with no change of the rate
    to explain it, it is how the blow-up began.
    """
    build_up = build_ups(case).get(place)
    if build_up is None or case.raised("lr", place + 1):
        return place
    return build_up.last_sound


def _row_norms(case: RunCase) -> list[dict[Track, float]]:
    """Return the `_row_norm` of each trained matrix that has one, for each checkpoint."""
    rows: list[dict[Track, float]] = [{} for _ in case.run.checkpoints]
    for track in trained_matrices(case.run):
        for point in track.points:
            if size := _row_norm(point):
                rows[point.at][track] = size
    return rows


def _row_norm(point: Point) -> float | None:
    """Return the root mean square of the norms of its weight's rows."""
    if point.weight is None or not math.isfinite(point.weight.norm):
        return None
    return point.weight.norm / math.sqrt(point.weight.shape[0])


def common_surges(case: RunCase) -> Iterator[Sign]:
    """Yield a sign for each interval in which most weights grew more than a warm-up allows."""
    for at, movement in case.movements.items():
        rises = [x for x in case.growth.weights[at] if x.track in movement.intervals]
        growth = finite_median(rise.growth for rise in rises)
        usual = finite_median(rise.usual for rise in rises)
        if growth is None or usual is None:
            continue
        limit = max(SURGE, usual)
        if case.raised("lr", at):
            # The rate explains a surge, so only the weights' own past need be exceeded.
            past = finite_median(rise.past for rise in rises) or 1.0
            limit = min(limit, max(SURGE_AT_A_RAISED_RATE, past**2, math.sqrt(usual)))
        if growth > limit:
            yield _surge_sign(case, movement, growth, [rise.track for rise in rises])


def _surge_sign(case: RunCase, movement: Movement, growth: float, tracks: Sequence[Track]) -> Sign:
    lead = max(tracks, key=lambda track: growth_of(movement.intervals[track]) or 0.0)
    return Sign(
        f"most weights grew {times(growth)} since step {movement.start}",
        " ".join(changed_settings(*movement.intervals[lead])),
        at=movement.at,
        after=case.growth.began_after(movement.at, None),
        track=lead,
        marks=[Mark(*mark) for mark in movement.marks],
    )
