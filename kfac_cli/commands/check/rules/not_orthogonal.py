"""The rule `not-orthogonal`."""

from kfac_cli.commands.check.derived_rule import DerivedRule
from kfac_cli.commands.check.subjects import (
    DerivedCase,
)
from kfac_cli.commands.check.wording import (
    name_the_type,
)
from kfac_cli.numerics.derived.verdicts import Flaw
from kfac_cli.numerics.precision import EPS
from kfac_cli.rules.rule import Hit


class NotOrthogonal(DerivedRule):
    """An eigenbasis Q is not orthogonal.

    It fires when Q^T Q is further from the identity than the rounding of Q's type explains. That
    holds however long ago the basis was refreshed.

    Why it matters: SOAP and EK-FAC rotate the gradient with Q^T and back with Q. If those do not
    undo each other, the update is distorted.

    Example: A resume that leaves Q at zero makes every update of that layer zero.

    What to do: Derive it anew. If it was rounded to a narrower type and widened, name that type
    with --precision.
    """

    name = "not-orthogonal"
    order = 60
    roles = ("eigenvectors",)

    def describe(self, case: DerivedCase) -> Hit | None:
        verdict = case.verdict
        if verdict.flaw is Flaw.ZERO:
            cause = "It was never computed, or was lost in a resume, so the update is zero."
            return Hit("every entry is zero", cause)
        if verdict.flaw is not Flaw.SKEWED:
            return None
        evidence = (
            f"Q^T Q is {verdict.size:.2g} from the identity, and rounding explains "
            f"{verdict.limit:.2g}"
        )
        if verdict.size < 3 * EPS["bfloat16"]:
            cause = "It may have been rounded to a narrower type and widened before saving."
            return Hit(evidence, cause, name_the_type())
        return Hit(evidence, "Rotating into it and back distorts the gradient.")
