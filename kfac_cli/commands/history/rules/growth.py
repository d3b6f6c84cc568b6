"""The rule `blow-up`: growth far beyond anything in the run's own past.

A size is held against the largest that it has had, so one that dips and returns has not grown.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from kfac_cli.commands.history.run import Point, Run, Track
from kfac_cli.commands.history.signs import Sign, changed_settings, times
from kfac_cli.text import some


class Kind(NamedTuple):
    """What a healthy size may do. Growth past `far` times the usual is a blow-up."""

    # From zero, a weight grows as t^2 under a linear warm-up. A factor is made of squares of what
    # such weights pass on.
    power: int
    least: float  # the growth in an interval that is usual, whatever the past shows
    far: float
    first: float  # in place of `far` in its first interval, which has no past


MATRIX = Kind(2, 1.0, 2.5, 6)
# A bias starts at zero and has few entries, so its norm wanders.
VECTOR = Kind(2, 2.0, 5, 100)
# One batch with gradients 20 times the usual makes an average of 20 steps jump so much.
FACTOR = Kind(4, 2.0, 10, 100)
# Beside weights that are all calm, gradients must do this much more to be a fault.
CALM = 5
# A span from step 0 has no ratio, so it counts as this one.
WIDEST = 10


class Rise(NamedTuple):
    """One size in one interval."""

    track: Track
    old: Point
    new: Point
    growth: float  # over the largest that it had been
    past: float | None  # the most in any interval after its first
    usual: float
    limit: float
    later: tuple[float, ...]  # its values from here on, over that largest

    @property
    def excess(self) -> float:
        """1 at the limit, and 0 at no growth."""
        return math.log(self.growth) / math.log(self.limit) if self.growth > 1 else 0.0

    @property
    def lasting(self) -> list[int]:
        """Its checkpoint, and those after it at which the size is still past the limit."""
        high = takewhile(lambda size: size > self.limit, self.later[1:])
        places = [point.at for point in self.track.points if point.at >= self.new.at]
        return places[: 1 + len([*high])]

    @property
    def unusual(self) -> bool:
        """No fault by itself, but beside one it tells where and when that began."""
        return self.past is not None and self.growth > max(
            1.25, self.past**3, math.sqrt(self.usual)
        )


def _rises(
    track: Track, sizes: list[float | None], kind: Kind, restarts: set[int]
) -> Iterator[Rise]:
    peak, origin, growths, since = 0.0, 0, list[tuple[float, int]](), 0
    for i, (new, size) in enumerate(zip(track.points, sizes, strict=True)):
        old = track.points[i - 1]
        if size is None or not math.isfinite(size):
            continue
        if not peak or new.at != old.at + 1 or (new.at in restarts and kind is FACTOR):
            # It starts here: at the run's start, or after it was absent, zero or lost.
            origin = old.step if i else new.step if new.at else 0
            peak, growths, since = size, [], i
            continue
        span, growth = new.step - old.step, size / peak
        if kind is FACTOR and new.schedule.from_identity and growth < 1 and since == i - 1:
            peak, since = size, i  # the identity that its average began with is still fading
        stretch = min(WIDEST, (new.step - origin) / max(old.step - origin, 1e-9))
        # A longer interval may hold as much growth as several of the earlier ones.
        past = max((g ** min(max(1, span / s), 8) for g, s in growths[1:]), default=None)
        usual = max(kind.least, stretch**kind.power, past or 1)
        limit = usual * (kind.far if growths else kind.first)
        if past is not None and kind is MATRIX:
            limit = min(limit, max(2, usual**6))  # weights that had settled need not go so far
        later = tuple(x / peak for x in sizes[i:] if x is not None) if growth > limit else ()
        yield Rise(track, old, new, growth, past, usual, limit, later)
        if growth <= limit or kind is not FACTOR or not _subsides(later):
            peak = max(peak, size)
        if growth <= limit:
            # The first interval, and the steepest since.
            rivals = [*growths[1:], (max(growth, 1), span)]
            growths = [*growths[:1], max(rivals, key=lambda x: math.log(x[0]) / x[1])]


def _subsides(later: tuple[float, ...]) -> bool:
    return later[-1] < later[0] / 2 and all(map(math.isfinite, later))


class Growth:
    """Every rise of a run's weights and factors, by checkpoint."""

    def __init__(self, run: Run, restarts: set[int]) -> None:
        self.weights, self.factors = (
            defaultdict[int, list[Rise]](list),
            defaultdict[int, list[Rise]](list),
        )
        self.restarts = restarts
        for track in run.tracks.values():
            norms = [point.weight_norm for point in track.points]
            for rise in _rises(track, norms, MATRIX if track.matrix else VECTOR, restarts):
                self.weights[rise.new.at].append(rise)
            # Of a parameter in many pieces, one may wake while the whole does nothing odd.
            traces = [_traces(point) for point in track.points]
            for sizes in zip(*traces, strict=True):
                for rise in _rises(track, [*sizes], FACTOR, restarts):
                    self.factors[rise.new.at].append(rise)

    def scores(self) -> dict[tuple[Track, int], float]:
        """How far each layer went towards its limit, at each checkpoint."""
        found = defaultdict[tuple[Track, int], float](float)
        for rise in (
            x
            for by_place in (self.weights, self.factors)
            for rises in by_place.values()
            for x in rises
        ):
            found[rise.track, rise.new.at] = max(found[rise.track, rise.new.at], rise.excess)
        return found

    def began_after(self, at: int, track: Track | None) -> int:
        """The last checkpoint before `at` at which `track`, or else every layer, was as usual."""

        def odd(place: int) -> bool:
            weights = [
                x for x in self.weights[place] if x.track.matrix and track in (None, x.track)
            ]
            driven = self._driven(place, 1.05 if track else 1.5)
            return any(x.unusual for x in weights) or bool(
                driven and track in (None, *(x.track for x in driven))
            )

        while at > 1 and at - 1 not in self.restarts and odd(at - 1):
            at -= 1
        return at - 1

    def _driven(self, at: int, margin: float = 1.5) -> list[Rise]:
        """The layers whose learning rate rose far more than the others', or than it had before."""
        rises = [x for x in self.weights[at] or self.factors[at] if x.old.settings.get("lr")]
        gains = [x.new.settings.get("lr", 0) / x.old.settings["lr"] for x in rises]
        # A warm-up raises all of them, and no faster than the step.
        common = min(gains, default=1.0)
        return [
            x
            for x, gain in zip(rises, gains, strict=True)
            if gain > margin * max(1, min(common, x.new.step / max(x.old.step, 1e-9)))
        ]

    def signs(self) -> Iterator[Sign]:
        """One for each episode: a stretch of checkpoints that all show such growth."""
        episodes: list[list[tuple[int, list[Rise], list[Rise]]]] = []
        for at in sorted({*self.weights, *self.factors} - self.restarts):
            weights = [x for x in self.weights[at] if x.excess > 1]
            calm = (
                self.weights[at]
                and not self._driven(at)
                and not any(x.unusual and x.track.matrix for x in self.weights[at])
            )
            factors = [
                x
                for x in self.factors[at]
                if x.growth > x.limit * (CALM if calm and not weights else 1)
            ]
            if weights or factors:
                if not episodes or episodes[-1][-1][0] != at - 1:
                    episodes.append([])
                episodes[-1].append((at, weights, factors))
        return (self._sign(episode) for episode in episodes)

    def _sign(self, episode: list[tuple[int, list[Rise], list[Rise]]]) -> Sign:
        at, weights, factors = episode[0]
        matrices = [x for x in self.weights[at] if x.track.matrix]
        driven = {x.track for x in self._driven(at)}
        # The culprit's neighbours get the large inputs and gradients, so factors name the victims.
        suspects = (
            [x for x in matrices if x.excess > 1] or [x for x in matrices if x.unusual] or weights
        )
        alone = 0 < len(driven) < len({x.track for x in self.weights[at] + self.factors[at]})
        if suspects:
            lead = max(
                suspects, key=lambda x: (alone and x.track in driven, x.growth / (x.past or 1))
            )
            evidence, doubt = f"its weight grew {_told(lead)}", ""
        else:
            pool = [x for x in self.factors[at] if alone and x.track in driven] or factors
            lead = max(pool, key=lambda x: (x.track.matrix, x.excess))
            worst = max(factors, key=lambda x: x.excess)
            whose = "its factors" if lead in factors else f"the factors of {worst.track.title}"
            evidence = f"{whose} grew {_told(lead if lead in factors else worst)}"
            why = "No weight grew with them" if matrices else "There is no model in the checkpoint"
            doubt = f" {why}, so the layer is less sure: a neighbour's factors can grow first."
        everything = [x for _, *both in episode for rises in both for x in rises]
        others = dict.fromkeys(
            x.track.title for x in everything if x.track is not lead.track and x.track.matrix
        )
        advice = (
            changed_settings(lead.old, lead.new)
            + f" {some(others, 3)} followed." * bool(others)
            + doubt
        )
        grown = [x for _, rises, _ in episode for x in rises]
        recovered = all(x.later[-1] <= x.limit**0.5 for x in grown) and all(
            # A long average takes its time, so beside calm weights it need only be on its way down.
            (_subsides(x.later) and bool(matrices)) or x.later[-1] <= x.limit**0.5
            for x in factors
        )
        if recovered:
            advice += " The run recovered from this spike."
        else:
            advice += (
                " Go back to the last good checkpoint, with a lower learning rate or more damping."
            )
        marks = tuple(dict.fromkeys((x.track, at) for x in everything for at in x.lasting))
        after, order = self.began_after(at, lead.track), (1 if suspects else 3,)
        return Sign(
            "blow-up",
            "warning" if recovered else "error",
            at,
            after,
            lead.track,
            evidence,
            advice.strip(),
            order,
            marks,
        )


def _traces(point: Point) -> list[float]:
    """Of the factors of inputs, and of those of gradients."""
    kinds = dict.fromkeys(axis.of_gradients for axis in point.axes)
    return [sum(axis.trace for axis in point.axes if axis.of_gradients is kind) for kind in kinds]


def _told(rise: Rise) -> str:
    before = f"; before that, at most {times(rise.past)} an interval" if rise.past else ""
    return f"{times(rise.growth)} since step {rise.old.step}{before}"
