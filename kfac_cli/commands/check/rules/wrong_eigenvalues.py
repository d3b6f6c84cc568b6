"""The rule `wrong-eigenvalues`."""

from kfac_cli.commands.check.derived_rule import DerivedRule, wrong_shape
from kfac_cli.commands.check.settings import recorded_damping
from kfac_cli.commands.check.subjects import (
    DerivedCase,
)
from kfac_cli.commands.check.wording import (
    FOREIGN,
    since_refresh,
)
from kfac_cli.numerics.derived.verdicts import Flaw
from kfac_cli.rules.rule import Hit

# A shift this near to a whole number of dampings is taken for so many additions of it.
WHOLE = 0.05


class WrongEigenvalues(DerivedRule):
    """Saved eigenvalues disagree with their basis and factor.

    They must be the diagonal of Q^T M Q, to rounding. Where they lag, the factor must still be at
    least what its decay has left of them. Corrected eigenvalues, as EK-FAC and SOAP keep, are means
    of squares, so they may be neither negative nor all zero. Where one shift, one scale or
    another order accounts for the whole error, the finding says which.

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
            case Flaw.PERMUTED:
                cause = "They were reordered, and the basis was not."
                return Hit(f"{off}, and fit it in another order", cause, "Order both alike.")
            case Flaw.SHIFTED:
                return _shifted(case)
            case Flaw.SCALED:
                return _scaled(case)
            case Flaw.AHEAD:
                evidence = (
                    "the factor cannot have decayed from them: it falls short by "
                    f"{verdict.size:.2g} of their size"
                )
                return Hit(since_refresh(case) + evidence, FOREIGN)
        evidence = f"{since_refresh(case)}{off}, and rounding explains {verdict.limit:.2g}"
        return Hit(evidence, "They are not the eigenvalues of the factor as it is saved.")


def _shifted(case: DerivedCase) -> Hit:
    """Return the hit for eigenvalues that are all off by one amount."""
    shift = case.verdict.size
    if shift < 0:
        cause = "A multiple of I was taken from them, or added to the factor afterwards."
        return Hit(f"all are {-shift:.3g} too low", cause)
    evidence = f"all are {shift:.3g} too high"
    damping = _recorded_damping(case)
    if not damping:
        return Hit(evidence, "One number was added to all of them, as a damping is.")
    times = shift / damping
    evidence += f", {times:.3g} times the recorded damping of {damping:g}"
    if round(times) < 1 or abs(times - round(times)) > WHOLE:
        return Hit(evidence, "One number was added to all of them, as a damping is.")
    cause = "The damping was probably added to them in place, where it builds up with each use."
    return Hit(evidence, cause, "Add the damping to a copy, and derive them anew.")


def _recorded_damping(case: DerivedCase) -> float | None:
    """Return the damping or the epsilon that the library saved with these eigenvalues."""
    layer = case.layer
    if layer is None:
        return None
    for axis in layer.axes:
        damping = recorded_damping(layer, axis.covariance)
        if damping and axis.eigenvalues and axis.eigenvalues.key == case.key:
            return damping.amount
    return layer.schedule.epsilon


def _scaled(case: DerivedCase) -> Hit:
    """Return the hit for eigenvalues that are all off by one multiple."""
    scale = case.verdict.size
    if scale > 1:
        evidence = f"all are {scale:.4g} times too large"
    else:
        evidence = f"all are {1 / scale:.4g} times too small"
    cause = "They or the factor were rescaled after the decomposition, as by a count of samples."
    return Hit(evidence, cause, "Scale both alike.")


def _negative(case: DerivedCase) -> Hit:
    verdict = case.verdict
    evidence = f"the smallest is {verdict.size:.3g} beside a largest of {verdict.limit:.3g}"
    if case.role == "corrected":
        remedy = "Check their update, and that only the momentum is rotated with the basis."
        return Hit(evidence, "They are means of squares.", remedy)
    return Hit(evidence, "A sum of outer products has no negative eigenvalue.")
