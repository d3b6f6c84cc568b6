"""The rule `collapse`."""

import math
from collections.abc import Iterator

from kfac_cli.commands.history.mixing import RELATED, UNRELATED
from kfac_cli.commands.history.movement import Movement, growth_of
from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.tracks import Interval
from kfac_cli.commands.history.wording import changed_settings
from kfac_cli.rules.rule import Need

# What is left of most weights after one interval, in a collapse. Training under decay settles at
# a size and stays near it. A first interval that is most of the run may do more, since an
# initialisation can be far from that size.
LEFT = 0.5
LEFT_WHEN_YOUNG = 0.1
# The same where the weight decay was raised by hand, which explains a fall.
LEFT_AT_A_RAISED_DECAY = 0.8
# The same for one weight alone.
LEFT_OF_ONE = 0.02
# Fresh weights are smaller than trained ones. Most weights do not lose a tenth beyond their decay.
LEFT_WHEN_REPLACED = 0.9


class Collapse(HistoryRule):
    """The weights fall to a small part of what they were, or are replaced.

    It fires when most weight matrices lose half their norm in one interval, or one of them all but
    2%, or when all are zero. It also fires when they turn far more than before and shrink more than
    their decay explains, as fresh weights would, or are unrelated to the last ones while the
    optimiser's factors go on.

    Why it matters: What the model had learned is gone. Every value is finite and the optimiser
    carries on, so only the loss shows it.

    Example: After a resume with a weight decay of 10 for 0.1, the weights of step 250 have 0.13 of
    the norm that they had at step 200.

    What to do: Go back to the last good checkpoint. Check the weight decay, and that the resume
    loads the model with strict=True.
    """

    name = "collapse"
    order = 25
    severity = "error"
    needs = frozenset({Need.WEIGHTS})
    remedy = "Go back to the last good checkpoint."

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        signs = list(_all_zero(subject))
        for at, movement in subject.movements.items():
            if not subject.is_ruined(at - 1):
                sign = _shrunk(subject, movement) or _replaced(subject, movement)
                signs += filter(None, [sign or _one_shrunk(movement)])
        if signs:
            yield min(signs, key=lambda sign: sign.at)


def _all_zero(case: RunCase) -> Iterator[Sign]:
    """Yield a sign for each checkpoint of a run under way whose weight matrices are all zeros."""
    norms: dict[int, list[float]] = {}
    for track in case.run.tracks:
        for point in track.points:
            if track.is_matrix and point.weight and point.step > 0:
                norms.setdefault(point.at, []).append(point.weight.norm)
    for at, own in norms.items():
        if not any(own):
            cause = "They were saved before they were gathered or loaded, or were overwritten."
            yield Sign("every weight matrix is all zeros", cause, at=at, after=at - 1)


def _sign(movement: Movement, evidence: str, cause: str) -> Sign:
    settings = changed_settings(*next(iter(movement.intervals.values())))
    return Sign(
        evidence,
        " ".join([*settings, cause]),
        at=movement.at,
        after=movement.at - 1,
        marks=[Mark(*mark) for mark in movement.marks],
    )


def _shrunk(case: RunCase, movement: Movement) -> Sign | None:
    growth = movement.growth
    limit = LEFT_WHEN_YOUNG if movement.end > 2 * movement.start else LEFT
    cause = "Look at the weight decay, and at what else scales the weights."
    if case.raised("weight_decay", movement.at):
        limit = LEFT_AT_A_RAISED_DECAY
        cause = "The decay outweighs the gradient."
    if growth is None or growth >= limit:
        return None
    evidence = f"most weights have {growth:.2g} of the norm that they had at step {movement.start}"
    return _sign(movement, evidence, cause)


def _replaced(case: RunCase, movement: Movement) -> Sign | None:
    change = movement.change
    growth = movement.typical(_growth_beyond_decay)
    if change is None or growth is None or case.raised("lr", movement.at):
        return None
    earlier = case.movements.get(movement.at - 1)
    is_sudden = change > UNRELATED and movement.end <= 2 * movement.start
    if earlier and earlier.change:
        # Over a longer interval the weights turn further, at most in proportion.
        longer = max(1.0, (movement.end - movement.start) / max(earlier.end - earlier.start, 1))
        is_sudden = change > min(2 * longer * earlier.change, max(UNRELATED, 1.5 * earlier.change))
    factors = case.run.checkpoints[movement.at].factor_distance
    is_unrelated = change > UNRELATED and factors is not None and factors < RELATED / 2
    if not is_sudden or not (growth < LEFT_WHEN_REPLACED or is_unrelated):
        return None
    evidence = (
        f"most weights have a cosine of {1 - change**2 / 2:.2f} with those of step "
        f"{movement.start}, and {movement.growth:.2g} of their norm"
    )
    cause = "They were probably replaced: a resume with strict=False may have loaded none of them."
    return _sign(movement, evidence, cause)


def _growth_beyond_decay(interval: Interval) -> float | None:
    """Return a weight's growth, over what its decay alone would have left of it."""
    old, new = interval
    growth = growth_of(interval)
    decay = max(
        (point.rate or 0.0) * point.layer.settings.get("weight_decay", 0.0) for point in interval
    )
    return None if growth is None else growth * math.exp(min(decay * (new.step - old.step), 50))


def _one_shrunk(movement: Movement) -> Sign | None:
    for track, interval in movement.intervals.items():
        growth = growth_of(interval)
        beyond_decay = _growth_beyond_decay(interval)
        if growth is None or beyond_decay is None or track.is_expert:
            continue
        if beyond_decay < LEFT_OF_ONE:
            evidence = (
                f"its weight has {growth:.2g} of the norm that it had at step {movement.start}"
            )
            cause = " ".join([*changed_settings(*interval), "It was reset or overwritten."])
            return Sign(evidence, cause, at=movement.at, after=movement.at - 1, track=track)
    return None
