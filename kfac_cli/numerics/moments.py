"""One pass over an optimiser's moments, and the bound that their decays put on them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Box, LazyArray, boxes
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.stats import ArrayStats

# Of each block, this many entries stand for the rest where only a share is wanted.
SAMPLED = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class MomentStats(ArrayStats):
    """An array's stats with its range. Where it holds NaN or Inf, only `bad` means anything."""

    low: float
    high: float
    total: float  # the sum of its entries. It is taken only where none is negative

    @property
    def peak(self) -> float:
        """Its largest magnitude."""
        return max(-self.low, self.high)


class _Tally:
    """The MomentStats of the blocks so far."""

    def __init__(self, array: LazyArray) -> None:
        self.array = array
        self.bad = BadValues()
        self.low = math.inf
        self.high = -math.inf
        self.norm = 0.0
        self.total = 0.0

    def add(self, block: Array, box: Box) -> Array:
        """Take in the `block` at `box`, and return it flat, in float32 or float64."""
        flat = block.ravel()
        if flat.dtype not in (np.float32, np.float64):
            flat = flat.astype(np.float32)
        low = float(flat.min())
        high = float(flat.max())
        if not math.isfinite(low) or not math.isfinite(high):
            self.bad.add(block, box)
            return flat
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        peak = max(-low, high)
        # float32's squares and sums leave its range long before its values do.
        in_range = 1e-12 < peak < 1e12
        self.norm = math.hypot(self.norm, math.sqrt(flat @ flat) if in_range else frobenius(flat))
        if low >= 0:
            self.total += float(flat.sum(dtype=None if in_range else np.float64))
        return flat

    def stats(self) -> MomentStats:
        return MomentStats(
            shape=self.array.shape,
            dtype=self.array.dtype,
            bad=self.bad,
            frobenius=self.norm,
            low=self.low,
            high=self.high,
            total=self.total,
        )


@np.errstate(all="ignore")
def moment_stats(array: LazyArray) -> MomentStats:
    """Return the stats of `array`, which has entries, from one pass."""
    tally = _Tally(array)
    for box, block in array.scan(boxes(array)):
        tally.add(block, box)
    return tally.stats()


class Excess(NamedTuple):
    """The entries in which a first moment m is beyond what its second moment v allows."""

    entries: int = 0
    first: float = 0.0  # m and v in the worst of them
    second: float = 0.0


class MomentPair(NamedTuple):
    """What one pass over a first moment m and a second moment v of one shape gives."""

    first: MomentStats
    second: MomentStats
    excess: Excess
    # Of the entries that had a gradient lately, the share whose v is under a given level.
    share_under: float


@np.errstate(all="ignore")
def moment_pair(
    first: LazyArray,
    second: LazyArray,
    limit: float | None,
    floor: float,
    level: float = 0.0,
    is_root: bool = False,
) -> MomentPair:
    """Read m and v side by side.

    With a `limit`, an entry is in excess if m^2 > limit * (v + floor). `level` is for
    `share_under`. With `is_root`, `second` holds the root of v, and its stats are of that root.
    """
    tallies = _Tally(first), _Tally(second)
    excess = Excess()
    active = 0
    under = 0
    cuts = list(boxes(first, second))
    for (box, of_first), (_, of_second) in zip(first.scan(cuts), second.scan(cuts), strict=True):
        m = tallies[0].add(of_first, box)
        v = tallies[1].add(of_second, box)
        if is_root:
            v = v * v
        if limit is not None:
            excess = _with_excess(excess, m, v, limit, floor)
        # An odd stride does not fall into step with a width that is a power of two.
        stride = (len(m) // SAMPLED) | 1
        counts = count_under(m[::stride], v[::stride], level)
        under += counts[0]
        active += counts[1]
    return MomentPair(tallies[0].stats(), tallies[1].stats(), excess, under / max(active, 1))


@np.errstate(all="ignore")
def count_under(m: Array, v: Array, level: float) -> tuple[int, int]:
    """Return how many entries that had a gradient lately have v under `level`, and of how many."""
    m = m.astype(np.float64)
    v = v.astype(np.float64)
    # m decays faster than v, so where it is under a hundredth of v's root nothing came lately.
    is_active = (m * m > 1e-4 * v) & (v > 0)
    return int((is_active & (v < level)).sum()), int(is_active.sum())


def _with_excess(earlier: Excess, m: Array, v: Array, limit: float, floor: float) -> Excess:
    """Return `earlier` with the entries of one more block."""
    needed = m * m
    needed *= 1 / limit
    needed -= v
    if not needed.max() > floor:
        return earlier
    places = np.flatnonzero(needed > floor)
    firsts = np.append(m[places].astype(np.float64), earlier.first)
    seconds = np.append(v[places].astype(np.float64), earlier.second)
    worst = np.argmax(firsts**2 / (np.abs(seconds) + floor))
    return Excess(earlier.entries + len(places), float(firsts[worst]), float(seconds[worst]))


@np.errstate(all="ignore")
def master_error(master: LazyArray, weight: LazyArray) -> tuple[MomentStats, MomentStats, float]:
    """Return the stats of a master copy and of its weight, and the norm of their difference."""
    tallies = _Tally(master), _Tally(weight)
    distance = 0.0
    cuts = list(boxes(master, weight))
    for (box, wide), (_, narrow) in zip(master.scan(cuts), weight.scan(cuts), strict=True):
        difference = tallies[0].add(wide, box) - tallies[1].add(narrow, box)
        distance = math.hypot(distance, frobenius(difference))
    return tallies[0].stats(), tallies[1].stats(), distance


def runner_up(array: LazyArray, peak: float, gap: float) -> float | None:
    """Return the size of the rest, if a few entries stand `gap` times above it, and else None.

    `peak` is the largest magnitude. A few are one, or one in a thousand.
    """
    above = 0
    rest = 0.0
    for box in boxes(array):
        sizes = np.abs(array.read(box).astype(np.float64))
        is_above = sizes > peak / gap
        above += int(is_above.sum())
        rest = max(rest, float(sizes.max(initial=0.0, where=~is_above)))
    return rest if above == 1 or above <= array.size // 1000 else None


def moment_bound(beta1: float, beta2: float, steps: int | None) -> float:
    """Return the B for which m^2 <= B v after `steps` steps, or after any number for None.

    With q = beta1^2 / beta2, Cauchy-Schwarz gives

        B = (1 - beta1)^2 (1 - q^t) / ((1 - beta2) (1 - q)).

    That is 52.86 at most for (0.9, 0.999). A beta2 of 1 stands for a plain sum of squares.
    """
    q = beta1**2 / beta2
    if q >= 1 and steps is None:
        return math.inf
    if steps is None:
        terms = 1 / (1 - q)
    elif q == 1:
        terms = steps
    else:
        terms = math.expm1(min(steps * math.log(q), 700)) / (q - 1) if q else 1.0
    weight = 1 - beta2 if beta2 < 1 else 1.0
    return (1 - beta1) ** 2 * max(terms, 1.0) / weight


def peak_bound(beta1: float, beta2: float) -> float:
    """Return the C for which |m| <= C u, where u <- max(beta2 u, |g|) is Adamax's maximum.

    The gradient of k steps ago is at most u / beta2^k, and m has (1 - beta1) beta1^k of it. So

        C = (1 - beta1) / (1 - beta1 / beta2).

    That is 1.009 for (0.9, 0.999). The sum has no limit unless beta1 < beta2.
    """
    return (1 - beta1) / (1 - beta1 / beta2) if beta1 < beta2 else math.inf
