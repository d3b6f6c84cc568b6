"""A layer's track through a run: a few numbers for each checkpoint."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from kfac_cli.commands.history.stats import AxisStats, LayerStats
from kfac_cli.model.layer import Layer
from kfac_cli.numerics.fingerprint import change
from kfac_cli.numerics.norms import frobenius, ratio

# A matrix whose diagonal holds this share of its norm has nothing to speak of off it.
DIAGONAL = 0.9999


class Motion(NamedTuple):
    """A factor at one checkpoint, and against the one before."""

    trace: float
    norm: float
    width: int
    eps: float  # of its type, or of its derived array's if that is coarser
    of_gradients: bool  # as all are but K-FAC's A
    diagonal: bool
    untouched: bool  # its derived array may still be as the optimiser set it up
    change: float | None = None  # of its direction, from 0 to 2
    same: bool = False  # to the bit
    derived_same: bool | None = None  # None where there is nothing to compare


class Point(NamedTuple):
    """A layer at the checkpoint whose place in the run is `at`."""

    at: int
    step: int
    layer: Layer  # its schedule and settings as they were then
    axes: Sequence[Motion]
    trace: float | None  # the product of its factors' traces, summed over its pieces
    weight_norm: float | None
    weight_change: float | None

    @property
    def counter(self) -> int | None:
        """The optimiser's own count of its steps."""
        return self.layer.schedule.step

    @property
    def change(self) -> float | None:
        """The most that one of its factors has turned since the checkpoint before."""
        return max((axis.change for axis in self.axes if axis.change is not None), default=None)


class Interval(NamedTuple):
    """A layer at two neighbouring checkpoints."""

    old: Point
    new: Point


@dataclass(eq=False)
class Track:
    """One layer at every checkpoint that has it."""

    layer: Layer  # as it first appears
    is_matrix: bool  # and not a bias or the like
    has_row: bool
    arrays: Sequence[str]  # the names of its arrays
    points: list[Point] = field(default_factory=list)

    @property
    def title(self) -> str:
        """Its name in the user's model, or else in the checkpoint."""
        return self.layer.model_name or self.layer.name

    def intervals(self, restarts: Container[int] = ()) -> Iterator[Interval]:
        """Yield its points at neighbouring checkpoints, unless the later is one of `restarts`."""
        for old, new in pairwise(self.points):
            if new.at == old.at + 1 and new.at not in restarts:
                yield Interval(old, new)


def point_of(at: int, step: int, new: LayerStats, old: LayerStats | None) -> Point:
    """Return the point for `new`. `old` is the same layer at the checkpoint before."""
    axes = [_motion(axis, old.axes[i] if old else None) for i, axis in enumerate(new.axes)]
    traces = [math.prod(axis.factor.trace for axis in piece) for piece in new.pieces if piece]
    weight_norm = None
    weight_change = None
    if new.weight:
        weight_norm = math.nan if new.weight.bad.nans else new.weight.frobenius
        if old and old.weight:
            weight_change = change(new.weight, old.weight)
    trace = sum(traces) if traces else None
    return Point(at, step, new.layer, axes, trace, weight_norm, weight_change)


def _motion(new: AxisStats, old: AxisStats | None) -> Motion:
    factor = new.factor
    on_diagonal = 0.0 if factor.diagonal is None else frobenius(factor.diagonal)
    motion = Motion(
        trace=math.nan if factor.bad.total else factor.trace,
        norm=factor.frobenius,
        width=new.width,
        eps=new.eps,
        of_gradients=new.of_gradients,
        diagonal=ratio(on_diagonal, factor.frobenius) > DIAGONAL,
        untouched=new.untouched,
    )
    if old is None or factor.bad.total:
        return motion
    derived_same = None
    if new.derived and old.derived:
        derived_same = new.derived.digest == old.derived.digest
    return motion._replace(
        change=change(factor, old.factor),
        same=factor.digest == old.factor.digest and factor.frobenius == old.factor.frobenius,
        derived_same=derived_same,
    )
