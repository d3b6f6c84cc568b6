"""The rule `max-condition`."""

import math

from kfac_cli.commands.check.rule import CheckRule, SpectrumHit
from kfac_cli.commands.check.subjects import (
    DampedCase,
    FactorCase,
    LayerCase,
)
from kfac_cli.measuring.enough import enough_damping
from kfac_cli.options.damping import as_option
from kfac_cli.rules.rule import Hit, Need
from kfac_cli.spelling import option


class MaxCondition(CheckRule[DampedCase]):
    """A condition number is above the limit that you set.

    It needs --max-condition. The condition number is the greatest eigenvalue over the least, of
    what is inverted, and with its damping if one is known.

    Why it matters: The inverse amplifies noise along the flattest direction by that much more than
    along the steepest.

    Example: Eigenvalues from 1e-9 to 10 give 1e10. A damping of 1e-3 brings that down to 1e4.

    What to do: Use the finding's `damping`, or its `relative_damping` under --relative-damping,
    which is just above the least that meets the limit. Or clamp the eigenvalues with
    `kfac regularize`.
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
        evidence = f"condition number {condition:.4g} {at}, above the limit of {limit:g}"
        given = case.settings.damping
        enough = enough_damping(case.under, limit, relative=given is not None and given.relative)
        if enough.advised:
            evidence += f"; {as_option(enough.advised)} meets it"
            if isinstance(case, LayerCase):
                evidence += f" in {case.settings.mode} mode"
        return SpectrumHit(
            evidence,
            "Some directions have almost no curvature, and the inverse amplifies their noise.",
            _remedy(case),
            gravity=condition / limit,
            damping=enough.damping,
            relative_damping=enough.relative_damping,
        )


def _remedy(case: DampedCase) -> str:
    given = case.settings.damping
    if given is None:
        return f"Give {option('damping')}, to hold the limit against what is inverted."
    if given.relative and case.mean_eigenvalue <= 0:
        return "A relative damping adds nothing to it, so use an absolute one."
    if isinstance(case, FactorCase):
        return "Raise the damping, or clamp with `kfac regularize --max-condition`."
    return "Raise the damping."
