"""A layer's track through a run: a few numbers for each checkpoint."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from kfac_cli.commands.history.stats import AxisStats, LayerStats, StateStats
from kfac_cli.model.arrays import Shape
from kfac_cli.model.experts import expert_family
from kfac_cli.model.layer import Layer
from kfac_cli.numerics.fingerprint import change, share_unchanged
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


class WeightMotion(NamedTuple):
    """A weight at one checkpoint. The last three are against the one before, where it has one."""

    norm: float
    shape: Shape
    dtype: str
    logit_spread: float | None  # if it holds attention's queries
    change: float | None = None  # of its direction, from 0 to 2
    moved: bool | None = None
    unchanged: float | None = None  # the share of its entries that are the same to the bit


class Point(NamedTuple):
    """A layer at the checkpoint whose place in the run is `at`."""

    at: int
    step: int
    layer: Layer  # its schedule and settings as they were then
    axes: Sequence[Motion]
    trace: float | None  # the product of its factors' traces, summed over its pieces
    weight: WeightMotion | None
    state: StateStats | None  # None if its optimiser keeps nothing for it
    # Whether its derived arrays have no factors, and are the multiples of I that they were before.
    still_identity: bool = False

    @property
    def weight_norm(self) -> float | None:
        """The Frobenius norm of its weight, if that is saved."""
        return self.weight.norm if self.weight else None

    @property
    def weight_change(self) -> float | None:
        """How far its weight has turned since the checkpoint before, from 0 to 2."""
        return self.weight.change if self.weight else None

    @property
    def weight_moved(self) -> bool | None:
        """Whether any bit of its weight has changed since then. None where that is unknown."""
        return self.weight.moved if self.weight else None

    @property
    def rate(self) -> float | None:
        """Its learning rate, if that is saved."""
        return self.layer.settings.get("lr")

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

    @property
    def axes(self) -> list[tuple[Motion, Motion]]:
        """Each factor at both checkpoints. There are none unless both have the same factors."""
        if [axis.width for axis in self.old.axes] != [axis.width for axis in self.new.axes]:
            return []
        return list(zip(self.old.axes, self.new.axes, strict=True))


@dataclass(eq=False)
class Track:
    """One layer at every checkpoint that has it."""

    layer: Layer  # as it first appears with a state, or else at all
    is_matrix: bool  # and not a bias or the like
    has_curvature: bool
    has_state: bool  # at some checkpoint
    arrays: Sequence[str]  # the names of its arrays
    points: list[Point] = field(default_factory=list)

    @property
    def title(self) -> str:
        """Its name in the user's model, or else in the checkpoint."""
        return self.layer.model_name or self.layer.name

    @property
    def is_expert(self) -> bool:
        """Whether its name makes it one of a set of experts, which may rightly sit idle."""
        return expert_family(self.title) is not None

    def intervals(self, restarts: Container[int] = ()) -> Iterator[Interval]:
        """Yield its points at neighbouring checkpoints, unless the later is one of `restarts`."""
        for old, new in pairwise(self.points):
            if new.at == old.at + 1 and new.at not in restarts:
                yield Interval(old, new)


def point_of(at: int, step: int, new: LayerStats, old: LayerStats | None) -> Point:
    """Return the point for `new`. `old` is the same layer at the checkpoint before."""
    is_comparable = old is not None and [x.width for x in old.axes] == [x.width for x in new.axes]
    axes = [
        _motion(axis, old.axes[i] if old and is_comparable else None)
        for i, axis in enumerate(new.axes)
    ]
    traces = [math.prod(axis.factor.trace for axis in piece) for piece in new.pieces if piece]
    return Point(
        at=at,
        step=step,
        layer=new.layer,
        axes=axes,
        trace=sum(traces) if traces else None,
        weight=_weight_motion(new, old),
        state=new.state,
        still_identity=new.bare_identity
        and old is not None
        and old.bare_digests == new.bare_digests,
    )


def _weight_motion(new: LayerStats, old: LayerStats | None) -> WeightMotion | None:
    weight = new.weight
    if weight is None:
        return None
    norm = math.nan if weight.bad.nans else weight.frobenius
    motion = WeightMotion(norm, weight.shape, weight.dtype, new.logit_spread)
    if old is None or old.weight is None or old.weight.shape != weight.shape or weight.bad.total:
        return motion
    return motion._replace(
        change=change(weight, old.weight),
        moved=not weight.is_same(old.weight),
        unchanged=share_unchanged(weight, old.weight),
    )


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
        derived_same = new.derived.is_same(old.derived)
    return motion._replace(
        change=change(factor, old.factor),
        same=factor.is_same(old.factor),
        derived_same=derived_same,
    )
