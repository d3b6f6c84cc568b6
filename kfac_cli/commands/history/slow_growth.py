"""Evidence of a blow-up that no one weight shows in any one interval."""

import math
from collections.abc import Iterator, Mapping, Sequence

from kfac_cli.commands.history.movement import Movement, finite_median, growth_of, trained_matrices
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Point, Track
from kfac_cli.commands.history.wording import changed_settings, times

# A logit that leads by 17 takes all of a float32 softmax. At three times that spread, nearly every
# token attends to one other alone, and no gradient passes back through the softmax.
SATURATED = 50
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
        return
    at = saturated[0]
    track = max(spreads[at], key=spreads[at].__getitem__)
    least = min(peak for place, peak in peaks.items() if place <= at)
    evidence = f"its query and key weights give attention's logits a spread of {peaks[at]:.3g}"
    cause = "The softmax is saturated, so attention no longer learns."
    marks = [
        Mark(x, place) for place in saturated for x, y in spreads[place].items() if y > SATURATED
    ]
    own = [spreads[place][track] for place in peaks if track in spreads[place]]
    if peaks[at] > 2 * least:
        good = _last_sound(peaks, at, least)
        before = case.run.checkpoints[good].step
        evidence += f", where the largest at step {before} was {peaks[good]:.3g}"
        yield Sign(evidence, cause, at=at, after=good, track=track, marks=marks)
    elif max(own) > (1 + STEADY) * min(own) and at == min(peaks):
        cause += " It was so before the first checkpoint."
        remedy = "Start again with a lower learning rate, or with normalised queries and keys."
        yield Sign(evidence, cause, remedy, at=at, after=-1, track=track, marks=marks)
    elif len(own) > 1:
        cause = "That saturates the softmax, but it hardly changes, so it came with the model."
        remedy = "Nothing need be done, unless this run made it."
        yield Sign(evidence, cause, remedy, "warning", at=at, after=at - 1, track=track)


def _last_sound(peaks: Mapping[int, float], at: int, least: float) -> int:
    """Return the last place before `at` whose spread was soft, and had not yet begun to run away.

    `peaks` are the largest spreads by place, of which the `least` before `at` is given.
    """
    soft = [place for place, peak in peaks.items() if place < at and peak <= max(SOFT, 1.5 * least)]
    # An untrained head has a spread under 1, and may double it as it learns.
    while len(soft) > 1 and peaks[soft[-1]] > 2 * max(peaks[soft[-2]], 1.0):
        soft.pop()
    return soft[-1]


def built_up_growth(case: RunCase) -> Iterator[Sign]:
    """Yield a sign if most weights have grown far, and faster than the step, over some intervals.

    Steady training makes a norm grow with the step at most, and a warm-up with its square. So
    growth is counted from the checkpoint where the typical size was least for its step.
    """
    matrices = trained_matrices(case.run)
    rows: list[dict[Track, float]] = [{} for _ in case.run.checkpoints]
    for track in matrices:
        for point in track.points:
            if size := _row_norm(point):
                rows[point.at][track] = size
    steps = [checkpoint.step for checkpoint in case.run.checkpoints]
    sizes = {at: finite_median(own.values()) for at, own in enumerate(rows)}
    known = {at: size for at, size in sizes.items() if size and steps[at] > 0}
    base = min(known, default=0)
    for at, size in known.items():
        stretch = steps[at] / steps[base]
        growth = size / known[base]
        if growth <= stretch:
            base = at
        elif growth > BUILT_UP and (size > LARGE_ROWS or growth > stretch**2):
            sound = [x for x in known if base <= x < at and known[x] <= BUILT_UP / 2 * known[base]]
            shared = rows[at].keys() & rows[base].keys()
            lead = max(
                (x for x in matrices if x in shared), key=lambda x: rows[at][x] / rows[base][x]
            )
            yield Sign(
                f"most weights have grown {times(growth)} since step {steps[base]}, which is "
                "faster than the step",
                "The growth built up over several checkpoints.",
                at=at,
                after=min(sound[-1], case.growth.began_after(at, None)),
                track=lead,
                marks=[Mark(x, later) for later in known if later >= at for x in rows[later]],
            )
            return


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
