"""The rule `non-finite`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    ArrayCase,
    DerivedCase,
    FactorCase,
    WeightCase,
)
from kfac_cli.refusals import describe_bad_values
from kfac_cli.rules.rule import Hit

Scanned = FactorCase | WeightCase | ArrayCase | DerivedCase
DIVERGED = "The activations or gradients diverged, or a loss scale overflowed."


class NonFinite(CheckRule[Scanned]):
    """An array holds NaN, or an Inf that is not meant.

    Every selected array is searched. Inf is meant in an attention mask and in a trainer's
    bookkeeping, such as a best loss so far. NaN is never meant.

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
        if isinstance(case, DerivedCase):
            bad, dtype = case.verdict.bad, case.array.dtype
        elif isinstance(case, ArrayCase):
            bad, dtype = case.bad, case.dtype
        else:
            bad, dtype = case.profile.bad, case.profile.precision
        if bad is None or not bad.total:
            return None
        evidence = describe_bad_values(bad)
        # The gravity puts first the array where it is likeliest to have begun.
        if dtype == "float16" and bad.total > bad.nans:
            what = "The sum" if isinstance(case, FactorCase) else "A value"
            cause = f"{what} probably passed 65,504, the largest float16."
            return Hit(evidence, cause, "Accumulate in float32.", gravity=3)
        if isinstance(case, DerivedCase) and case.sound_factors:
            cause = "Its factor is finite, so the fault came in deriving this."
            return Hit(evidence, cause, "Derive it anew, on the CPU or in float64.", gravity=2)
        if isinstance(case, FactorCase):
            return Hit(evidence, DIVERGED, gravity=2)
        return Hit(evidence, DIVERGED, gravity=1 if isinstance(case, ArrayCase) else 0)
