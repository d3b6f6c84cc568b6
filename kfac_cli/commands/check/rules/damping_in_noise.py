"""The rule `damping-in-noise`."""

from typing import NamedTuple

from kfac_cli.commands.check.rule import CheckRule, SpectrumHit
from kfac_cli.commands.check.subjects import (
    DampedCase,
    LayerCase,
    MatrixCase,
)
from kfac_cli.commands.check.wording import (
    precision_of,
    rank_clause,
)
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.numerics.norms import ratio
from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.rules.rule import Hit, Need


class Lowest(NamedTuple):
    """The least eigenvalue of a damped matrix, and the noise floor that it is held against."""

    eigenvalue: float
    floor: float
    whose: str = "the"


class DampingInNoise(CheckRule[DampedCase]):
    """A damped factor or layer is positive definite only within its rounding.

    It needs a damping, and fires when the least damped eigenvalue is positive but under the noise
    floor: the most that rounding to the factor's type can move an eigenvalue.

    Why it matters: An inverse in that type is noise along those directions, and may fail on the
    next batch. Influence scores that look random often have this cause.

    Example: A singular float32 factor with a norm of 1,000 has a floor near 1e-4. A damping of 1e-8
    is lost in it.

    What to do: Raise the damping above the floor, or invert in a wider type.
    """

    name = "damping-in-noise"
    order = 120
    severity = "warning"
    subject = DampedCase
    needs = frozenset({Need.EIGENVALUES})

    def test(self, case: DampedCase) -> Hit | None:
        if case.settings.damping is None or not case.is_inverted:
            return None
        if case.damped.status is not Status.NEAR_SINGULAR or case.damped.low is None:
            return None
        lowest = _lowest(case)
        evidence = (
            f"at damping {case.damping:g} {lowest.whose} smallest eigenvalue is "
            f"{lowest.eigenvalue:.3g}, within the noise floor {lowest.floor:.3g}{rank_clause(case)}"
        )
        if isinstance(case, MatrixCase) and case.profile.outliers:
            evidence += f"; {outliers_of(case.profile)}"
        precision = precision_of(case)
        remedy = "Raise the damping until that eigenvalue clears the floor"
        if precision == "float32":
            remedy += ", or invert in float64"
        elif precision != "float64":
            remedy += ", or accumulate in float32"
        return SpectrumHit(
            evidence,
            f"It is positive definite only by less than {precision}'s rounding, so an inverse in "
            "that type is unreliable.",
            f"{remedy}.",
            gravity=ratio(lowest.floor, lowest.eigenvalue),
            rank=case.rank,
        )


def _lowest(case: DampedCase) -> Lowest:
    """Return the least eigenvalue of what is damped. Under `pi` it is that of the worse factor."""
    if not isinstance(case, LayerCase):
        return Lowest(case.damped.low or 0.0, case.sides[0].profile.floor)
    if case.shifts.product:
        return Lowest(case.damped.low or 0.0, case.product.floor)
    of_a = Lowest(case.a.measured.damped(case.shifts.a).low or 0.0, case.a.profile.floor, "A's")
    of_g = Lowest(case.g.measured.damped(case.shifts.g).low or 0.0, case.g.profile.floor, "G's")
    return min(of_a, of_g, key=lambda lowest: ratio(lowest.eigenvalue, lowest.floor))
