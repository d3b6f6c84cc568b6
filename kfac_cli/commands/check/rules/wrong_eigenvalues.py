"""The rule `wrong-eigenvalues`."""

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


class WrongEigenvalues(DerivedRule):
    """Saved eigenvalues disagree with their basis and factor.

    They must be the diagonal of Q^T M Q, to rounding. Where they lag, the factor must still be at
    least what its decay has left of them. Corrected eigenvalues, as EK-FAC and SOAP keep, are means
    of squares, so they may be neither negative nor all zero.

    Why it matters: Each direction of the update is divided by another direction's curvature.

    Example: Eigenvalues that are sorted downwards, beside a basis that is left as `eigh` gave it,
    fit in reverse order.

    What to do: Check their order, their scale and their update.
    """

    name = "wrong-eigenvalues"
    order = 80
    roles = "eigenvalues", "corrected"

    def describe(self, case: DerivedCase) -> Hit | None:
        verdict = case.verdict
        off = f"they are {verdict.size:.2g} off the diagonal of Q^T M Q"
        match verdict.flaw:
            case Flaw.SHAPE:
                return wrong_shape(case)
            case Flaw.ZERO:
                cause = "No gradient reached them, so the update is divided by the damping alone."
                return Hit("every entry is zero", cause, "Check the pass that accumulates them.")
            case Flaw.NEGATIVE:
                return _negative(case)
            case Flaw.REVERSED:
                cause = "They were sorted, and the basis was not."
                return Hit(f"{off}, and fit it in reverse order", cause, "Sort both alike.")
            case Flaw.AHEAD:
                evidence = (
                    "the factor cannot have decayed from them: it falls short by "
                    f"{verdict.size:.2g} of their size"
                )
                return Hit(since_refresh(case) + evidence, FOREIGN)
        evidence = f"{since_refresh(case)}{off}, and rounding explains {verdict.limit:.2g}"
        cause = "They are in another order or on another scale than their basis and factor."
        return Hit(evidence, cause)


def _negative(case: DerivedCase) -> Hit:
    verdict = case.verdict
    evidence = f"the smallest is {verdict.size:.3g} beside a largest of {verdict.limit:.3g}"
    if case.role == "corrected":
        remedy = "Check their update, and that only the momentum is rotated with the basis."
        return Hit(evidence, "They are means of squares.", remedy)
    return Hit(evidence, "A sum of outer products has no negative eigenvalue.")
