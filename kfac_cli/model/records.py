"""What a training loop recorded with a checkpoint: its loss, its log and its settings."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

Setting = float | str | bool
ByStep = Mapping[int, float]

# The words in a loss's name. Any other, as in `loss_scale` or `g_loss`, makes it something else.
LOSS_WORDS = {"loss", "losses", "bpb", "nll"}
HELD_OUT_WORDS = {"val", "valid", "validation", "eval", "test", "dev"}
BEST_WORDS = {"best", "min", "lowest"}
TRAINING_WORDS = {"train", "training"}
SUM_WORDS = {"running", "total", "sum"}
OTHER_WORDS = {"smooth", "ema", "avg", "average", "mean", "last", "final", "current", "ce"}
PERIOD_WORDS = {"epoch", "step", "batch", "history", "hist", "list"}
KNOWN_WORDS = LOSS_WORDS.union(
    HELD_OUT_WORDS, BEST_WORDS, TRAINING_WORDS, SUM_WORDS, OTHER_WORDS, PERIOD_WORDS
)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def is_loss(name: str) -> bool:
    """Return whether `name` is that of a run's whole loss, as `val_loss` and `train/loss` are."""
    words = _words(name)
    return words <= KNOWN_WORDS and not words.isdisjoint(LOSS_WORDS)


def is_split(name: str) -> bool:
    """Return whether `name` is only that of a part of the data, as `train` and `val` are."""
    return name.lower() in TRAINING_WORDS | HELD_OUT_WORDS


def is_sum(name: str) -> bool:
    """Return whether the loss `name` may be a sum over the batches so far, which rightly rises."""
    return not _words(name).isdisjoint(SUM_WORDS)


def is_best(name: str) -> bool:
    """Return whether the loss `name` may be the lowest so far, and not the current one."""
    return not _words(name).isdisjoint(BEST_WORDS)


def is_held_out(name: str) -> bool:
    """Return whether the loss `name` is on data that is not trained on, as a best one mostly is."""
    words = _words(name)
    if not words.isdisjoint(HELD_OUT_WORDS):
        return True
    return is_best(name) and words.isdisjoint(TRAINING_WORDS)


@dataclass(frozen=True)
class Records:
    """The plain values of one checkpoint. Whatever was not saved is None or empty."""

    # The losses at this checkpoint, by the run's own names for them. The most telling comes first.
    losses: Mapping[str, float] = field(default_factory=dict)
    log: Mapping[str, ByStep] = field(default_factory=dict)  # each logged loss, by name and step
    rates: ByStep = field(default_factory=dict)  # the logged learning rate
    rate: float | None = None  # at this checkpoint, of the optimiser's first group
    cyclic: bool = False  # does its scheduler raise the rate again and again?
    loss_scale: float | None = None
    skipped_steps: int | None = None  # since the run began
    max_steps: int | None = None  # the length that the Hugging Face Trainer planned for the run
    # Those outside the optimiser's groups, such as the batch size. No paths, times or counters.
    settings: Mapping[str, Setting] = field(default_factory=dict)
    # Is its target a moving one, as for a GAN or a policy? Then a healthy loss need not fall.
    moving_target: bool = False
    # Does its log repeat that of the checkpoint before? None where that cannot be told.
    continues: bool | None = None

    @property
    def loss(self) -> float | None:
        """The most telling of its losses. It may be NaN or Inf."""
        return next(iter(self.losses.values()), None)

    def following(self, earlier: "Records", step: int) -> "Records":
        """Return these records without what was logged up to `step`, where `earlier` was saved.

        Each of the Trainer's checkpoints repeats the whole log. This keeps each entry once.
        """
        log = {name: _after(values, step) for name, values in self.log.items()}
        rates = _after(self.rates, step)
        return replace(self, log=log, rates=rates, continues=self._repeats(earlier))

    def _repeats(self, earlier: "Records") -> bool | None:
        """Return whether this log holds every loss in that of `earlier`, or None if it has none."""
        if not self.log or not any(earlier.log.values()):
            return None
        for name, values in earlier.log.items():
            own = self.log.get(name, {})
            for step, value in values.items():
                if step not in own or not _same(own[step], value):
                    return False
        return True


def _after(values: ByStep, step: int) -> ByStep:
    return {at: value for at, value in values.items() if at > step}


def _same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))
