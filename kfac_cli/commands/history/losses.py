"""The losses of a run, each kind as a series of its own."""

import math
import os
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.commands.history.run import Run
from kfac_cli.model.records import Records, is_best, is_held_out, is_sum
from kfac_cli.numerics.divergence import LEAST_RISE
from kfac_cli.sources.layouts import trainer_state
from kfac_cli.sources.layouts.records import trainer_log
from kfac_cli.sources.opening import Source

# A loop starts its best loss at Inf, or at a number such as nanoGPT's 1e9.
PLACEHOLDER = 1e9
# So many zeros in a row, straight after a sizeable loss, are no batches that were fitted exactly.
LEAST_ZEROS = 3


class Series(NamedTuple):
    """One kind of loss, in the order of its steps."""

    name: str  # the run's own
    steps: Sequence[int]
    values: Sequence[float]
    zeros: int = 0  # so many NaNs at its end were logged as 0

    def count_up_to(self, step: int) -> int:
        """Return how many of its values are from `step` or before."""
        return bisect_right(self.steps, step)


class Curves(NamedTuple):
    """What a run recorded of its progress."""

    training: Series | None  # a plain `loss` is taken for this one
    validation: Series | None
    rates: dict[int, float]  # the learning rate by step
    cyclic: bool  # does the scheduler raise the rate again and again?
    moving_target: bool  # as for a GAN or a policy

    @property
    def judged(self) -> Series | None:
        """The training loss, which overfitting does not raise, unless it says too little."""
        training = self.training
        if training and len(training.steps) > 1 and not is_sum(training.name):
            return training
        return self.validation or training


def later_log(sources: Sequence[Source], run: Run) -> Records:
    """Return what the Trainer logged after the last checkpoint, if the run's folder was given.

    A finished run leaves its state there. One that is of another run is passed over.
    """
    last = run.checkpoints[-1]
    for source in sources:
        if isinstance(source, str | os.PathLike):
            whole = trainer_log(os.path.join(source, trainer_state.FILE))
            later = whole.following(last.records, last.step)
            if later.continues:
                return later
    return Records()


def has_loss(run: Run) -> bool:
    """Return whether the run saved or logged any loss."""
    return curves_of_run(run).judged is not None


def is_fitted(run: Run, at: int) -> bool | None:
    """Return whether the loss was near zero at the checkpoint `at`, or None if that is unknown."""
    series = curves_of_run(run).judged
    count = series.count_up_to(run.checkpoints[at].step) if series else 0
    if series is None or not count:
        return None
    return abs(series.values[count - 1]) < LEAST_RISE


def losses_by_checkpoint(run: Run) -> list[float | None]:
    """Return each checkpoint's loss, or None. All are of the kind that most checkpoints have."""
    saved = [_real_losses(x.records, x.step) for x in run.checkpoints]
    counts = Counter(name for losses in saved for name in losses)
    name = max(
        counts, key=lambda name: (not is_sum(name), not is_best(name), counts[name]), default=""
    )
    return [losses.get(name) for losses in saved]


def curves_of_run(run: Run) -> Curves:
    """Return the curves in a run's checkpoints, and in its log after the last of them."""
    saved = [(checkpoint.step, checkpoint.records) for checkpoint in run.checkpoints]
    return curves_of([*saved, (run.checkpoints[-1].step, run.later_records)])


def curves_of(saved: Sequence[tuple[int, Records]]) -> Curves:
    """Return the curves in records, each of which comes with the step at which it was saved."""
    by_name: defaultdict[str, dict[int, float]] = defaultdict(dict)
    rates: dict[int, float] = {}
    logged = {name for _, records in saved for name in records.log}
    for step, records in saved:
        for name, values in records.log.items():
            by_name[name].update(values)
        for name, loss in _real_losses(records, step).items():
            # A loop that evaluates less often than it saves, or keeps its best, repeats a value.
            last = next(reversed(by_name[name].values()), None)
            if name not in logged and loss != last:
                by_name[name][step] = loss
        rates.update(records.rates)
        if records.rate is not None and not records.rates:
            rates[step] = records.rate
    series = [_series(name, values) for name, values in by_name.items() if values]
    series.sort(
        key=lambda one: (is_sum(one.name), is_best(one.name), -len(one.steps), len(one.name))
    )
    training = next((one for one in series if not is_held_out(one.name)), None)
    validation = next((one for one in series if is_held_out(one.name)), None)
    moving_target = any(records.moving_target for _, records in saved)
    if training and training.name in logged and not moving_target:
        training = _with_hidden_nans(training, validation)
    cyclic = any(records.cyclic for _, records in saved)
    return Curves(training, validation, rates, cyclic, moving_target)


def _real_losses(records: Records, step: int) -> dict[str, float]:
    """Return the losses saved at `step`, without the values that a loop starts them at."""
    losses = {}
    for name, loss in records.losses.items():
        is_unset_best = is_best(name) and loss >= PLACEHOLDER
        is_unset_at_start = step == 0 and not 0 < abs(loss) < PLACEHOLDER
        if not is_unset_best and not is_unset_at_start:
            losses[name] = loss
    return losses


def _series(name: str, by_step: dict[int, float]) -> Series:
    steps = sorted(by_step)
    return Series(name, steps, [by_step[step] for step in steps])


def _with_hidden_nans(training: Series, validation: Series | None) -> Series:
    """Return the Trainer's log with NaN for the zeros that it ends in, if they stand for NaN.

    It logs a loss that is not finite as 0, and not every log has the gradient's norm to tell by.
    """
    values = list(training.values)
    count = len(values)
    while count and (values[count - 1] == 0 or math.isnan(values[count - 1])):
        count -= 1
    zeros = len(values) - count
    if not count or zeros < LEAST_ZEROS or values[count - 1] < LEAST_RISE:
        return training
    was_evaluated = validation and validation.steps[-1] > training.steps[count]
    if validation and was_evaluated and math.isfinite(validation.values[-1]):
        return training
    return training._replace(
        values=values[:count] + [math.nan] * zeros, zeros=values[count:].count(0)
    )
