"""What the fitted scales of several pairs of arrays show together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.commands.compare.hints.scaled import Scaled
from kfac_cli.commands.compare.judge import Outcome
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.text import natural

# Scales are printed to six digits, so two that are closer than this would look the same.
SAME_SCALE = 1e-6


class Fit(NamedTuple):
    """The c in actual = c * expected for one name, and the rtol that its pair was judged by."""

    name: str
    scale: float
    rtol: float

    def agrees_with(self, scale: float) -> bool:
        """Return whether `scale` is this one, to the pair's tolerance."""
        return math.isclose(self.scale, scale, rel_tol=max(SAME_SCALE, self.rtol))


def scaled_pairs(outcomes: Sequence[Outcome], up_to_scale: bool) -> list[Fit]:
    """Return the pairs that differ only by a scale: those that failed, then those that passed."""
    hinted = [outcome for outcome in outcomes if outcome.agreement.hint == Scaled.name]
    fits = list(_fits(hinted).values())
    if up_to_scale:
        passed = [outcome for outcome in outcomes if outcome.agreement.passed]
        fits += [fit for fit in _fits(passed).values() if not fit.agrees_with(1)]
    return fits


def common_scale(fits: Sequence[Fit]) -> float | None:
    """Return the median scale of one or more `fits`, or None unless all agree with it."""
    median = sorted(fit.scale for fit in fits)[len(fits) // 2]
    return median if all(fit.agrees_with(median) for fit in fits) else None


def cancelling_layers(outcomes: Sequence[Outcome], layers: Sequence[Layer]) -> list[str]:
    """Return the names of actual's layers whose A is off by some c, and whose G by 1 / c."""
    explained = [x for x in outcomes if x.agreement.passed or x.agreement.hint == Scaled.name]
    fits = _fits(explained)
    names = []
    for layer in layers:
        factors = [fits[entry] for entry in layer.sides.values() if entry in fits]
        if len(factors) != 2:
            continue
        first, second = factors
        product = Fit(layer.name, first.scale * second.scale, first.rtol + second.rtol)
        if product.agrees_with(1) and not first.agrees_with(1):
            names.append(layer.name)
    return sorted(names, key=natural)


def _fits(outcomes: Sequence[Outcome]) -> dict[Entry, Fit]:
    """Return the fit of each pair that has a scale, by actual's array."""
    fits = {}
    for outcome in outcomes:
        scale = outcome.agreement.scale
        if scale and outcome.actual and outcome.tolerance:
            fits[outcome.actual] = Fit(outcome.name, scale, outcome.tolerance.rtol)
    return fits
