"""Damping of a layer G (x) A, worked out from its two factors. The product is never formed.

Its eigenvalues are the products g_i * a_j of the factors' own. A damping L is shared out by mode:

    factor   (G + L I) (x) (A + L I)
    pi       (G + sqrt(L) / pi I) (x) (A + pi sqrt(L) I)     Martens and Grosse (2015), section 6.3
    exact    G (x) A + L I
"""

import math
from typing import NamedTuple

from kfac_cli import refusals
from kfac_cli.choices import DampingMode
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.precision import EPS, HALF, RESOLUTION
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements, Status

WORST_FIRST = list(Status)
# Offered for an all-zero factor, which any damping makes invertible.
TOKEN_DAMPING = 1e-8
# A suggested damping is this many times what is needed, to leave room for the next batch.
HEADROOM = 1.25


class Shifts(NamedTuple):
    """What is added to the eigenvalues of A, of G, and of their product."""

    a: float = 0.0
    g: float = 0.0
    product: float = 0.0


def balance(mean_a: float, mean_g: float) -> float:
    """Return pi = sqrt(mean diag A / mean diag G), or 1 when either mean is not positive."""
    if mean_a > 0 and mean_g > 0:
        return math.sqrt(mean_a) / math.sqrt(mean_g)
    return 1.0


def split(
    damping: Damping, mode: DampingMode, mean_a: float, mean_g: float, least: float = 0.0
) -> Shifts:
    """Return how `mode` shares out `damping`, on factors with these mean eigenvalues.

    In pi mode neither factor gets less than `least`.
    """
    if mode is DampingMode.FACTOR:
        return Shifts(a=damping.shift(mean_a), g=damping.shift(mean_g))
    if mode is DampingMode.EXACT:
        shift = damping.shift(mean_a * mean_g)
        if damping and mean_a > 0 and mean_g > 0 and not 0 < shift < math.inf:
            raise refusals.mean_out_of_range(mean_a, mean_g)
        return Shifts(product=shift)
    root = math.sqrt(damping.amount)
    if damping.relative:
        # Root by root, since the product of the two means may be out of float64's range.
        root *= math.sqrt(max(mean_a, 0.0)) * math.sqrt(max(mean_g, 0.0))
    pi = balance(mean_a, mean_g)
    return Shifts(a=max(least, pi * root), g=max(least, root / pi))


class KroneckerProduct(NamedTuple):
    """A layer G (x) A, by the measurements of its factors. Each is symmetric, or is not finite."""

    a: Measurements
    g: Measurements

    @property
    def mean_eigenvalue(self) -> float:
        """The product of the factors' mean eigenvalues."""
        return self.a.profile.mean_eigenvalue * self.g.profile.mean_eigenvalue

    @property
    def resolution(self) -> float:
        """What the smallest eigenvalue of a positive definite product must exceed."""
        return RESOLUTION * self.a.profile.frobenius * self.g.profile.frobenius

    @property
    def floor(self) -> float:
        """How far the rounding of either factor can move an eigenvalue of the product."""
        from_a = self.a.profile.floor * _magnitude(self.g)
        from_g = self.g.profile.floor * _magnitude(self.a)
        return max(from_a, from_g)

    def shifts(self, damping: Damping, mode: DampingMode, least: float = 0.0) -> Shifts:
        """Return how `mode` shares out `damping` on this layer. `least` is as for `split`."""
        mean_a = self.a.profile.mean_eigenvalue
        mean_g = self.g.profile.mean_eigenvalue
        return split(damping, mode, mean_a, mean_g, least)

    def damped(self, shifts: Shifts) -> Conditioning:
        """Return the conditioning of (G + shifts.g I) (x) (A + shifts.a I) + shifts.product I."""
        a = self.a.damped(shifts.a)
        g = self.g.damped(shifts.g)
        if a.low is None or a.high is None or g.low is None or g.high is None:
            return Conditioning(math.nan, Status.NON_FINITE)
        # An eigenvalue may be negative, so any of these may be an extreme.
        corners = (a.low * g.low, a.low * g.high, a.high * g.low, a.high * g.high)
        low = min(corners) + shifts.product
        high = max(corners) + shifts.product
        worst = min(a.status, g.status, key=WORST_FIRST.index)

        if a.invertible and g.invertible:
            # As shares of the largest product, which may itself be out of float64's range.
            least_share = 1 / a.condition / g.condition
            shift_share = shifts.product / a.high / g.high
            condition = 1.0
            if math.isfinite(shift_share):
                condition = (1 + shift_share) / (least_share + shift_share)
        elif shifts.product and low > self.resolution:
            condition = high / low
        elif worst is Status.INDEFINITE:
            return Conditioning(math.inf, Status.INDEFINITE, low, high)
        else:
            return Conditioning(math.inf, Status.SINGULAR, low, high)

        if worst is Status.OK or (shifts.product and low > self.floor):
            return Conditioning(condition, Status.OK, low, high)
        return Conditioning(condition, Status.NEAR_SINGULAR, low, high)

    def working_damping(self, mode: DampingMode, relative: bool = False) -> Damping | None:
        """Return a round damping, near the least that makes the layer positive definite.

        With `relative` it is a share of the mean eigenvalue, or None if no share will do.
        """
        if not relative:
            return Damping(_round_up(self._needed_damping(mode)))
        if mode is not DampingMode.FACTOR:
            return _as_share(self._needed_damping(mode), self.mean_eigenvalue)
        # In factor mode each factor takes the share of its own mean.
        shares = [working_damping(factor, relative=True) for factor in self if not _is_ok(factor)]
        if None in shares:
            return None
        return max(filter(None, shares), key=lambda share: share.amount, default=None)

    def _needed_damping(self, mode: DampingMode) -> float:
        """Return the least L that makes the layer safe to invert under `mode`."""
        if mode is DampingMode.EXACT:
            deficit = self.resolution - (self.damped(Shifts()).low or 0.0)
            largest = _magnitude(self.a) * _magnitude(self.g)
            is_half = any(factor.profile.precision in HALF for factor in self)
            return _safe_shift(deficit, largest, self.floor, is_half)
        shift_a = _needed_shift(self.a)
        shift_g = _needed_shift(self.g)
        if mode is DampingMode.FACTOR:
            return max(shift_a, shift_g)
        pi = balance(self.a.profile.mean_eigenvalue, self.g.profile.mean_eigenvalue)
        root = max(shift_a / pi, shift_g * pi)
        return root * root


def working_damping(factor: Measurements, relative: bool = False) -> Damping | None:
    """Return a round damping, near the least that makes M + L I positive definite.

    With `relative` it is a share of the mean eigenvalue, or None if no share will do.
    """
    if relative:
        return _as_share(_needed_shift(factor), factor.profile.mean_eigenvalue)
    return Damping(_round_up(_needed_shift(factor)))


def _as_share(shift: float, mean: float) -> Damping | None:
    """Return a round relative damping that adds at least `shift`, if the `mean` is positive."""
    return Damping(_round_up(shift / mean), relative=True) if mean > 0 else None


def _is_ok(factor: Measurements) -> bool:
    return factor.damped().status is Status.OK


def _needed_shift(factor: Measurements) -> float:
    """Return the least L that makes M + L I safe to invert."""
    if _is_ok(factor):
        return 0.0
    profile = factor.profile
    deficit = profile.resolution - (factor.damped().low or 0.0)
    return _safe_shift(deficit, _magnitude(factor), profile.floor, profile.precision in HALF)


def _safe_shift(deficit: float, largest: float, floor: float, is_half: bool) -> float:
    """Return a shift that makes up `deficit`, and outlasts the arithmetic that inverts.

    For that it clears the noise `floor`. But a half type is widened to be inverted, and its own
    floor can be thousands of times the deficit. So it need only show in float32, beside the
    `largest` eigenvalue.
    """
    if is_half:
        return max(deficit, EPS["float32"] * largest)
    return deficit + floor


def _magnitude(factor: Measurements) -> float:
    """Return the largest absolute eigenvalue of `factor`, or NaN if that is not known."""
    return max(map(abs, factor.extremes)) if factor.extremes else math.nan


def _round_up(needed: float) -> float:
    """Return HEADROOM * `needed`, rounded up to one digit: at most 2.5 times `needed`."""
    wanted = HEADROOM * needed
    if not 0 < wanted < math.inf:
        return max(wanted, 0.0) or TOKEN_DAMPING
    exponent = math.floor(math.log10(wanted))
    # Parsing gives the float that prints as one digit, where 3 * 10.0**-5 would not. The digits
    # run to 11 in case the logarithm was rounded down across a power of ten.
    candidates = (float(f"{digit}e{exponent}") for digit in range(1, 12))
    return next(candidate for candidate in candidates if candidate >= wanted)
