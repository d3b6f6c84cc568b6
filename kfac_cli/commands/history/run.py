"""Each layer's track through a run. Only the last checkpoints' sketches are held meanwhile."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.numerics.fingerprint import Fingerprint, change
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.norms import frobenius, ratio


class FactorStats(NamedTuple):
    """A factor, with the basis or root that is derived from it."""

    factor: Fingerprint
    width: int
    eps: float  # of the coarser of their types
    of_gradients: bool  # as all are but K-FAC's A
    derived: Fingerprint | None = None
    untouched: bool = False  # the derived array may still be as the optimiser set it up


class State(NamedTuple):
    """A layer in one checkpoint. A weight that no curvature is known for is one too."""

    name: str
    layer: str | None
    pieces: tuple[tuple[FactorStats, ...], ...] = ()  # the blocks that an optimiser has cut it into
    weight: Fingerprint | None = None
    matrix: bool = True  # and not a bias or the like
    schedule: RefreshSchedule = RefreshSchedule()
    settings: Mapping[str, float] = {}
    listed: bool = True  # it has curvature, and so a row
    arrays: Sequence[str] = ()  # the names of its weight, factors and derived arrays


class CheckpointStats(NamedTuple):
    """A checkpoint as it comes from a worker."""

    states: list[State]
    bad: list[tuple[str, str | None, str, BadValues]]  # each array's name, layer and type
    libraries: tuple[str, ...]


class Motion(NamedTuple):
    """An axis against the checkpoint before."""

    trace: float
    norm: float
    width: int
    eps: float
    of_gradients: bool
    diagonal: bool  # it has nothing to speak of off its diagonal
    untouched: bool
    change: float | None = None
    same: bool = False
    derived_same: bool | None = None


class Point(NamedTuple):
    """A layer at the checkpoint whose place in the run is `at`."""

    at: int
    step: int
    axes: tuple[Motion, ...]
    trace: float | None
    weight_norm: float | None
    weight_change: float | None
    schedule: RefreshSchedule
    settings: Mapping[str, float]

    @property
    def change(self) -> float | None:
        return max((x.change for x in self.axes if x.change is not None), default=None)


@dataclass(eq=False)
class Track:
    name: str
    layer: str | None
    matrix: bool
    listed: bool
    arrays: Sequence[str]
    points: list[Point] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.layer or self.name


@dataclass
class Checkpoint:
    source: str
    step: int
    libraries: tuple[str, ...]
    bad: list[tuple[str, str | None, str, BadValues]]
    # The median change of its weights, or else of its factors, from one and two checkpoints back.
    distances: tuple[float | None, float | None] = None, None
    by_weights: bool = False
    shared: float = 1.0  # the share of its layers, or of the last checkpoint's, that both have


class Run:
    def __init__(self) -> None:
        self.checkpoints, self.tracks = list[Checkpoint](), dict[tuple[object, ...], Track]()
        self.recent: list[dict[tuple[object, ...], State]] = []

    def repeats(self, reading: CheckpointStats) -> bool:
        """Is it a copy of the last checkpoint?"""
        return [*map(_digests, reading.states)] == [*map(_digests, self.recent[-1].values())]

    def add(self, source: str, step: int, reading: CheckpointStats) -> None:
        states: dict[tuple[object, ...], State] = {}
        for state in reading.states:
            # Positions shift when parameters come and go, so the model's name counts first.
            key = state.layer or state.name, *(x.width for piece in state.pieces for x in piece)
            states[(*key, state.name) if key in states else key] = state
        before = self.recent[-1] if self.recent else {}
        for key, state in states.items():
            track = self.tracks.setdefault(
                key, Track(state.name, state.layer, state.matrix, state.listed, state.arrays)
            )
            track.points.append(_point(len(self.checkpoints), step, state, before.get(key)))
        checkpoint = Checkpoint(source, step, reading.libraries, reading.bad)
        if before:
            checkpoint.by_weights = any(x.weight and x.matrix for x in states.values())
            near, far = (
                _distance(states, old, checkpoint.by_weights) for old in (before, self.recent[0])
            )
            checkpoint.distances = near, far if self.recent[1:] else None
            checkpoint.shared = len(states.keys() & before.keys()) / min(len(states), len(before))
        self.checkpoints.append(checkpoint)
        self.recent = [*self.recent[-1:], states]


def _axes(state: State) -> list[FactorStats]:
    return [axis for piece in state.pieces for axis in piece]


def _digests(state: State) -> list[int]:
    return [x.digest for x in (state.weight, *(axis.factor for axis in _axes(state))) if x]


def _point(index: int, step: int, state: State, old: State | None) -> Point:
    earlier: list[FactorStats | None] = [*_axes(old)] if old else [None] * len(_axes(state))
    axes = tuple(map(_motion, _axes(state), earlier))
    traces = [math.prod(axis.factor.trace for axis in piece) for piece in state.pieces if piece]
    weight = state.weight
    moved = change(weight, old.weight) if weight and old and old.weight else None
    norm = None
    if weight:
        norm = math.nan if weight.bad.nans else weight.frobenius
    return Point(
        index,
        step,
        axes,
        sum(traces) if traces else None,
        norm,
        moved,
        state.schedule,
        state.settings,
    )


def _motion(new: FactorStats, old: FactorStats | None) -> Motion:
    factor = new.factor
    along = (
        ratio(frobenius(factor.diagonal), factor.frobenius) if factor.diagonal is not None else 0.0
    )
    trace = math.nan if factor.bad.total else factor.trace
    motion = Motion(
        trace, factor.frobenius, new.width, new.eps, new.of_gradients, along > 0.9999, new.untouched
    )
    if not old or factor.bad.total:
        return motion
    kept = new.derived.digest == old.derived.digest if new.derived and old.derived else None
    same = (factor.digest, factor.frobenius) == (old.factor.digest, old.factor.frobenius)
    return motion._replace(change=change(factor, old.factor), same=same, derived_same=kept)


def _distance(
    states: dict[tuple[object, ...], State], old: dict[tuple[object, ...], State], by_weights: bool
) -> float | None:
    found = []
    for new, then in ((state, old[key]) for key, state in states.items() if key in old):
        if not by_weights:
            found += [
                change(x.factor, y.factor) for x, y in zip(_axes(new), _axes(then), strict=True)
            ]
        elif new.weight and then.weight and new.matrix:
            found.append(change(new.weight, then.weight))
    moved = sorted(filter(None, found))
    return moved[len(moved) // 2] if moved else None
