"""Finds where a series of losses is far above its own past, and where that rise began.

A loss is far above the best level `b` of its past when both of these hold:

- Size: `loss - b > max(0.15 b, 0.1, min(progress / 3, max(b, 1)))`, with `progress = start - b`.
- Noise: `log(loss / b)` is at least six standard deviations of the past's own scatter.

NaN and Inf are above everything. The series must have no negative values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kfac_cli.model.arrays import Array

# A run that diverges falls back to guessing by frequency, which undoes about half of its progress.
# Harder data undoes a few hundredths.
SHARE_OF_PROGRESS = 1 / 3
# A start can be arbitrarily bad, so a loss that doubles and gains this much is far in any case.
# For a cross-entropy it is a factor of e in perplexity.
ONE_NAT = 1.0
# A loss wanders by a few hundredths with its data and its rate. A rise must be three times that.
WANDER = 0.05
LEAST_SHARE = 3 * WANDER
# Near zero ratios mean nothing: 0.001 and 0.05 both say that nearly every example is right.
LEAST_RISE = 0.1
NEAR_ZERO = 0.01  # added before a logarithm is taken
# Normal noise passes six deviations once in 1e9 values. An estimate from one difference can be far
# too small, so it needs 16, which falls with the root of the number of differences.
DEVIATIONS = 6.0
DEVIATIONS_FROM_ONE = 16.0
RECENT = 50  # the values that the noise is estimated from
LATEST = 20
SHORT = 10  # with fewer, that estimate is uncertain by half or more
LASTING = 3  # so many values in a row are no single hard batch, nor two by chance
# The median of |x[i-1] - 2 x[i] + x[i+1]|, for normal noise of deviation 1.
MEDIAN_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)
# Guessing among a million classes costs 14 nats. A loss over that, which is also ten times its
# highest so far, needs no estimate of noise.
WORSE_THAN_GUESSING = 14.0
GROSS = 10.0
# The length of a past, and how many neighbours then make a level. One lucky batch is no level.
LEVEL_WIDTHS = {1: 1, 4: 3, 18: 9}
# A noisy series is also judged by the medians of 4, 16, ... values, while there are this many.
COARSENING = 4
LEAST_BLOCKS = 8


class Excursion(NamedTuple):
    """A stretch in which the loss is far above its past. The integers are places in the series."""

    before: int  # the last value from before the rise began, or -1
    first: int  # the first that is far above
    end: int | None  # the first that is back, or None if none is
    best: float  # the lowest level before it, or Inf if there is none
    start: float  # the loss at the start of the series


def excursions(losses: Sequence[float]) -> list[Excursion]:
    """Return the excursions of `losses` in order. Only the last can be without an end."""
    values = np.array(losses, dtype=float)
    values[~np.isfinite(values)] = math.inf
    found = list(_scan(values, values))
    spikes = [spike for spike in found if _is_spike(values, spike)]
    lasting = [rise for rise in found if rise.end is None]
    lasting += _lasting_under_noise(values)
    if not lasting:
        return spikes
    earliest = min(lasting, key=lambda rise: rise.before)
    return [*(spike for spike in spikes if spike.first <= earliest.before), earliest]


def is_back(losses: Sequence[float], count: int) -> bool:
    """Return whether `losses` end no higher than the first `count` did, but for their noise."""
    values = np.array(losses, dtype=float)
    values[~np.isfinite(values)] = math.inf
    past, later = values[:count], values[count:]
    then = float(np.median(past[-_level_width(len(past)) :]))
    now = float(np.median(later[-_level_width(len(later)) :]))
    return math.isfinite(later[-1]) and now <= _ceiling(then, past, WANDER)


def is_gross(loss: float, past: Sequence[float] | Array) -> bool:
    """Return whether `loss` is so far above all of `past` that nothing healthy explains it."""
    return loss > WORSE_THAN_GUESSING and loss > GROSS * float(np.max(past))


def least_rise(best: float, start: float) -> float:
    """Return the size that a rise from `best` must pass, in a series that began at `start`."""
    given_back = min(SHARE_OF_PROGRESS * (start - best), max(best, ONE_NAT))
    return max(LEAST_SHARE * best, LEAST_RISE, given_back)


def _is_spike(values: Array, rise: Excursion) -> bool:
    """Return whether `rise` came back, and stands out from the noise that came after it too.

    An untrained model finds all batches alike, so the noise grows as it learns.
    """
    if rise.end is None:
        return False
    peak = float(values[rise.first : rise.end].max())
    later = values[rise.end :][:RECENT]
    if len(later) < SHORT or math.isinf(peak) or is_gross(peak, values[: rise.first]):
        return True
    return _is_beyond_noise(peak, rise.best, [later])


def _scan(values: Array, raw: Array) -> Iterator[Excursion]:
    """Yield the excursions of `values`, which are `raw` or the medians of its blocks."""
    bests = _best_levels(values)
    start = _start(raw)
    place = 0
    while place < len(values):
        best = bests[place]
        if not _is_far(values, place, best, start):
            place += 1
            continue
        back = np.flatnonzero(values[place:] < _way_back(best, start))
        end = place + int(back[0]) if back.size else None
        if (
            end is None
            and place < SHORT
            and not _is_confirmed(values[:place], values[place:], best)
        ):
            place += 1
            continue
        yield Excursion(_last_before_rise(values[:place], best), place, end, best, start)
        if end is None:
            return
        place = end


def _lasting_under_noise(values: Array) -> Iterator[Excursion]:
    """Yield each rise without an end that shows in the medians of blocks of `values`."""
    width = COARSENING
    while len(values) >= LEAST_BLOCKS * width:
        left_over = len(values) % width
        medians = np.median(values[left_over:].reshape(-1, width), axis=1)
        latest = np.median(values[-width // COARSENING :])
        for rise in _scan(medians, values):
            if rise.end is None and latest >= _way_back(rise.best, rise.start):
                block = left_over + rise.first * width
                before = _last_before_rise(values[: block + width - 1], rise.best)
                risen = max(block, before + 1)
                first = risen + int(np.argmax(values[risen:] >= medians[rise.first]))
                yield rise._replace(before=before, first=first)
        width *= COARSENING


def _is_far(values: Array, place: int, best: float, start: float) -> bool:
    """Return whether the value at `place` is far above the level `best` of those before it."""
    loss = values[place]
    if math.isinf(loss):
        return True
    if math.isinf(best) or loss - best <= least_rise(best, start):
        return False
    recent = values[:place][-RECENT:]
    later = values[place : place + SHORT]
    if is_gross(loss, recent):
        return True
    # Near zero the loss comes in bursts, from the few examples that are still wrong.
    if best < LEAST_RISE and loss < ONE_NAT and not _lasts(later, _way_back(best, start)):
        return False
    # The noise grows as a model learns, so the latest values must bear it out by themselves.
    if all(_is_beyond_noise(loss, best, [past]) for past in (recent, recent[-LATEST:])):
        return True
    # A short past says little of the noise, and what comes after the rise says more.
    if len(recent) >= SHORT or not _lasts(later, _way_back(best, start)):
        return False
    return _is_beyond_noise(float(np.median(later)), best, [recent, later])


def _is_confirmed(past: Array, later: Array, best: float) -> bool:
    """Return whether the `later` values bear out a rise from a short `past`.

    A few values can agree by chance, and so make the next one look far above them.
    """
    if np.isinf(later).any() or is_gross(later[-1], past):
        return True
    lowest = float(later[-SHORT:].min())
    # Noise about a level seldom falls at every step, as a loss that is learning does.
    was_falling = bool(np.all(np.diff(past) < 0))
    if (was_falling or lowest > 2 * past.max()) and _is_beyond_noise(lowest, best, [past]):
        return True
    if len(past) + len(later) <= SHORT // 2:
        return False
    return _is_beyond_noise(float(np.median(later[-SHORT:])), best, [past, later[:RECENT]])


def _lasts(values: Array, level: float) -> bool:
    """Return whether `values` start with several in a row that are above `level`."""
    return len(values) >= LASTING and bool(np.all(values[:LASTING] >= level))


def _is_beyond_noise(loss: float, best: float, stretches: Sequence[Array]) -> bool:
    """Return whether `loss` is further above `best` than the noise in `stretches` can take it."""
    differences = sum(max(len(stretch) - 2, 0) for stretch in stretches)
    deviations = max(DEVIATIONS, DEVIATIONS_FROM_ONE / math.sqrt(max(differences, 1)))
    return math.log((loss + NEAR_ZERO) / (best + NEAR_ZERO)) > deviations * _noise(*stretches)


def _way_back(best: float, start: float) -> float:
    """Return the loss under which a rise has come back: half of the way to being far above."""
    if math.isinf(best):
        return math.inf
    return best + least_rise(best, start) / 2


def _start(values: Array) -> float:
    """Return the first finite value, or in a long series the highest of the first few."""
    finite = values[np.isfinite(values)]
    return float(finite[: 1 + len(finite) // RECENT][:3].max(initial=0.0))


def _level_width(length: int) -> int:
    return max(width for least, width in LEVEL_WIDTHS.items() if length >= least)


def _running_medians(values: Array, width: int) -> Array:
    """Return the median of each `width` neighbours, at the place of the first of them."""
    medians: Array = np.median(sliding_window_view(values, width), axis=1)
    return medians


def _best_levels(values: Array) -> list[float]:
    """Return for each place the lowest running median of the values before it, or Inf."""
    bests = np.full(len(values) + 1, math.inf)
    for least, width in LEVEL_WIDTHS.items():
        if len(values) >= least:
            medians = _running_medians(values, width)
            bests[least:] = np.minimum.accumulate(medians)[least - width :]
    return [float(best) for best in bests]


def _noise(*stretches: Array) -> float:
    """Return the deviation of the logarithm of values about their trend, or Inf if it is unknown.

    Second differences take the trend out, so a slow rise does not come to count as noise.
    """
    logarithms = [np.log(values[np.isfinite(values)] + NEAR_ZERO) for values in stretches]
    second = np.concatenate([np.diff(values, 2) for values in logarithms])
    if second.size >= SHORT:
        return float(np.median(np.abs(second))) / MEDIAN_SECOND_DIFFERENCE
    # The median of a few is too often far too small.
    if second.size:
        return math.sqrt(float(np.mean(second**2)) / 6)
    first = np.diff(logarithms[0])
    return abs(float(first[0])) / math.sqrt(2) if first.size else math.inf


def _ceiling(level: float, past: Array, share: float) -> float:
    """Return the most that still counts as `level`: `share` more, or one deviation of `past`."""
    noise = _noise(past[-RECENT:]) if len(past) > 2 else 0.0
    scatter = math.expm1(noise) if math.isfinite(noise) else 0.0
    return level + max(share, scatter) * (level + NEAR_ZERO)


def _usual_high(past: Array) -> float:
    """Return the upper quartile of the stretch in which a long `past` is lowest, or else 0.

    The best level of a noisy series is a lucky one, which most sound values are above.
    """
    if len(past) < RECENT:
        return 0.0
    width = min(RECENT, len(past) // 5)
    stretches = past[len(past) % width :].reshape(-1, width)
    return float(np.quantile(stretches, 0.75, axis=1, method="higher").min())


def _last_before_rise(past: Array, best: float) -> int:
    """Return the place of the last value of `past` that is no part of the rise after it, or -1.

    It is the split that leaves the most values at the level `best` before it, and the most above
    that level after it: the change point of a cumulative sum of signs.
    """
    if math.isinf(best):
        return -1
    width = _level_width(len(past))
    # Among a few values, a median would lift the foot of the rise, and date it too late.
    if len(past) < SHORT:
        best = float(past.min())
        width = 1
    is_above = past > max(_ceiling(best, past, WANDER / 2), _usual_high(past))
    reached = int(np.argmin(_running_medians(past, width)))
    # Up to half of a sound stretch can be above a lucky level, so a rise must have two thirds.
    sums = np.cumsum(np.where(is_above[reached:], 1, -2))
    before = reached + int(np.flatnonzero(sums == sums.min())[-1])
    # A loss that had settled at a higher level, as on new data, began its rise from there.
    stretch = past[before + 1 :]
    third = len(stretch) // 3
    if third >= 3:
        settled = float(np.median(stretch[:third]))
        is_level = np.median(stretch[-third:]) <= _ceiling(settled, past, 0.0)
        if is_level and settled < best + max(LEAST_SHARE * best, LEAST_RISE):
            return before + 1 + _last_before_rise(stretch, settled)
    return before
