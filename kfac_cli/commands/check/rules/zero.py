"""The rule `zero`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    FactorCase,
    StackCase,
)
from kfac_cli.commands.check.wording import more_samples, samples_clause
from kfac_cli.rules.rule import Hit
from kfac_cli.spelling import option


class Zero(CheckRule[FactorCase | StackCase]):
    """A factor is all zeros.

    It fires on a factor, a whole stack or a whole parameter. One empty member of a stack is only a
    dead channel. Three kinds are healthy in training, and get a note in its place: a factor in an
    optimiser's first four steps; one behind a weight that is still zero, such as a fresh LoRA's B;
    and that of an expert which has had no token, while other experts have.

    Why it matters: No curvature was recorded, so the update is the gradient over the damping.

    Example: A backward hook that was registered after the last backward pass leaves G at zero.

    What to do: Check that the hooks are registered, and that the layer runs and gets a gradient.
    """

    name = "zero"
    order = 50
    severity = "error"
    subject = FactorCase | StackCase
    remedy = "Check that the hooks are registered, and that the layer runs and gets a gradient."

    def test(self, case: FactorCase | StackCase) -> Hit | None:
        if isinstance(case, FactorCase) and case.stacked:
            return None
        factors = case.members if isinstance(case, StackCase) else [case]
        if any(factor.profile.frobenius for factor in factors):
            return None
        if all(factor.excused for factor in factors):
            return None
        entries = len(factors) * factors[0].profile.size ** 2
        evidence = f"every entry is zero ({entries} of {entries})"
        if case.in_optimiser:
            remedy = f"If it is frozen on purpose, leave it out with {option('exclude')}."
            return Hit(evidence, "This parameter has had no gradient.", remedy)
        counts = {factor.samples for factor in factors}
        if len(counts) == 1:
            evidence += samples_clause(factors[0])
        if counts == {0}:
            return Hit(evidence, "No sample reached it.", more_samples(case))
        return Hit(evidence, "No curvature was recorded.")
