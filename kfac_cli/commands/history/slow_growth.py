"""Evidence of a blow-up that no one weight shows in any one interval."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kfac_cli.commands.history.movement import Movement, finite_median, growth_of, trained_matrices
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Point, Track
from kfac_cli.commands.history.wording import changed_settings, times

# A logit that leads by this much takes all of a float32 softmax.
HARD = 17
# At three times that spread, nearly every token attends to one other alone, and no gradient passes
# back through the softmax.
SATURATED = 50
# A spread is the product of two weights, so it grows this much where each of them doubles.
RUNAWAY = 4
# Up to this spread a softmax still shares its weight out. Well trained models are near it.
SOFT = 5
# Spreads that differ by less than this share are those of a model that is only being fine-tuned.
STEADY = 0.1
# Weights that are this many times what they were, and grew faster than the step, are no longer
# what was learnt. Up to half of it they may be.
BUILT_UP = 5
# Initialisations give a weight's rows a norm near 1, so that a layer keeps its input's size.
LARGE_ROWS = 10
# Most weights at once do not grow this much in an interval, once a run is past its start.
SURGE = 1.5
SURGE_AT_A_RAISED_RATE = 1.25


def saturated_attention(case: RunCase) -> Iterator[Sign]:
    """Yield a sign if some attention layer's logits have grown until its softmax is a hard max."""
    spreads: list[dict[Track, float]] = [{} for _ in case.run.checkpoints]
    for track in case.run.tracks:
        for point in track.points:
            if point.weight and point.weight.logit_spread is not None:
                spreads[point.at][track] = point.weight.logit_spread
    peaks = {at: max(own.values()) for at, own in enumerate(spreads) if own}
    saturated = [at for at, peak in peaks.items() if peak > SATURATED]
    if not saturated:
        saturated = _running_away(case, peaks)
    if not saturated:
        return
    at = saturated[0]
    track = max(spreads[at], key=spreads[at].__getitem__)
    least = min(peak for place, peak in peaks.items() if place <= at)
    evidence = f"its query and key weights give attention's logits a spread of {peaks[at]:.3g}"
    cause = "The softmax is saturated, so attention no longer learns."
    marks = []
    for place in saturated:
        limit = min(SATURATED, peaks[place])
        marks += [Mark(layer, place) for layer, size in spreads[place].items() if size >= limit]
    own = [spreads[place][track] for place in peaks if track in spreads[place]]
    if peaks[at] > 2 * least:
        good = _last_sound(peaks, at, least)
        before = case.run.checkpoints[good].step
        evidence += f", where the largest at step {before} was {peaks[good]:.3g}"
        if _is_unproven(case, peaks, good):
            cause += f" It was already hard at step {before}, the first checkpoint."
            good = -1
        yield Sign(evidence, cause, at=at, after=good, track=track, marks=marks)
    elif max(own) > (1 + STEADY) * min(own) and at == min(peaks):
        cause += " It was so before the first checkpoint."
        remedy = "Start again with a lower learning rate, or with normalised queries and keys."
        yield Sign(evidence, cause, remedy, at=at, after=-1, track=track, marks=marks)
    elif len(own) > 1:
        cause = "That saturates the softmax, but it hardly changes, so it came with the model."
        remedy = "Nothing need be done, unless this run made it."
        yield Sign(evidence, cause, remedy, "warning", at=at, after=at - 1, track=track)


def _running_away(case: RunCase, peaks: Mapping[int, float]) -> list[int]:
    """Return the last place alone if the spread leapt there to where a softmax turns hard.

    Further on in a run such a leap shows by its end. At the last checkpoint it is all there is.
    """
    last = len(case.run.checkpoints) - 1
    if last not in peaks or last - 1 not in peaks:
        return []
    start, end = (checkpoint.step for checkpoint in case.run.checkpoints[-2:])
    if start <= 0:
        return []
    # Under a warm-up each of the two weights may grow with the square of the step.
    allowed = max(RUNAWAY, (end / start) ** 4)
    if peaks[last] > max(HARD, allowed * peaks[last - 1]):
        return [last]
    return []


def _is_unproven(case: RunCase, peaks: Mapping[int, float], place: int) -> bool:
    """Return whether the spread at `place` is hard, with no sign that the model came that way.

    A pretrained model may have such a spread. A checkpoint before it or a step of 0 shows that, and
    so does a rate that was raised only afterwards.
    """
    if peaks[place] <= HARD or place > min(peaks) or case.run.checkpoints[place].step == 0:
        return False
    is_steady = peaks.get(place + 1, math.inf) <= (1 + STEADY) * peaks[place]
    return not is_steady and not case.raised("lr", place + 1)


def _last_sound(peaks: Mapping[int, float], at: int, least: float) -> int:
    """Return the last place before `at` whose spread was soft, and had not yet begun to run away.

    `peaks` are the largest spreads by place, of which the `least` before `at` is given.
    """
    soft = [place for place, peak in peaks.items() if place < at and peak <= max(SOFT, 1.5 * least)]
    # An untrained head has a spread under 1, and may double it as it learns.
    while len(soft) > 1 and peaks[soft[-1]] > 2 * max(peaks[soft[-2]], 1.0):
        soft.pop()
    return soft[-1]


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
