"""Labels a run by what was done to it and by its held-out loss, never by what `kfac` says.

A run with a mistake has a twin, trained from the same seed without the mistake. Losses are measured
against the gain: the loss of a uniform guess less the lowest loss of the twin, or of a healthy run.

A run with a mistake is
- "faulty" if its last loss is not finite, or is over its twin's by more than HARM of the gain;
- "harmless" otherwise.

A run without one is
- "diverged" if its last loss is not finite, or is over its own lowest by more than DIVERGENCE of
  the gain, unless the scenario makes the loss rise (overfitting, a change of data);
- "healthy" otherwise.

The latest acceptable `last_good` is the checkpoint before the first that is HARM behind the twin.
A high rate makes the loss noisy before it does damage, so a gradual fault is dated where the loss
is HARM over its own past, if it ever is. So is a diverged run.

The earliest acceptable `last_good` is the last checkpoint before the mistake. For a gradual fault
or a diverged run it is the run's first checkpoint, unless that is already behind the twin.
`first_bad` is the checkpoint after `last_good`.
"""

import math
from typing import NamedTuple

from scenarios import Experiment

# About 0.08 nats on the text: several times what two seeds of a run differ by.
HARM = 0.05
# A warm restart or a constant rate can give back more than HARM for a while.
DIVERGENCE = 0.2
# Stands for a `last_good` of null. It is before every step, so ranges compare as numbers do.
NO_CHECKPOINT = -1

Curve = dict[int, float]  # the held-out loss at each saved step


class Label(NamedTuple):
    """The kind of a run, and the lowest and highest acceptable steps. The ranges are inclusive."""

    kind: str  # "healthy", "faulty", "harmless" or "diverged"
    last_good: tuple[int, int]
    first_bad: tuple[int, int] | None


def steps_above(losses: Curve, reference: Curve, margin: float) -> list[int]:
    """Return the steps whose loss is not finite, or is more than `margin` over the reference."""
    return [
        step
        for step, loss in losses.items()
        if not math.isfinite(loss) or loss > reference[step] + margin
    ]


def running_minimum(losses: Curve) -> Curve:
    """Return the lowest finite loss up to each step."""
    lowest = math.inf
    minima = {}
    for step, loss in losses.items():
        if loss < lowest:
            lowest = loss
        minima[step] = lowest
    return minima


def label_with_ranges(kind: str, earliest: int, latest: int, kept_steps: list[int]) -> Label:
    """Return a label whose `last_good` is the last kept step up to `earliest`, up to `latest`."""

    def last_kept(limit: int) -> int:
        return max((step for step in kept_steps if step <= limit), default=NO_CHECKPOINT)

    def next_kept(limit: int) -> int:
        return min((step for step in kept_steps if step > limit), default=kept_steps[-1])

    last_good = last_kept(earliest), last_kept(latest)
    return Label(kind, last_good, (next_kept(earliest), next_kept(latest)))


def label_healthy(
    experiment: Experiment, losses: Curve, guess: float, kept_steps: list[int]
) -> Label:
    """Label a run without a mistake. `guess` is the loss of a uniform guess."""
    last_step = kept_steps[-1]
    minima = running_minimum(losses)
    gain = guess - minima[last_step]
    margin = math.inf if experiment.scenario.loss_may_rise else DIVERGENCE * gain
    if last_step not in steps_above(losses, minima, margin):
        return Label("healthy", (last_step, last_step), None)
    latest = steps_above(losses, minima, HARM * gain)[0] - 1
    return label_with_ranges("diverged", min(min(losses), latest), latest, kept_steps)


def label_mistake(
    experiment: Experiment, losses: Curve, twin: Curve, guess: float, kept_steps: list[int]
) -> Label:
    """Label a run with a mistake. `guess` is the loss of a uniform guess."""
    last_step = kept_steps[-1]
    margin = HARM * (guess - min(twin.values()))
    behind = steps_above(losses, twin, margin)
    kind = "faulty" if last_step in behind else "harmless"

    earliest = experiment.onset
    harmed = behind
    if experiment.scenario.onset == "gradual":
        risen = steps_above(losses, running_minimum(losses), margin)
        if risen:
            harmed = risen
        first_step = min(losses)
        if first_step not in behind:
            earliest = first_step
    latest = harmed[0] - 1 if harmed else last_step
    return label_with_ranges(kind, earliest, latest, kept_steps)
