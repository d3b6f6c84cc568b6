"""Evidence of a blow-up in attention: logits that have grown until the softmax is a hard max."""

import math
from collections.abc import Iterator, Mapping

from kfac_cli.commands.history.losses import curves_of_run
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Track
from kfac_cli.numerics.precision import EPS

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
# Past this, rounding a logit to bfloat16 moves it by HARD. No model that works comes that way.
RUINED = HARD / EPS["bfloat16"]
# To double, a weight must move by half of the size that it ends with.
REMADE = 0.5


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
    is_first = at == min(peaks)
    if not is_first and max(peaks.values()) > 2 * least:
        good = _last_sound(peaks, at, least)
        before = case.run.checkpoints[good].step
        evidence += f", where the largest at step {before} was {peaks[good]:.3g}"
        if _is_unproven(case, peaks, good):
            cause += f" It was already hard at step {before}, the first checkpoint."
            good = -1
        yield Sign(evidence, cause, at=at, after=good, track=track, marks=marks)
        return
    is_changing = is_first and max(own) > (1 + STEADY) * min(own)
    if is_changing or peaks[at] > RUINED or _earlier_movement(case, track) > REMADE:
        cause += f" It was {'so' if is_first else 'hard'} before the first checkpoint."
        remedy = "Start again with a lower learning rate, or with normalised queries and keys."
        yield Sign(evidence, cause, remedy, at=at, after=-1, track=track, marks=marks)
    elif len(own) > 1:
        cause = (
            "That saturates the softmax. But the run moves those weights too slowly to have done "
            "it, so it probably came with the model."
        )
        remedy = "Nothing need be done, unless the run began from random weights."
        yield Sign(evidence, cause, remedy, "warning", at=at, after=at - 1, track=track)


def _earlier_movement(case: RunCase, track: Track) -> float:
    """Return about how far a weight moved before its first checkpoint, as a share of its size.

    Its pace in the first interval is scaled up to the run's highest rate, since a schedule may have
    wound down by then. Steps add up as a random walk does, with the root of their number.
    """
    interval = next(track.intervals(), None)
    if interval is None:
        return 0.0
    old, new = interval
    movement = (new.weight_change or 0.0) * math.sqrt(old.step / max(new.step - old.step, 1))
    if not old.rate or new.rate is None:
        return movement
    logged = curves_of_run(case.run).rates
    earlier = [rate for step, rate in logged.items() if step <= old.step]
    highest = max(old.rate, old.layer.settings.get("initial_lr", 0.0), *earlier)
    return movement * highest / ((old.rate + new.rate) / 2)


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
