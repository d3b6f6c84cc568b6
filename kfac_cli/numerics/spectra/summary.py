"""Summaries of all the eigenvalues of a factor, or of a layer G (x) A."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import BLOCK, Floats
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.numerics.spectra.damping import KroneckerProduct, Shifts
from kfac_cli.numerics.spectra.features import Inertia
from kfac_cli.numerics.spectra.measurements import Measurements

# Quantiles of each factor that stand in for it when a layer's spectrum is drawn.
SKETCH = 256


class Summary(NamedTuple):
    """A spectrum in a few numbers, each None where it has no meaning. Only `logdet` is damped."""

    rank: int | None = None  # how many eigenvalues are positive beyond rounding
    effective_rank: float | None = None  # trace / largest eigenvalue
    negative: int | None = None  # how many are negative beyond rounding
    noise_floor: float | None = None
    below_damping: float | None = None  # the share of the eigenvalues that lie under the damping
    logdet: float | None = None  # the sum of the logarithms of the damped eigenvalues


def summarise(factor: Measurements, damping: Damping | None) -> Summary:
    """Return the summary of a factor that was measured completely.

    One that is not symmetric has only a rank and a floor, and one that is not finite has nothing.
    """
    profile = factor.profile
    values = factor.eigenvalues
    if values is None:
        if factor.singular_values is None:
            return Summary()
        return Summary(rank=factor.rank, noise_floor=profile.floor)
    shift = damping.shift(profile.mean_eigenvalue) if damping else 0.0
    largest = float(values[-1])
    is_definite = factor.damped(shift).invertible
    return Summary(
        rank=factor.rank,
        effective_rank=profile.trace / largest if largest > 0 else None,
        negative=factor.inertia.negative if factor.inertia else None,
        noise_floor=profile.floor,
        below_damping=None if damping is None else float((values < shift).mean()),
        logdet=float(np.log(values + shift).sum()) if is_definite else None,
    )


@np.errstate(all="ignore")
def summarise_layer(layer: KroneckerProduct, damping: Damping | None, mode: DampingMode) -> Summary:
    """Return the summary of a layer whose two factors were measured completely.

    A product of two eigenvalues counts towards `rank` or `negative` when each is beyond its own
    factor's rounding. So a layer has no one noise floor.
    """
    a = layer.a.eigenvalues
    g = layer.g.eigenvalues
    if a is None or g is None:
        return Summary()
    shifts = layer.shifts(damping or NO_DAMPING, mode)

    below_damping = None
    if damping is not None:
        level = damping.shift(layer.mean_eigenvalue)
        if mode is DampingMode.FACTOR and damping.relative:
            level = shifts.a * shifts.g
        below_damping = share_below(a, g, level)

    effective_rank = None
    if a[-1] > 0 and g[-1] > 0:
        effective_rank_a = layer.a.profile.trace / float(a[-1])
        effective_rank_g = layer.g.profile.trace / float(g[-1])
        effective_rank = effective_rank_a * effective_rank_g

    signs_a = layer.a.inertia or Inertia(0, 0)
    signs_g = layer.g.inertia or Inertia(0, 0)
    return Summary(
        rank=signs_a.positive * signs_g.positive + signs_a.negative * signs_g.negative,
        effective_rank=effective_rank,
        negative=signs_a.positive * signs_g.negative + signs_a.negative * signs_g.positive,
        below_damping=below_damping,
        logdet=_logdet(a, g, shifts) if layer.damped(shifts).invertible else None,
    )


@np.errstate(all="ignore")
def share_below(a: Floats, g: Floats, level: float) -> float:
    """Return the share of the eigenvalues of G (x) A under `level`, given those of A and of G."""
    below = sum(int((products < level).sum()) for products in _products(a, g))
    return below / (len(a) * len(g))


@np.errstate(all="ignore")
def layer_eigenvalues(a: Floats, g: Floats) -> Floats:
    """Return the ascending eigenvalues [m n] of G (x) A, given those of A [n] and of G [m]."""
    values = np.outer(g, a).ravel()
    values.sort()
    return values


def resolved(factor: Measurements, limit: int | None = None) -> Floats:
    """Return the eigenvalues, or `limit` quantiles of them, with 0 for those within the floor."""
    assert factor.eigenvalues is not None
    values = np.where(factor.eigenvalues > factor.profile.floor, factor.eigenvalues, 0.0)
    if limit and len(values) > limit:
        places = np.linspace(0, len(values) - 1, limit).round().astype(int)
        values = values[places]
    return values


def layer_sketch(layer: KroneckerProduct) -> Floats:
    """Return ascending values spread like the layer's eigenvalues, with 0 for unresolved ones."""
    return layer_eigenvalues(resolved(layer.a, SKETCH), resolved(layer.g, SKETCH))


def decades(spectra: list[Floats]) -> tuple[int, int]:
    """Return (p, q), with p < q, so that 10^p and 10^q enclose the ascending `spectra`.

    Only positive, finite values count.
    """
    ends = []
    for values in spectra:
        shown = values[(values > 0) & (values < np.inf)]
        if shown.size:
            ends += [shown[0], shown[-1]]
    low = math.floor(math.log10(min(ends, default=1.0)))
    high = math.ceil(math.log10(max(ends, default=1.0)))
    return low, max(high, low + 1)


def _logdet(a: Floats, g: Floats, shifts: Shifts) -> float:
    """Return log det of the damped G (x) A, given the eigenvalues of A and of G."""
    if shifts.product:
        return sum(float(np.log(products + shifts.product).sum()) for products in _products(a, g))
    return float(len(g) * np.log(a + shifts.a).sum() + len(a) * np.log(g + shifts.g).sum())


def _products(a: Floats, g: Floats) -> Iterator[Floats]:
    """Yield outer(g, a) a few rows at a time, since the whole may not fit in memory."""
    step = max(1, BLOCK // len(a))
    for start in range(0, len(g), step):
        yield np.outer(g[start : start + step], a)
