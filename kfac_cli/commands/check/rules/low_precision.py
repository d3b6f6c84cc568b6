"""The rule `low-precision`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    FactorCase,
)
from kfac_cli.numerics.precision import HALF
from kfac_cli.rules.rule import Hit


class LowPrecision(CheckRule[FactorCase]):
    """A factor is stored or summed in 16 bits.

    It fires on float16 and bfloat16, and gives their rounding beside the mean eigenvalue.

    Why it matters: Eigenvalues smaller than the rounding are noise, and may be negative. The
    damping must outweigh them.

    Example: bfloat16 keeps 8 bits of each entry, so beside a largest eigenvalue of 100, all those
    under about 0.4 mean nothing.

    What to do: Accumulate and store the factors in float32.
    """

    name = "low-precision"
    order = 140
    severity = "warning"
    subject = FactorCase
    remedy = "Accumulate and store the factors in float32."

    def test(self, case: FactorCase) -> Hit | None:
        profile = case.profile
        if profile.precision not in HALF:
            return None
        verb = "stored" if profile.dtype == profile.precision else "summed"
        evidence = f"{verb} in {profile.precision}"
        share = 0.0
        if profile.mean_eigenvalue > 0:
            share = profile.floor / profile.mean_eigenvalue
            amount = f"{100 * share:.3g}% of" if share < 1 else f"{share:.3g} times"
            evidence += f", whose rounding ({profile.floor:.3g}) is {amount} the mean eigenvalue"
        cause = "Eigenvalues smaller than the rounding are noise, and may be negative."
        return Hit(evidence, cause, gravity=share)
