"""Finds the damping that brings a condition number within a limit."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from kfac_cli.errors import KfacError
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.spectra.measurements import Conditioning

# The conditioning of one factor or layer under a damping.
Under = Callable[[Damping], Conditioning]

# The advice is this much above what is needed, since a rerun may find slightly other eigenvalues.
MARGIN = 1.01
# The leading digits of the values that are advised. Each is at most a tenth above the one before.
DIGITS = range(10, 100)
# Their powers of ten: float64's range for an amount, and beyond its 16 digits for a share.
ABSOLUTE_EXPONENTS = range(-300, 300)
RELATIVE_EXPONENTS = range(-20, 20)


class Enough(NamedTuple):
    """Dampings that meet a limit. Each is None where none does, or its kind is not in use."""

    advised: Damping | None  # of the kind that is in use
    damping: float | None
    relative_damping: float | None


def enough_damping(under: Under, limit: float, relative: bool) -> Enough:
    """Return round dampings, just above the least that give a condition of at most `limit`.

    There is always an absolute one to seek. With `relative`, a relative one is advised.
    """
    absolute = _least(under, limit, relative=False)
    share = _least(under, limit, relative=True) if relative else None
    return Enough(
        advised=share if relative else absolute,
        damping=absolute.amount if absolute else None,
        relative_damping=share.amount if share else None,
    )


def _least(under: Under, limit: float, relative: bool) -> Damping | None:
    """Return the least damping of two digits that meets `limit`, or None if none does.

    In every mode the condition of a positive definite matrix falls as its damping rises, so
    bisection finds it.
    """
    if limit <= 1:
        return None  # a damping only brings the condition towards 1
    exponents = RELATIVE_EXPONENTS if relative else ABSOLUTE_EXPONENTS

    def amount_at(index: int) -> float:
        exponent, digits = divmod(index, len(DIGITS))
        # Parsing gives the float that prints as two digits, where a product would not.
        return float(f"{DIGITS[digits]}e{exponents[exponent]}")

    def meets_limit(index: int) -> bool:
        try:
            conditioning = under(Damping(amount_at(index) / MARGIN, relative))
        except KfacError:
            return False  # it comes to more or less than float64 can hold
        return conditioning.invertible and conditioning.condition <= limit

    candidates = range(len(exponents) * len(DIGITS))
    first = bisect.bisect_left(candidates, True, key=meets_limit)
    return Damping(amount_at(first), relative) if first in candidates else None
