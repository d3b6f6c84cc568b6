"""Tells a loss that diverged from one that rose for a healthy reason."""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kfac_cli.commands.history.losses import Curves, Series, curves_of_run
from kfac_cli.commands.history.run import Run
from kfac_cli.model.records import is_sum
from kfac_cli.numerics.divergence import WANDER, Excursion, excursions, is_back, is_gross

# Overfitting is learning, and goes at learning's pace. It does not double the perplexity, and add a
# quarter to the loss, in one interval and several times as fast as the loss had been moving.
LEAST_JUMP = math.log(2)
LEAST_JUMP_SHARE = 0.25
FASTER = 4.0
# One kind of data can be half as hard again as another. A past shows what such a step is worth only
# if the loss fell in it by a quarter of what is left.
HARDER_DATA = 0.5
TELLING_PROGRESS = 0.25
# A warm restart at least doubles the rate. The records may have missed its earlier peak by as much.
RESTART = 2.0


class Kind(Enum):
    """What a rise of the loss is taken for."""

    DIVERGENCE = auto()
    SPIKE = auto()  # it came back
    OVERFITTING_OR_DIVERGENCE = auto()  # only the validation loss is saved
    NEW_DATA_OR_DIVERGENCE = auto()  # one modest step up, with too little past to weigh it by


class Setback(NamedTuple):
    """An excursion of one of the run's losses."""

    kind: Kind
    series: Series
    rise: Excursion

    @property
    def last_sound_step(self) -> int:
        """The last step with a loss from before the rise, or -1."""
        return self.series.steps[self.rise.before] if self.rise.before >= 0 else -1

    @property
    def values(self) -> list[float]:
        """The losses from the first that is far above to the last that is not back."""
        return list(self.series.values[self.rise.first : self.rise.end])

    @property
    def peak(self) -> float:
        """The highest of its losses, or Inf if one is not finite."""
        return max(value if math.isfinite(value) else math.inf for value in self.values)


def setbacks(curves: Curves) -> list[Setback]:
    """Return the rises of a run's loss that nothing healthy is seen to explain, in order."""
    series = curves.judged
    if series is None:
        return []
    found = []
    for rise in excursions(_comparable(series, curves)):
        kind = Kind.DIVERGENCE if rise.end is None else Kind.SPIKE
        setback = Setback(kind, series, rise)
        if weighed := _weighed(setback, curves):
            found.append(weighed)
    if not any(setback.kind is Kind.DIVERGENCE for setback in found):
        found += _late_validation_nan(curves)
    return found


def came_back(run: Run, at: int) -> bool | None:
    """Return whether the run's last loss is as low as it was before the checkpoint at place `at`.

    Return None where the saved losses cannot tell: there is none from before or none since, or the
    loss need not fall.
    """
    curves = curves_of_run(run)
    if any(setback.kind is Kind.DIVERGENCE for setback in setbacks(curves)):
        return False
    series = curves.judged
    if series is None or at == 0 or not _must_fall(series, curves):
        return None
    count = series.count_up_to(run.checkpoints[at - 1].step)
    if not count or series.steps[-1] < run.checkpoints[at].step:
        return None
    return is_back(series.values, count)


def _must_fall(series: Series, curves: Curves) -> bool:
    """Return whether the loss has a fixed target, and zero for a floor to measure it from."""
    if curves.moving_target or is_sum(series.name):
        return False
    return not any(-math.inf < x < 0 for x in series.values)


def _comparable(series: Series, curves: Curves) -> list[float]:
    """Return its values. Where their size says nothing, all the finite ones are made alike."""
    if _must_fall(series, curves):
        return list(series.values)
    return [1.0 if math.isfinite(value) else value for value in series.values]


def _weighed(setback: Setback, curves: Curves) -> Setback | None:
    """Return `setback` with the kind that the other records allow, or None if they explain it."""
    series, rise = setback.series, setback.rise
    if math.isinf(setback.peak) or is_gross(setback.peak, series.values[: rise.before + 1]):
        return setback
    if _is_warm_restart(setback, curves):
        return None
    if series is curves.validation:
        if _is_too_sudden_for_overfitting(setback):
            return setback
        if setback.kind is Kind.SPIKE:
            return None
        return setback._replace(kind=Kind.OVERFITTING_OR_DIVERGENCE)
    has_risen = _validation_rose(setback, curves.validation)
    if has_risen is None and _may_be_new_data(setback):
        if setback.kind is Kind.SPIKE:
            return None
        return setback._replace(kind=Kind.NEW_DATA_OR_DIVERGENCE)
    return None if has_risen is False else setback


def _is_warm_restart(setback: Setback, curves: Curves) -> bool:
    """Return whether the rate went back up to where it had been, and the loss not to its start."""
    series, rise = setback.series, setback.rise
    if curves.cyclic:
        # The first saved loss may be from the foot of a cycle, and not from the run's start.
        return setback.peak < RESTART * rise.start
    if setback.peak >= rise.start:
        return False
    by_step = sorted(curves.rates.items())
    rates = [rate for step, rate in by_step if step <= series.steps[rise.first]]
    earlier = [rate for step, rate in by_step if step <= setback.last_sound_step]
    if not earlier:
        return False
    peak = max(earlier)
    trough = min(rates[earlier.index(peak) :])
    return RESTART * trough <= min(peak, rates[-1]) and 0 < rates[-1] <= RESTART * peak


def _validation_rose(setback: Setback, validation: Series | None) -> bool | None:
    """Return whether the validation loss rose with the training loss, or None if it is unknown.

    If it did not, the model is as good as it was, and the batches were harder.
    """
    if validation is None:
        return None
    steps, rise = setback.series.steps, setback.rise
    before = validation.count_up_to(setback.last_sound_step)
    first = validation.count_up_to(steps[rise.first] - 1)
    end = None if rise.end is None else validation.count_up_to(steps[rise.end - 1])
    during = validation.values[first:end]
    if not before or not during:
        return None
    limit = (1 + WANDER) * min(validation.values[:before][-2:])
    return not all(value <= limit for value in during)


def _jump(setback: Setback) -> float:
    """Return how much the loss rose in the one interval in which it got far above its past."""
    values, first = setback.series.values, setback.rise.first
    return values[first] - values[first - 1]


def _is_one_step(setback: Setback) -> bool:
    """Return whether most of the rise came in one interval."""
    return _jump(setback) > (setback.peak - setback.rise.best) / 2


def _may_be_new_data(setback: Setback) -> bool:
    best = setback.rise.best
    is_modest = setback.peak - best < HARDER_DATA * best
    is_past_short = setback.rise.start - best < TELLING_PROGRESS * best
    return is_modest and is_past_short and _is_one_step(setback)


def _is_too_sudden_for_overfitting(setback: Setback) -> bool:
    series, rise = setback.series, setback.rise
    jump = _jump(setback)
    if jump < max(LEAST_JUMP, LEAST_JUMP_SHARE * rise.best) or not _is_one_step(setback):
        return False
    count = rise.first + 1
    *earlier, pace = np.abs(np.diff(series.values[:count]) / np.diff(series.steps[:count]))
    return bool(earlier) and bool(pace > FASTER * max(earlier[-2:]))


def _late_validation_nan(curves: Curves) -> Iterator[Setback]:
    """Yield a validation loss that stopped being finite after the last training loss.

    With a finite training loss after it, or if it never was finite, the evaluation is at fault.
    """
    training, validation = curves.training, curves.validation
    if not training or not validation or curves.judged is validation:
        return
    finite = [place for place, value in enumerate(validation.values) if math.isfinite(value)]
    if not finite or finite[-1] == len(validation.values) - 1:
        return
    before = finite[-1]
    if validation.steps[before + 1] >= training.steps[-1]:
        rise = Excursion(before, before + 1, None, validation.values[before], validation.values[0])
        yield Setback(Kind.DIVERGENCE, validation, rise)
