"""The rule `max-condition`."""

import math

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    DampedCase,
    FactorCase,
)
from kfac_cli.rules.rule import Hit, Need
from kfac_cli.spelling import option


class MaxCondition(CheckRule[DampedCase]):
    """A condition number is above the limit that you set.

    It needs --max-condition. The condition number is the greatest eigenvalue over the least, of
    what is inverted, and with its damping if one is known.

    Why it matters: The inverse amplifies noise along the flattest direction by that much more than
    along the steepest.

    Example: Eigenvalues from 1e-9 to 10 give 1e10. A damping of 1e-3 brings that down to 1e4.

    What to do: Raise the damping, or clamp the eigenvalues with `kfac regularize`.
    """

    name = "max-condition"
    order = 110
    severity = "error"
    subject = DampedCase
    needs = frozenset({Need.EIGENVALUES})

    def test(self, case: DampedCase) -> Hit | None:
        limit = case.settings.max_condition
        if limit is None or not case.is_inverted or case.is_left_to_zero:
            return None
        condition = case.damped.condition
        if math.isnan(condition) or condition <= limit:
            return None
        at = f"at damping {case.damping:g}" if case.damping else "undamped"
        if case.settings.damping is None:
            remedy = f"Give {option('damping')}, to hold the limit against what is inverted."
        elif isinstance(case, FactorCase):
            remedy = "Raise the damping, or clamp with `kfac regularize --max-condition`."
        else:
            remedy = "Raise the damping."
        return Hit(
            f"condition number {condition:.4g} {at}, above the limit of {limit:g}",
            "Some directions have almost no curvature, and the inverse amplifies their noise.",
            remedy,
            gravity=condition / limit,
        )
