"""Damping of a layer G (x) A, worked out from its two factors. The product is never formed."""

import math
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.precision import EPS, HALF, RESOLUTION
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements, Status
from kfac_cli.spelling import option

FORMULAS = {
    DampingMode.FACTOR: "(G + L I) (x) (A + L I)",
    DampingMode.PI: "(G + sqrt(L)/pi I) (x) (A + pi sqrt(L) I)",
    DampingMode.EXACT: "G (x) A + L I",
}
WORST_FIRST = list(Status)
# Offered for an all-zero factor, which any damping makes invertible.
TOKEN_DAMPING = 1e-8


class Shifts(NamedTuple):
    """What is added to the eigenvalues of A, of G, and of their product."""

    a: float = 0.0
    g: float = 0.0
    product: float = 0.0


def balance(mean_a: float, mean_g: float) -> float:
    """pi = sqrt(mean diag A / mean diag G), or 1 when either mean is not positive."""
    return math.sqrt(mean_a) / math.sqrt(mean_g) if mean_a > 0 and mean_g > 0 else 1.0


def split(
    damping: Damping, mode: DampingMode, mean_a: float, mean_g: float, least: float = 0.0
) -> Shifts:
    """`least` is a floor on each shift under pi."""
    if mode is DampingMode.FACTOR:
        return Shifts(damping.shift(mean_a), damping.shift(mean_g))
    if mode is DampingMode.EXACT:
        return Shifts(product=_on_product(damping, mean_a, mean_g))
    root = math.sqrt(damping.amount)
    if damping.relative:
        # Root by root, since the product of the two means may be out of float64's range.
        root *= math.sqrt(max(mean_a, 0.0)) * math.sqrt(max(mean_g, 0.0))
    pi = balance(mean_a, mean_g)
    return Shifts(max(least, pi * root), max(least, root / pi))


def _on_product(damping: Damping, mean_a: float, mean_g: float) -> float:
    shift = damping.shift(mean_a * mean_g)
    if damping and mean_a > 0 and mean_g > 0 and not 0 < shift < math.inf:
        raise InvalidParameterError(
            f"the mean eigenvalue of G (x) A, {mean_g:.3g} * {mean_a:.3g}, is out of float64's "
            f"range, so {option('relative_damping')} has no value. Rescale the factors."
        )
    return shift


class KroneckerProduct(NamedTuple):
    """The measurements of a layer's factors. Each is symmetric, or holds NaN or Inf."""

    a: Measurements
    g: Measurements

    @property
    def mean_eigenvalue(self) -> float:
        return self.a.profile.mean_eigenvalue * self.g.profile.mean_eigenvalue

    def shifts(self, damping: Damping, mode: DampingMode, least: float = 0.0) -> Shifts:
        return split(
            damping, mode, self.a.profile.mean_eigenvalue, self.g.profile.mean_eigenvalue, least
        )

    def damped(self, shifts: Shifts) -> Conditioning:
        """The largest over the smallest eigenvalue of the damped product."""
        a, g = self.a.damped(shifts.a), self.g.damped(shifts.g)
        if a.low is None or a.high is None or g.low is None or g.high is None:
            return Conditioning(math.nan, Status.NON_FINITE)
        corners = [x * y + shifts.product for x in (a.low, a.high) for y in (g.low, g.high)]
        low, high = min(corners), max(corners)
        worst = min(a.status, g.status, key=WORST_FIRST.index)
        if a.invertible and g.invertible:
            # As ratios, since the products of the eigenvalues may be out of float64's range.
            least, extra = 1 / a.condition / g.condition, shifts.product / a.high / g.high
            condition = (1 + extra) / (least + extra) if math.isfinite(extra) else 1.0
        elif shifts.product and low > self.resolution:
            condition = high / low
        else:
            status = Status.INDEFINITE if worst is Status.INDEFINITE else Status.SINGULAR
            return Conditioning(math.inf, status, low, high)
        clear = worst is Status.OK or (shifts.product and low > self.floor)
        return Conditioning(condition, Status.OK if clear else Status.NEAR_SINGULAR, low, high)

    @property
    def resolution(self) -> float:
        return RESOLUTION * self.a.profile.frobenius * self.g.profile.frobenius

    @property
    def floor(self) -> float:
        """How far the rounding of either factor can move an eigenvalue of the product."""
        return max(
            self.a.profile.floor * _magnitude(self.g), self.g.profile.floor * _magnitude(self.a)
        )

    def working_damping(self, mode: DampingMode, relative: bool = False) -> Damping | None:
        """Return a round damping, near the least that makes the layer positive definite.

        With `relative` it is a share of the mean eigenvalue, or None if no share will do.
        """
        if not relative:
            return Damping(_round_up(self._needed_damping(mode)))
        if mode is not DampingMode.FACTOR:
            return _as_share(self._needed_damping(mode), self.mean_eigenvalue)
        shares = [working_damping(side, relative=True) for side in self if not _is_ok(side)]
        if None in shares:
            return None
        return max(filter(None, shares), key=lambda share: share.amount, default=None)

    def _needed_damping(self, mode: DampingMode) -> float:
        if mode is DampingMode.EXACT:
            deficit = self.resolution - (self.damped(Shifts()).low or 0.0)
            top = _magnitude(self.a) * _magnitude(self.g)
            half = any(side.profile.precision in HALF for side in self)
            return _needed(deficit, top, None if half else self.floor)
        a, g = _needed_shift(self.a), _needed_shift(self.g)
        if mode is DampingMode.FACTOR:
            return max(a, g)
        pi = balance(self.a.profile.mean_eigenvalue, self.g.profile.mean_eigenvalue)
        root = max(a / pi, g * pi)
        return root * root


def working_damping(factor: Measurements, relative: bool = False) -> Damping | None:
    """Return a round damping, near the least that makes M + L I positive definite.

    With `relative` it is a share of the mean eigenvalue, or None if no share will do.
    """
    if relative:
        return _as_share(_needed_shift(factor), factor.profile.mean_eigenvalue)
    return Damping(_round_up(_needed_shift(factor)))


def _as_share(shift: float, mean: float) -> Damping | None:
    return Damping(_round_up(shift / mean), relative=True) if mean > 0 else None


def _is_ok(factor: Measurements) -> bool:
    return factor.damped().status is Status.OK


def _needed_shift(factor: Measurements) -> float:
    if _is_ok(factor):
        return 0.0
    undamped, profile = factor.damped(), factor.profile
    floor = None if profile.precision in HALF else profile.floor
    return _needed(profile.resolution - (undamped.low or 0.0), _magnitude(factor), floor)


def _needed(deficit: float, top: float, floor: float | None) -> float:
    """A shift must outlast the arithmetic that inverts, so it clears the noise `floor`.

    A half type has no such floor: it is widened to be inverted, and the floor of its own rounding
    can be thousands of times the deficit.
    """
    return max(deficit, EPS["float32"] * top) if floor is None else deficit + floor


def _magnitude(factor: Measurements) -> float:
    return max(map(abs, factor.extremes)) if factor.extremes else math.nan


def _round_up(value: float) -> float:
    """Some room for the next batch, and then up to one digit: at most 2.5 times `value`."""
    if not 0 < (value := 1.25 * value) < math.inf:
        return max(value, 0.0) or TOKEN_DAMPING
    exponent = math.floor(math.log10(value))
    return next(x for m in range(1, 12) if (x := float(f"{m}e{exponent}")) >= value)
