"""Summaries of all the eigenvalues of a factor, or of a layer G (x) A."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import DampingMode
from kfac_cli.limits import require_result
from kfac_cli.model.arrays import BLOCK, Floats
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.numerics.spectra.damping import KroneckerProduct
from kfac_cli.numerics.spectra.measurements import Measurements

# Quantiles of each factor that stand in for it when a layer's spectrum is drawn.
SKETCH = 256


class Summary(NamedTuple):
    """All of the undamped matrix, but for `logdet`."""

    rank: int | None = None
    effective_rank: float | None = None
    negative: int | None = None
    noise_floor: float | None = None
    below_damping: float | None = None
    logdet: float | None = None


def summarise(factor: Measurements, damping: Damping | None) -> Summary:
    """`factor` must have all its eigenvalues. One that is not symmetric has only a rank."""
    values, floor = factor.eigenvalues, factor.profile.floor
    if values is None:
        if factor.singular_values is None:
            return Summary()
        return Summary(rank=factor.rank, noise_floor=floor)
    shift = damping.shift(factor.profile.mean_eigenvalue) if damping else 0.0
    definite = factor.damped(shift).invertible
    return Summary(
        rank=factor.rank,
        effective_rank=factor.profile.trace / float(values[-1]) if values[-1] > 0 else None,
        negative=factor.inertia.negative if factor.inertia else None,
        noise_floor=floor,
        below_damping=None if damping is None else float((values < shift).mean()),
        logdet=float(np.log(values + shift).sum()) if definite else None,
    )


@np.errstate(all="ignore")
def summarise_layer(layer: KroneckerProduct, damping: Damping | None, mode: DampingMode) -> Summary:
    """A product of two eigenvalues counts towards `rank` or `negative` when both are resolved.

    So a layer has no one noise floor.
    """
    a, g = layer.a.eigenvalues, layer.g.eigenvalues
    if a is None or g is None:
        return Summary()
    of_a, of_g = summarise(layer.a, None), summarise(layer.g, None)
    (rank_a, negative_a), (rank_g, negative_g) = (
        (side.rank or 0, side.negative or 0) for side in (of_a, of_g)
    )
    shifts = layer.shifts(damping or NO_DAMPING, mode)
    logdet = below = effective = None
    if layer.damped(shifts).invertible:
        if shifts.product:
            logdet = sum(float(np.log(part + shifts.product).sum()) for part in _products(a, g))
        else:
            logdet = float(
                len(g) * np.log(a + shifts.a).sum() + len(a) * np.log(g + shifts.g).sum()
            )
    if damping is not None:
        level = damping.shift(layer.mean_eigenvalue)
        if mode is DampingMode.FACTOR and damping.relative:
            level = shifts.a * shifts.g
        below = share_below(a, g, level)
    if of_a.effective_rank is not None and of_g.effective_rank is not None:
        effective = of_a.effective_rank * of_g.effective_rank
    return Summary(
        rank=rank_a * rank_g + negative_a * negative_g,
        effective_rank=effective,
        negative=rank_a * negative_g + negative_a * rank_g,
        below_damping=below,
        logdet=logdet,
    )


@np.errstate(all="ignore")
def share_below(a: Floats, g: Floats, level: float) -> float:
    """Of the eigenvalues of G (x) A."""
    return sum(int((part < level).sum()) for part in _products(a, g)) / (len(a) * len(g))


@np.errstate(all="ignore")
def layer_eigenvalues(a: Floats, g: Floats) -> Floats:
    """All len(a) * len(g) eigenvalues of G (x) A, ascending."""
    require_result("the layer's eigenvalues", (len(a) * len(g),))
    values = np.outer(g, a).ravel()
    values.sort()
    return values


def resolved(factor: Measurements, limit: int | None = None) -> Floats:
    """The eigenvalues or `limit` quantiles of them, with 0 for those not above the floor."""
    assert factor.eigenvalues is not None
    values = np.where(factor.eigenvalues > factor.profile.floor, factor.eigenvalues, 0.0)
    if limit and len(values) > limit:
        values = values[np.linspace(0, len(values) - 1, limit).round().astype(int)]
    return values


def layer_sketch(layer: KroneckerProduct) -> Floats:
    """Ascending values spread like the layer's eigenvalues, with 0 for the unresolved ones."""
    return layer_eigenvalues(resolved(layer.a, SKETCH), resolved(layer.g, SKETCH))


def decades(spectra: list[Floats]) -> tuple[int, int]:
    """Powers of ten that enclose the positive, finite values of all the spectra."""
    shown = [part for values in spectra if (part := values[(values > 0) & (values < np.inf)]).size]
    low = math.floor(math.log10(min((part[0] for part in shown), default=1.0)))
    high = math.ceil(math.log10(max((part[-1] for part in shown), default=1.0)))
    return low, max(high, low + 1)


def _products(a: Floats, g: Floats) -> Iterator[Floats]:
    step = max(1, BLOCK // len(a))
    return (np.outer(g[i : i + step], a) for i in range(0, len(g), step))
