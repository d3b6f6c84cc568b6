"""The rule `diverged`."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kfac_cli.commands.history.losses import curves_of_run
from kfac_cli.commands.history.rule import HistoryRule, Mark, RunCase, Sign
from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.setbacks import Kind, Setback, setbacks
from kfac_cli.model.records import is_sum
from kfac_cli.report.remarks import Message
from kfac_cli.rules.rule import Need
from kfac_cli.text import count

DOUBTS = {
    Kind.OVERFITTING_OR_DIVERGENCE: (
        "Overfitting does that too, so it is not taken for a divergence. Save the training loss as "
        "well to tell them apart."
    ),
    Kind.NEW_DATA_OR_DIVERGENCE: (
        "A change of data does that too, so it is not taken for a divergence. Save a validation "
        "loss as well to tell them apart."
    ),
}


class Diverged(HistoryRule):
    """The run's own loss is not finite, or is far above its past and has not come back.

    A rise is far when it is beyond the loss's own noise, is 15% of the loss, and gives back a third
    of the run's progress. A spike that came back is a warning. Overfitting, a warm restart, and
    harder batches that leave the validation loss alone are neither.

    Why it matters: The model has lost what it had learned, even if every array is finite. A run
    that is resumed from after the start of the rise mostly diverges again.

    Example: The loss falls from 3.8 to 2.3 by step 200, and is 3.1 from step 250 on. That gives
    back 0.8 of the 1.5 that it had gained, so step 200 is the last good checkpoint.

    What to do: Go back to the last good checkpoint. Lower the learning rate, or look at the data
    that came next.
    """

    name = "diverged"
    order = 15
    severity = "error"
    needs = frozenset({Need.LOSS})
    remedy = "Go back to the last good checkpoint."

    def hits(self, subject: RunCase) -> Iterator[Sign]:
        steps = [checkpoint.step for checkpoint in subject.run.checkpoints]
        spikes: defaultdict[int, list[Setback]] = defaultdict(list)
        for setback in setbacks(curves_of_run(subject.run)):
            if setback.kind is Kind.DIVERGENCE:
                yield _divergence(setback, steps)
            elif setback.kind is Kind.SPIKE:
                following = bisect_left(steps, setback.series.steps[setback.rise.first])
                spikes[min(following, len(steps) - 1)].append(setback)
        for at, together in spikes.items():
            yield _spike(together, at)


def doubts(run: Run) -> Iterator[Message]:
    """Yield a note on each lasting rise of the loss that the records cannot judge."""
    curves = curves_of_run(run)
    if curves.judged and is_sum(curves.judged.name):
        name = curves.judged.name
        yield Message("note", f"{name} may be a sum over batches, so only NaN and Inf count in it.")
    for setback in setbacks(curves):
        if setback.kind in DOUBTS:
            yield Message("note", f"{describe(setback)}. {DOUBTS[setback.kind]}")


def describe(setback: Setback) -> str:
    """Return what the loss did, as a sentence with no full stop."""
    series, rise = setback.series, setback.rise
    subject = "the loss" if series.name == "loss" else f"the loss ({series.name})"
    places = range(rise.first, rise.end or len(series.steps))
    non_finite = [place for place in places if not math.isfinite(series.values[place])]
    worst = non_finite[0] if non_finite else max(places, key=lambda place: series.values[place])
    if rise.before < 0:
        text = f"{subject} is {_at(setback, worst)}, the first that is recorded"
    else:
        text = f"{subject} went from {_at(setback, rise.before)} to {_at(setback, worst)}"
    if rise.end is not None:
        return f"{text}, and was back at {_at(setback, rise.end)}"
    if worst == places[-1]:
        return text
    return f"{text}, and is {_at(setback, places[-1])}"


def _at(setback: Setback, place: int) -> str:
    value = setback.series.values[place]
    number = f"{value:.3g}".replace("nan", "NaN").replace("inf", "Inf")
    if place >= len(setback.series.values) - setback.series.zeros:
        number = "0"
    return f"{number} at step {setback.series.steps[place]}"


def _divergence(setback: Setback, steps: Sequence[int]) -> Sign:
    """Return the error for a rise that lasts. `steps` are those of the checkpoints."""
    after = bisect_right(steps, setback.last_sound_step) - 1
    if setback.rise.before < 0 and steps[0] == 0 and len(steps) > 1:
        after = 0  # nothing had been trained yet
    cause = "The steps were probably too large, or the data went bad."
    if math.isinf(setback.peak):
        cause = "The values diverged or overflowed, or a batch had nothing to learn from."
    if setback.series.zeros:
        cause = "The Trainer logs 0 for a loss of NaN, and for batches whose labels are all masked."
    if after == len(steps) - 1:
        cause += " It began after the last checkpoint, and only the log shows it."
        return Sign(describe(setback), cause, at=after, after=after, only_logged=True)
    remedy = None
    if after < 0:
        remedy = "It began before the first of these checkpoints, so go back to an earlier one."
    marks = [Mark(None, at) for at in range(after + 1, len(steps))]
    return Sign(describe(setback), cause, remedy, at=after + 1, after=after, marks=marks)


def _spike(spikes: Sequence[Setback], at: int) -> Sign:
    """Return one warning for the spikes that the checkpoint at place `at` is the next after."""
    evidence = describe(max(spikes, key=lambda spike: spike.peak))
    if len(spikes) > 1:
        evidence += f", with {count(len(spikes) - 1, 'other spike')}"
    return Sign(
        evidence,
        "A bad batch or a large step upset the run, and the loss came back.",
        "If spikes recur, lower the learning rate or clip the gradients.",
        "warning",
        at=at,
        after=at - 1,
    )
