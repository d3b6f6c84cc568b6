"""The optimiser's own count of its steps, against the run's."""

from collections import defaultdict
from typing import NamedTuple

from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Interval, Track


class Count(NamedTuple):
    """A layer's counter at two neighbouring checkpoints."""

    track: Track
    interval: Interval
    before: int
    after: int

    @property
    def kept_step(self) -> bool:
        """Whether it stood at the run's own step at the older checkpoint.

        SOAP does not count its first step, and a loss scaler skips some at the start.
        """
        step = self.interval.old.step
        return -1 <= step - self.before <= max(1, 0.03 * step)

    @property
    def missed(self) -> float:
        """The share of the interval's steps that it did not count, if it had kept step, or 0."""
        span = self.interval.new.step - self.interval.old.step
        if not self.kept_step or self.before == 0 or span < 1:
            return 0.0
        return 1 - (self.after - self.before) / span


def counts_by_place(run: Run) -> dict[int, list[Count]]:
    """Return the counter of every layer that has one, by the place where each interval ends."""
    by_place: defaultdict[int, list[Count]] = defaultdict(list)
    for track in run.tracks:
        for interval in track.intervals():
            before = interval.old.counter
            after = interval.new.counter
            if before is not None and after is not None:
                by_place[interval.new.at].append(Count(track, interval, before, after))
    return dict(sorted(by_place.items()))


def highest_counts(run: Run) -> dict[int, Count]:
    """Return the count that went furthest in each interval. A frozen layer's stands still."""
    return {at: highest(counts) for at, counts in counts_by_place(run).items()}


def highest(counts: list[Count]) -> Count:
    """Return the count that stands for the whole optimiser."""
    return max(counts, key=lambda count: (count.after - count.before, count.after))
