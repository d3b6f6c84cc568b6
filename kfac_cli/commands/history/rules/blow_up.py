"""The rule `blow-up`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.commands.history.growth import Growth, Rise
from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.saturation import saturated_attention
from kfac_cli.commands.history.setbacks import came_back
from kfac_cli.commands.history.slow_growth import before_build_up, built_up_growth, common_surges
from kfac_cli.commands.history.wording import changed_settings, times
from kfac_cli.text import some

# Beside weights that are all calm, gradients must do this much more to be a fault.
CALM = 5
# Factors that grow with no weight behind them are less telling than a NaN at the same checkpoint.
ORDER_OF_FACTORS = 35


class Surge(NamedTuple):
    """The rises that passed their limits at the checkpoint whose place is `at`."""

    at: int
    weights: list[Rise]
    factors: list[Rise]


class BlowUp(HistoryRule):
    """Weights, factors or attention's logits grow far beyond anything in the run's own past.

    Each weight's norm and each factor's trace is held against the largest that it has had. Its
    usual growth in an interval is the most that it has shown before, or what a warm-up from zero
    allows. The limit is 2.5 times that for a weight matrix, and 10 times for a factor. A spike that
    recovers is a warning.

    It also fires where most weights at once grow more than usual, or grow fivefold and faster than
    the step over several intervals. Where the names show attention's query and key weights, it
    fires when they spread the logits by more than 50, which saturates the softmax, or leap past 17
    at the last checkpoint. The first needs no past, and is the earliest sign in a transformer.

    Why it matters: The steps have outgrown the curvature that was estimated. The loss follows, and
    clamping the factors of a later checkpoint does not rescue the run.

    Example: A weight that never grew more than 1.1x between checkpoints grows 40x from step 400 to
    step 500, as its learning rate goes from 0.003 to 3.

    What to do: Go back to the last good checkpoint, with a lower learning rate or more damping.
    """

    name = "blow-up"
    order = 20
    severity = "error"
    remedy = "Go back to the last good checkpoint, with a lower learning rate or more damping."

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        signs = [_sign(subject, episode) for episode in _episodes(subject.growth)]
        signs += [*saturated_attention(subject), *built_up_growth(subject), *common_surges(subject)]
        errors = [sign for sign in signs if sign.severity != "warning"]
        if errors:
            # They are one fault. The first to show names it, and any of them may date it.
            first = min(errors, key=lambda sign: (sign.at, sign.order or 0))
            marks = [mark for sign in errors for mark in (Mark(sign.track, sign.at), *sign.marks)]
            after = before_build_up(subject, min(sign.after for sign in errors))
            yield replace(first, after=after, marks=list(dict.fromkeys(marks)))
        begun = min((sign.at for sign in errors), default=math.inf)
        yield from (sign for sign in signs if sign.severity == "warning" and sign.at < begun)


def _episodes(growth: Growth) -> list[list[Surge]]:
    """Return the stretches of neighbouring checkpoints that all show a surge."""
    episodes: list[list[Surge]] = []
    for at in sorted({*growth.weights, *growth.factors} - growth.restarts):
        weights = [rise for rise in growth.weights[at] if rise.excess > 1]
        margin = CALM if not weights and _are_calm(growth, at) else 1
        factors = [rise for rise in growth.factors[at] if rise.growth > margin * rise.limit]
        if not (weights or factors):
            continue
        if not episodes or episodes[-1][-1].at != at - 1:
            episodes.append([])
        episodes[-1].append(Surge(at, weights, factors))
    return episodes


def _are_calm(growth: Growth, at: int) -> bool:
    """Return whether weights are saved, and neither they nor their learning rates did much."""
    weights = growth.weights[at]
    if not weights or growth.driven(at):
        return False
    return not any(rise.unusual and rise.track.is_matrix for rise in weights)


class Culprit(NamedTuple):
    """The rise of the layer that is blamed, the evidence, and any doubt about it."""

    rise: Rise
    evidence: str
    doubt: str | None = None


def _culprit(growth: Growth, surge: Surge) -> Culprit:
    """Return the likeliest origin of `surge`.

    The culprit's neighbours get the large inputs and gradients, so factors name the victims, and
    a weight goes before any factor. A layer whose own learning rate was raised goes before others.
    """
    at = surge.at
    matrices = [rise for rise in growth.weights[at] if rise.track.is_matrix]
    driven = {rise.track for rise in growth.driven(at)}
    if driven == {rise.track for rise in growth.weights[at] + growth.factors[at]}:
        driven = set()
    suspects = (
        [rise for rise in matrices if rise.excess > 1]
        or [rise for rise in matrices if rise.unusual]
        or surge.weights
    )
    if suspects:
        lead = max(suspects, key=lambda x: (x.track in driven, x.growth / (x.past or 1)))
        return Culprit(lead, f"its weight grew {_how_much(lead)}")
    suspects = [rise for rise in growth.factors[at] if rise.track in driven] or surge.factors
    lead = max(suspects, key=lambda rise: (rise.track.is_matrix, rise.excess))
    if lead in surge.factors:
        evidence = f"its factors grew {_how_much(lead)}"
    else:
        worst = max(surge.factors, key=lambda rise: rise.excess)
        evidence = f"the factors of {worst.track.title} grew {_how_much(worst)}"
    why = "No weight grew with them" if matrices else "There is no model in the checkpoint"
    doubt = f"{why}, so the layer is less sure: a neighbour's factors can grow first."
    return Culprit(lead, evidence, doubt)


def _sign(case: RunCase, episode: Sequence[Surge]) -> Sign:
    growth = case.growth
    at = episode[0].at
    lead, evidence, doubt = _culprit(growth, episode[0])
    rises = [rise for surge in episode for rise in surge.weights + surge.factors]
    followers = [x.track.title for x in rises if x.track is not lead.track and x.track.is_matrix]
    advice = changed_settings(lead.old, lead.new)
    if followers:
        advice.append(f"{some(dict.fromkeys(followers), 3)} followed.")
    if doubt:
        advice.append(doubt)
    marks = [Mark(rise.track, place) for rise in rises for place in rise.lasting]
    sign = Sign(
        evidence,
        " ".join(advice),
        at=at,
        after=growth.began_after(at, lead.track),
        track=lead.track,
        marks=list(dict.fromkeys(marks)),
        order=ORDER_OF_FACTORS if doubt else None,
    )
    if not _recovered(growth, episode):
        return sign
    loss_came_back = came_back(case.run, at)
    if loss_came_back is None:
        remedy = "They have fallen back since. No loss is saved to say whether the run recovered."
    elif loss_came_back:
        remedy = "The run recovered from this spike."
    else:
        return sign
    return replace(sign, severity="warning", remedy=remedy)


def _recovered(growth: Growth, episode: Sequence[Surge]) -> bool:
    """Return whether all that surged had come at least half way back, by logarithms, at the end."""

    def is_back(rise: Rise) -> bool:
        return rise.later[-1] <= math.sqrt(rise.limit)

    first = episode[0]
    has_weights = any(rise.track.is_matrix for rise in growth.weights[first.at])
    if not all(is_back(rise) for surge in episode for rise in surge.weights):
        return False
    # A long average takes its time, so beside calm weights it need only be on its way down.
    return all(is_back(rise) or (has_weights and rise.subsides) for rise in first.factors)


def _how_much(rise: Rise) -> str:
    text = f"{times(rise.growth)} since step {rise.old.step}"
    if rise.past:
        text += f"; before that, at most {times(rise.past)} an interval"
    return text
