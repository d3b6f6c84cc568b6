"""The rule `wrong-inverse`."""

from fractions import Fraction

from kfac_cli.commands.check.derived_rule import DerivedRule, wrong_shape
from kfac_cli.commands.check.subjects import (
    DerivedCase,
)
from kfac_cli.commands.check.wording import (
    FOREIGN,
    since_refresh,
)
from kfac_cli.numerics.derived.verdicts import Flaw
from kfac_cli.rules.rule import Hit


class WrongInverse(DerivedRule):
    """A saved inverse or root is not the library's power of its factor.

    The root is raised back, and held against the damped factor. The limit is what rounding and the
    library's solver explain. Where the root lags, the factor must still be at least what its decay
    has left of that matrix. PSGD's triangular Q must not be singular.

    Why it matters: The root is what multiplies the gradient. The factors can be perfect while every
    update is wrong.

    Example: Shampoo needs M^(-1/4) for each axis of a matrix. M^(-1/2) is named as that power.

    What to do: Check the exponent, and that refreshes succeed.
    """

    name = "wrong-inverse"
    order = 90
    roles = "inverse", "triangle"

    def describe(self, case: DerivedCase) -> Hit | None:
        size = case.verdict.size
        limit = case.verdict.limit
        match case.verdict.flaw:
            case Flaw.SHAPE:
                return wrong_shape(case)
            case Flaw.SINGULAR:
                return Hit(
                    f"the least entry of its diagonal is {size:.2g} of the greatest",
                    "Q^T Q is singular, so one direction is never updated, and PSGD's own update "
                    "divides by it.",
                    "Go back to an earlier checkpoint, or reset this parameter's Q.",
                )
            case Flaw.POWER:
                return Hit(
                    f"it is its factor to the power {_fraction(size)}, where {_fraction(limit)} "
                    "is due",
                    "The exponent is wrong.",
                    "Check the order of the tensor, and any override.",
                )
            case Flaw.ZERO:
                cause = "It was never computed, or was lost in a resume."
                return Hit(f"{since_refresh(case)}every entry is zero", cause)
            case Flaw.ASYMMETRIC:
                evidence = f"||X - X^T|| / ||X|| is {size:.2g}"
                return Hit(evidence, "A power of a factor is symmetric.")
            case Flaw.NEGATIVE:
                evidence = f"it has an eigenvalue of {size:.3g} beside a largest of {limit:.3g}"
                return Hit(evidence, "A power of a damped factor is positive definite.")
            case Flaw.AHEAD:
                evidence = (
                    "the factor cannot have decayed from the matrix that this inverts: it falls "
                    f"short by {size:.2g} of that"
                )
            case _:
                evidence = f"the matrix that it inverts is {size:.2g} off the damped factor"
        return Hit(f"{since_refresh(case)}{evidence}, and rounding explains {limit:.2g}", FOREIGN)


def _fraction(exponent: float) -> Fraction:
    return Fraction(exponent).limit_denominator(64)
