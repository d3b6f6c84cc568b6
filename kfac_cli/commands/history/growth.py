"""How much each weight and factor grew in each interval, and how much it might have.

A size is held against the largest that it has had, so one that dips and returns has not grown.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Point, Track


class Kind(NamedTuple):
    """What a healthy size may do. Growth past `far` times the usual is a blow-up."""

    # From zero, a weight grows as t^2 under a linear warm-up. A factor is made of squares of what
    # such weights pass on.
    power: int
    least: float  # the growth in an interval that is usual, whatever the past shows
    far: float
    first: float  # in place of `far` in its first interval, which has no past


MATRIX = Kind(power=2, least=1.0, far=2.5, first=6)
# A bias starts at zero and has few entries, so its norm wanders.
VECTOR = Kind(power=2, least=2.0, far=5, first=100)
# One batch with gradients 20 times the usual makes an average of 20 steps jump so much.
FACTOR = Kind(power=4, least=2.0, far=10, first=100)
# A span from step 0 has no ratio, so it counts as this one.
WIDEST_STRETCH = 10
# A weight is young while an interval adds this much to its age.
YOUNG = 1.6
# A long interval may hold the growth of this many earlier ones, at most.
MOST_INTERVALS = 8


class Rise(NamedTuple):
    """One size in one interval."""

    track: Track
    old: Point
    new: Point
    growth: float  # over the largest that it had been
    past: float | None  # the most in any interval after its first
    usual: float
    limit: float
    later: tuple[float, ...]  # if it is past the limit: its values from here on, over that largest

    @property
    def excess(self) -> float:
        """How far it went towards its limit, by logarithms: 0 at no growth, and 1 at the limit."""
        return math.log(self.growth) / math.log(self.limit) if self.growth > 1 else 0.0

    @property
    def lasting(self) -> list[int]:
        """Its checkpoint, and those after it at which the size is still past the limit."""
        still_high = list(takewhile(lambda size: size > self.limit, self.later[1:]))
        places = [point.at for point in self.track.points if point.at >= self.new.at]
        return places[: 1 + len(still_high)]

    @property
    def unusual(self) -> bool:
        """Whether it is out of line. That is no fault, but beside one it tells when that began."""
        if self.past is None:
            return False
        return self.growth > max(1.25, self.past**3, math.sqrt(self.usual))

    @property
    def subsides(self) -> bool:
        """Whether a size that passed its limit has since fallen to under half."""
        return self.later[-1] < self.later[0] / 2 and all(map(math.isfinite, self.later))


@dataclass
class _Past:
    """What is remembered of a size since it started."""

    origin: int  # the step at which it was zero
    peak: float
    started: int  # the index of its first point
    has_grown: bool = False  # it has an interval behind it that was within the limit
    steepest: tuple[float, int] | None = None  # the growth and span of the steepest since that one

    def most(self, span: int) -> float | None:
        """Return the most that it has grown since its first interval, over `span` steps."""
        if self.steepest is None:
            return None
        growth, steps = self.steepest
        return float(growth ** min(max(1, span / steps), MOST_INTERVALS))

    def remember(self, growth: float, span: int) -> None:
        """Take in an interval whose growth was within the limit."""
        if self.has_grown:
            rivals = [x for x in (self.steepest, (max(growth, 1), span)) if x]
            self.steepest = max(rivals, key=lambda rival: math.log(rival[0]) / rival[1])
        self.has_grown = True


def _rises(
    track: Track, sizes: Sequence[float | None], kind: Kind, restarts: Container[int]
) -> Iterator[Rise]:
    """Yield a Rise for each interval of `track`. `sizes` has a value for each of its points."""
    past = _Past(origin=0, peak=0.0, started=0)
    for i, (new, size) in enumerate(zip(track.points, sizes, strict=True)):
        if size is None or not math.isfinite(size):
            continue
        old = track.points[i - 1]
        was_lost = kind is FACTOR and new.at in restarts
        if not past.peak or new.at != old.at + 1 or was_lost:
            past = _Past(_origin(track, i), peak=size, started=i)
            continue
        growth = size / past.peak
        is_fading = kind is FACTOR and new.layer.schedule.from_identity and growth < 1
        if is_fading and past.started == i - 1:
            # The identity that its average began with is no peak of its own.
            past.peak = size
            past.started = i
        span = new.step - old.step
        usual, limit = _allowance(kind, past, old.step, new.step)
        later: tuple[float, ...] = ()
        if growth > limit:
            later = tuple(value / past.peak for value in sizes[i:] if value is not None)
        rise = Rise(track, old, new, growth, past.most(span), usual, limit, later)
        yield rise
        if growth <= limit:
            past.remember(growth, span)
        is_spike = growth > limit and kind is FACTOR and rise.subsides
        if not is_spike:
            past.peak = max(past.peak, size)


def _origin(track: Track, index: int) -> int:
    """Return the step from which a size has grown, if it starts at the point `index`."""
    if index > 0:
        return track.points[index - 1].step  # it was absent, zero or lost until then
    first = track.points[0]
    return first.step if first.at > 0 else 0


def _allowance(kind: Kind, past: _Past, start: int, end: int) -> tuple[float, float]:
    """Return the usual growth from step `start` to step `end`, and the limit."""
    stretch = min(WIDEST_STRETCH, (end - past.origin) / max(start - past.origin, 1e-9))
    most = past.most(end - start)
    usual = max(kind.least, stretch**kind.power, most or 1)
    # A run that keeps only its last few checkpoints has no past either, but it is not young.
    is_young = stretch >= YOUNG or kind is not MATRIX
    limit = usual * (kind.first if is_young and not past.has_grown else kind.far)
    if most is not None and kind is MATRIX:
        limit = min(limit, max(2, usual**6))  # weights that had settled need not go so far
    return usual, limit


def _trace(point: Point, of_gradients: bool) -> float | None:
    """Return the summed traces of its factors of gradients, or else of inputs, if it has some."""
    traces = [axis.trace for axis in point.axes if axis.of_gradients is of_gradients]
    return sum(traces) if traces else None


class Growth:
    """Every rise of a run's weights and factors, by the place of the checkpoint that it ends at."""

    def __init__(self, run: Run, restarts: set[int]) -> None:
        self.weights: defaultdict[int, list[Rise]] = defaultdict(list)
        self.factors: defaultdict[int, list[Rise]] = defaultdict(list)
        self.restarts = restarts
        for track in run.tracks:
            norms = [point.weight_norm for point in track.points]
            for rise in _rises(track, norms, MATRIX if track.is_matrix else VECTOR, restarts):
                self.weights[rise.new.at].append(rise)
            # Of a parameter in many pieces, one may wake while the whole does nothing odd.
            for of_gradients in (False, True):
                traces = [_trace(point, of_gradients) for point in track.points]
                for rise in _rises(track, traces, FACTOR, restarts):
                    self.factors[rise.new.at].append(rise)

    def scores(self) -> dict[tuple[Track, int], float]:
        """Return how far each layer went towards its limit, at each checkpoint."""
        scores: defaultdict[tuple[Track, int], float] = defaultdict(float)
        for rises in (*self.weights.values(), *self.factors.values()):
            for rise in rises:
                key = rise.track, rise.new.at
                scores[key] = max(scores[key], rise.excess)
        return scores

    def began_after(self, at: int, track: Track | None) -> int:
        """Return the last place before `at` where `track`, or else every layer, was as usual."""
        place = at - 1
        while place > 0 and place not in self.restarts and self._is_out_of_line(place, track):
            place -= 1
        return place

    def _is_out_of_line(self, at: int, track: Track | None) -> bool:
        """Return whether the weight of `track`, or its learning rate, rose unusually."""
        unusual = [rise for rise in self.weights[at] if rise.track.is_matrix and rise.unusual]
        # Beside a fault in one layer, a smaller rise of its own rate is telling. A rate that rose
        # for all may have done so on the very step of the save, which leaves the weights sound.
        suspects = unusual + self.driven(at, margin=1.05 if track else 1.5, alone=True)
        return any(track is None or rise.track is track for rise in suspects)

    def driven(self, at: int, margin: float = 1.5, alone: bool = False) -> list[Rise]:
        """Return the rises of the layers whose learning rate rose `margin` times too much.

        With `alone`, a rise counts only as far as it is beyond that of the other layers.
        """
        rises = self.weights[at] or self.factors[at]
        rises = [rise for rise in rises if rise.old.layer.settings.get("lr")]
        gains = [x.new.layer.settings.get("lr", 0) / x.old.layer.settings["lr"] for x in rises]
        common = min(gains, default=1.0)
        driven = []
        for rise, gain in zip(rises, gains, strict=True):
            # A warm-up raises all of them, and no faster than the step.
            warm_up = common if alone else min(common, rise.new.step / max(rise.old.step, 1e-9))
            if gain > margin * max(1, warm_up):
                driven.append(rise)
        return driven
