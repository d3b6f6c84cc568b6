"""Reads the Hugging Face Trainer's `trainer_state.json`, which holds the run's whole log."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from kfac_cli.model.records import Records

FILE = "trainer_state.json"
TRAINING_LOSS = "loss"  # `train_loss` is the mean over the whole run, which is logged at its end
VALIDATION_LOSS = "eval_loss"
# What a policy's trainer logs. DPO's `rewards/chosen` is not among them: its data stands still.
POLICY_KEY = re.compile(r"reward|reward_std|kl|objective/.*|completions?[/_].*")


def trainer_records(state: Mapping[str, Any]) -> Records:
    """Return the records in the parsed file `state`. Entries of an unknown form are passed over."""
    history = state.get("log_history")
    entries = [x for x in history if isinstance(x, dict)] if isinstance(history, list) else []
    log: defaultdict[str, dict[int, float]] = defaultdict(dict)
    rates: dict[int, float] = {}
    for entry in entries:
        step = _count(entry.get("step"))
        if step is None:
            continue
        # An evaluation after training repeats the last step, perhaps with an earlier model.
        for name, loss in _losses_in(entry).items():
            log[name].setdefault(step, loss)
        rate = _number(entry.get("learning_rate"))
        if rate is not None:
            rates.setdefault(step, rate)
    batch_size = _number(state.get("train_batch_size"))
    keys = {key for entry in entries for key in entry}
    return Records(
        losses=_current_losses(log, _count(state.get("global_step"))),
        log=dict(log),
        rates=rates,
        max_steps=_count(state.get("max_steps")) or None,
        settings={} if batch_size is None else {"train_batch_size": batch_size},
        moving_target=any(POLICY_KEY.fullmatch(key) for key in keys),
    )


def _losses_in(entry: Mapping[str, Any]) -> dict[str, float]:
    """Return the losses in one entry of the log. Each set for evaluation has its own."""
    losses = {}
    for key, value in entry.items():
        is_validation = key.startswith("eval_") and key.endswith("_loss")
        loss = _number(value)
        if loss is not None and (key == TRAINING_LOSS or is_validation):
            losses[key] = loss
    # The Trainer replaces a loss that is not finite by the mean since its last entry. Where all of
    # them are, that is 0, and only the gradient's norm tells.
    norm = _number(entry.get("grad_norm"))
    if losses.get(TRAINING_LOSS) == 0 and norm is not None and not math.isfinite(norm):
        losses[TRAINING_LOSS] = math.nan
    return losses


def _current_losses(log: Mapping[str, Mapping[int, float]], step: int | None) -> dict[str, float]:
    """Return the validation loss at `step`, and the last training loss that was logged."""
    losses = {}
    if step is not None and step in log.get(VALIDATION_LOSS, {}):
        losses[VALIDATION_LOSS] = log[VALIDATION_LOSS][step]
    if training := log.get(TRAINING_LOSS):
        losses[TRAINING_LOSS] = training[max(training)]
    return losses


def _number(value: object) -> float | None:
    """Return `value` as a float. Some writers put NaN, or every number, in a string."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def _count(value: object) -> int | None:
    number = _number(value)
    if number is None or not 0 <= number < math.inf:
        return None
    return int(number)
