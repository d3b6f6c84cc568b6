"""The rule `low-precision`."""

from kfac_cli.commands.check.rule import ArrayHit, CheckRule
from kfac_cli.commands.check.subjects import (
    FactorCase,
    ParameterCase,
)
from kfac_cli.numerics.precision import EPS, HALF
from kfac_cli.rules.rule import Hit


class LowPrecision(CheckRule[FactorCase | ParameterCase]):
    """A factor, a second moment or a counter is in a type that is too narrow for it.

    It fires on a factor in float16 or bfloat16, and gives their rounding beside the mean
    eigenvalue. It fires on a second moment in float16, where the square of a gradient under 2e-4 is
    zero, and on a counter that is so high that its type cannot add 1. Weights and first moments in
    bfloat16 are ordinary.

    Why it matters: Eigenvalues smaller than the rounding are noise, and may be negative. The
    damping must outweigh them.

    Example: bfloat16 keeps 8 bits of each entry, so beside a largest eigenvalue of 100, all those
    under about 0.4 mean nothing.

    What to do: Accumulate and store the factors in float32.
    """

    name = "low-precision"
    order = 140
    severity = "warning"
    subject = FactorCase | ParameterCase
    remedy = "Accumulate and store the factors in float32."

    def test(self, case: FactorCase | ParameterCase) -> Hit | None:
        if isinstance(case, ParameterCase):
            return _of_second_moment(case) or _of_counter(case)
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


def _of_second_moment(case: ParameterCase) -> Hit | None:
    for entry in (case.moments.second, *case.moments.squares):
        if entry and entry.array.dtype == "float16":
            return ArrayHit(
                "a second moment is stored in float16",
                "The square of a gradient under 2e-4 is zero there, so after a resume such entries "
                "take huge steps.",
                "Keep and save the optimiser's state in float32.",
                array=entry,
            )
    return None


def _of_counter(case: ParameterCase) -> Hit | None:
    counter = case.moments.counter
    step = case.layer.schedule.step
    if not counter or step is None or counter.array.dtype not in EPS:
        return None
    # From 2 / eps on, neighbouring numbers of the type are 2 apart.
    most = round(2 / EPS[counter.array.dtype])
    if step < most:
        return None
    return ArrayHit(
        f"the step counter is {step} in {counter.array.dtype}, which cannot count past {most}",
        "It has stopped, and with it the bias correction and any schedule that reads it.",
        "Keep the counter as an integer, and leave it out when the state is cast.",
        array=counter,
    )
