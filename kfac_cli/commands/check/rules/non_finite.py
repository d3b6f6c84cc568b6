"""The rule `non-finite`."""

from kfac_cli.commands.check.company import Scanned, bad_values_of
from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    ArrayCase,
    Company,
    DerivedCase,
    FactorCase,
)
from kfac_cli.commands.check.wording import more_samples, samples_clause
from kfac_cli.numerics.finite import BadValues
from kfac_cli.refusals import describe_bad_values
from kfac_cli.rules.rule import Hit

SPREAD = "Several arrays hold such values, as when a run diverges or a loss scale overflows."
ALONE = "No other array that was read holds one, so the file does not show the cause."
SETTING = "It is one of the optimiser's settings, so it may spoil the next step."
RESET_SETTING = "Check the schedule or the code that sets it, and set it anew before you resume."
WRITER = "Check the code that writes this array, and whether an earlier save has it too."


class NonFinite(CheckRule[Scanned]):
    """An array holds NaN, or an Inf that is not meant.

    Every selected array is searched, and so are an optimiser's settings. Inf is meant in an
    attention mask, in a limit such as `max_grad_norm`, and in a trainer's bookkeeping, such as a
    best loss so far. NaN is never meant. A cause is named only where the file shows one: a run that
    diverges spoils several arrays, and an expert that saw no token in calibration spoils only its
    own scale.

    Why it matters: One such value spreads to the whole update, and makes `eigh` or Cholesky fail
    with a message that names no layer.

    Example: A float16 factor that sums 300 activations of 16 reaches 76,800. That is past 65,504,
    the largest float16, so it is stored as Inf.

    What to do: In float16, accumulate in float32. Otherwise let `kfac history` find the first step
    where it appears, and restart from before that.
    """

    name = "non-finite"
    order = 10
    severity = "error"
    subject = Scanned
    remedy = "Find the first step and layer where it appears, and restart from before that."

    def test(self, case: Scanned) -> Hit | None:
        bad = bad_values_of(case)
        if not bad.total:
            return None
        evidence = describe_bad_values(bad)
        if isinstance(case, ArrayCase) and case.is_setting:
            return Hit(evidence, SETTING, RESET_SETTING, gravity=3)
        if case.company is Company.IDLE_EXPERT:
            cause = (
                "The other experts' scales are finite, and so is all else. This one probably saw "
                "no token in calibration, and so had no range to take a scale from."
            )
            return Hit(evidence, cause, more_samples(case))
        if isinstance(case, FactorCase) and case.samples == 0:
            cause = "A mean over no samples is 0 / 0."
            return Hit(evidence + samples_clause(case), cause, more_samples(case), gravity=2)
        # The gravity puts first the array where it is likeliest to have begun.
        if _type_of(case) == "float16" and bad.total > bad.nans:
            what = "The sum" if isinstance(case, FactorCase) else "A value"
            cause = f"{what} probably passed 65,504, the largest float16."
            return Hit(evidence, cause, "Accumulate in float32.", gravity=3)
        if isinstance(case, DerivedCase) and case.sound_factors:
            cause = "Its factor is finite, so the fault came in deriving this."
            return Hit(evidence, cause, "Derive it anew, on the CPU or in float64.", gravity=2)
        if isinstance(case, FactorCase):
            return _of_factor(case, bad, evidence)
        gravity = 1 if isinstance(case, ArrayCase) else 0
        if case.company is Company.SPREAD:
            return Hit(evidence, SPREAD, gravity=gravity)
        return Hit(evidence, ALONE, WRITER, gravity=gravity)


def _type_of(case: Scanned) -> str:
    if isinstance(case, DerivedCase):
        return case.array.dtype
    if isinstance(case, ArrayCase):
        return case.dtype
    return case.profile.precision


def _of_factor(case: FactorCase, bad: BadValues, evidence: str) -> Hit:
    """Return the hit for a factor [n, n], by how many of its entries are spoilt."""
    if case.company is Company.SPREAD:
        return Hit(evidence, SPREAD, gravity=2)
    # One value of a sample enters a whole row and a whole column of x x^T.
    if bad.total >= 2 * case.profile.size - 1:
        cause = "It probably summed an activation or a gradient that was not finite."
        return Hit(evidence, cause, gravity=2)
    if not bad.nans:
        cause = "A product or its sum probably overflowed."
        return Hit(evidence, cause, "Accumulate in a wider type, or scale down.", gravity=2)
    return Hit(evidence, ALONE, WRITER, gravity=2)
