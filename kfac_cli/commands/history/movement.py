"""How a run's weight matrices moved as a whole, from each checkpoint to the next."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple

from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Interval, Track


class Movement(NamedTuple):
    """The weight matrices that are trained, in the interval that ends at the checkpoint `at`."""

    at: int
    start: int  # the steps at its two ends
    end: int
    intervals: dict[Track, Interval]

    def typical(self, value: Callable[[Interval], float | None]) -> float | None:
        """Return the median of `value` over the matrices, where it is finite."""
        return finite_median(value(interval) for interval in self.intervals.values())

    @property
    def growth(self) -> float | None:
        """The median ratio of a norm to what it was."""
        return self.typical(growth_of)

    @property
    def change(self) -> float | None:
        """The median change of direction, from 0 to 2."""
        return self.typical(lambda interval: interval.new.weight_change)

    @property
    def stands_still(self) -> bool:
        """Whether every matrix is the same to the bit."""
        return all(new.weight_moved is False for _, new in self.intervals.values())

    @property
    def marks(self) -> list[tuple[Track, int]]:
        """Each matrix at the later checkpoint."""
        return [(track, self.at) for track in self.intervals]


def finite_median(values: Iterable[float | None]) -> float | None:
    """Return the median of those `values` that are finite numbers, or None if none is."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return median(finite) if finite else None


def growth_of(interval: Interval) -> float | None:
    """Return the ratio of a weight's norm to what it was, or None if that was zero."""
    before, after = interval.old.weight_norm, interval.new.weight_norm
    return after / before if before and after is not None else None


def trained_matrices(run: Run) -> list[Track]:
    """Return the weight matrices that ever move. A frozen backbone must not outvote them.

    If none does, they are all returned.
    """
    matrices = [x for x in run.tracks if x.is_matrix and any(point.weight for point in x.points)]
    return [x for x in matrices if any(point.weight_moved for point in x.points)] or matrices


def movements(run: Run) -> dict[int, Movement]:
    """Return the movement up to each checkpoint that has weights, as the one before it has."""
    by_place: defaultdict[int, dict[Track, Interval]] = defaultdict(dict)
    for track in trained_matrices(run):
        for interval in track.intervals():
            if interval.new.weight_moved is not None:
                by_place[interval.new.at][track] = interval
    steps = [checkpoint.step for checkpoint in run.checkpoints]
    return {at: Movement(at, steps[at - 1], steps[at], by_place[at]) for at in sorted(by_place)}
