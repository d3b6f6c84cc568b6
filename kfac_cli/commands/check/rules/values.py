"""Rules on the stored values, which need no eigenvalues."""

from kfac_cli.commands.check.subjects import (
    ArrayCase,
    Case,
    DerivedCase,
    FactorCase,
    Hit,
    MissingCase,
    Rule,
    StackCase,
)
from kfac_cli.numerics.precision import EPS, HALF, symmetry_tolerance
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.refusals import describe_bad_values
from kfac_cli.spelling import option
from kfac_cli.text import dims


class NonFinite(Rule):
    name = "non-finite"
    severity = "error"
    remedy = "Find the first step and layer where it appears, and restart from before that."
    sees_weights = True

    def test(self, case: Case) -> Hit | None:
        if isinstance(case, FactorCase):
            bad, dtype = case.measured.profile.bad, case.measured.profile.precision
        elif isinstance(case, ArrayCase):
            bad, dtype = case.bad, case.dtype
        elif isinstance(case, DerivedCase) and case.verdict.bad:
            bad, dtype = case.verdict.bad, case.array.dtype
        else:
            return None
        if not bad.total:
            return None
        # A factor is likelier to be where it began than what is made from it.
        gravity = (
            2 if isinstance(case, FactorCase) and not case.weight else isinstance(case, ArrayCase)
        )
        if dtype == "float16" and bad.total > bad.nans:
            what = "The sum" if gravity == 2 else "A value"
            cause = f"{what} probably passed 65,504, the largest float16."
            return Hit(describe_bad_values(bad), cause, "Accumulate in float32.", gravity=3)
        if isinstance(case, DerivedCase) and case.sound_factors:
            cause = "Its factor is finite, so the fault came in deriving this."
            return Hit(
                describe_bad_values(bad),
                cause,
                "Derive it anew, on the CPU or in float64.",
                gravity=2,
            )
        cause = "The activations or gradients diverged, or a loss scale overflowed."
        return Hit(describe_bad_values(bad), cause, gravity=gravity)


class Missing(Rule):
    name = "missing"
    severity = "error"

    def test(self, case: Case) -> Hit | None:
        if not isinstance(case, MissingCase):
            return None
        evidence = f"there is no {' or '.join(case.absent)}, though other layers have theirs"
        if case.block and case.block.derived:
            return Hit(
                evidence,
                "The run that derives them stopped early or left it out.",
                "Run that again.",
            )
        if case.whole:
            return Hit(
                evidence,
                "Its hooks never ran: the layer is unused, or its weight is used without "
                "calling it, "
                "as attention does with out_proj.",
                "Call the layer, or have the library skip it.",
            )
        cause = "Only one of its two hooks has run."
        return Hit(evidence, cause, "Check that the layer gets a gradient.", "warning")


class Asymmetric(Rule):
    name = "asymmetric"
    severity = "error"
    remedy = "Check the code that builds it. `kfac matrix symmetrize` gives (M + M^T) / 2."
    sees_weights = True

    def test(self, case: Case) -> Hit | None:
        if not isinstance(case, FactorCase):
            return None
        profile = case.measured.profile
        if profile.bad.total or profile.symmetric:
            return None
        evidence = f"||M - M^T|| / ||M|| is {profile.asymmetry:.3g}"
        if profile.shape[0] != profile.shape[1]:
            evidence = f"it is {dims(profile.shape)}, not square"
        if case.weight:
            cause = "Such an array is probably a weight and not a factor, so it gets no other rule."
            return Hit(
                evidence,
                cause,
                f"{option('select')} or {option('exclude')} leaves it out.",
                "warning",
            )
        tolerance = symmetry_tolerance(profile.size, profile.precision)
        evidence += f", and {profile.precision} rounding explains {tolerance:.2g}"
        if profile.asymmetry <= 2 * EPS["bfloat16"]:
            cause = "It may have been summed in a narrower type and widened before saving."
            return Hit(
                evidence, cause, f"If so, name that type with {option('precision')}. {self.remedy}"
            )
        if profile.asymmetry > WEIGHT_ASYMMETRY:
            return Hit(
                evidence,
                "It may be one triangle, eigenvectors, a weight or a gradient.",
                gravity=profile.asymmetry,
            )
        return Hit(
            evidence,
            "Its two sides may come from different samples or steps.",
            gravity=profile.asymmetry,
        )


class Zero(Rule):
    name = "zero"
    severity = "error"
    remedy = "Check that the hooks are registered, and that the layer runs and gets a gradient."

    def test(self, case: Case) -> Hit | None:
        # One empty member of a stack is only a dead channel.
        if isinstance(case, FactorCase) and not case.stacked:
            profiles = [case.measured.profile]
        elif isinstance(case, StackCase):
            profiles = [member.measured.profile for member in case.members]
        else:
            return None
        if any(profile.frobenius for profile in profiles):
            return None
        if case.in_optimiser and case.block and case.block.schedule.step == 0:
            return None  # it has yet to take a step
        entries = len(profiles) * profiles[0].size ** 2
        evidence = f"every entry is zero ({entries} of {entries})"
        if case.in_optimiser:
            return Hit(
                evidence,
                "This parameter has had no gradient.",
                f"If it is frozen on purpose, leave it out with {option('exclude')}.",
            )
        return Hit(evidence, "No curvature was recorded.")


class LowPrecision(Rule):
    name = "low-precision"
    severity = "warning"
    remedy = "Accumulate and store the factors in float32."

    def test(self, case: Case) -> Hit | None:
        if not isinstance(case, FactorCase) or case.measured.profile.precision not in HALF:
            return None
        profile = case.measured.profile
        evidence = (
            f"{'stored' if profile.dtype == profile.precision else 'summed'} in {profile.precision}"
        )
        if profile.mean_eigenvalue > 0:
            evidence += (
                f", whose rounding ({profile.floor:.3g}) is "
                f"{100 * profile.floor / profile.mean_eigenvalue:.3g}% of the mean eigenvalue"
            )
        return Hit(
            evidence,
            "Eigenvalues smaller than the rounding are noise, and may be negative.",
            gravity=profile.floor / profile.mean_eigenvalue if profile.mean_eigenvalue > 0 else 0.0,
        )
