"""Rules on the eigenvalues of factors and layers."""

import math

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.subjects import (
    Case,
    CorrectedCase,
    FactorCase,
    Hit,
    LayerCase,
    MatrixCase,
    Rule,
    inverted,
)
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.norms import ratio
from kfac_cli.numerics.precision import EPS, HALF, coarsest
from kfac_cli.numerics.spectra.damping import working_damping
from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.numerics.spectra.profile import Profile
from kfac_cli.options.damping import as_option
from kfac_cli.spelling import option
from kfac_cli.text import count, some

FLAT = 1.1
# The fewest equal eigenvalues that are worth a word. GPUs use another solver up to this width.
REPEATED = 32


def _rank(subject: MatrixCase | LayerCase) -> str:
    size = math.prod(side.measured.profile.size for side in subject.sides)
    return "" if subject.rank in (None, size) else f"; rank {subject.rank} of {size}"


def _precision(subject: MatrixCase | LayerCase) -> str:
    return coarsest(side.measured.profile.precision for side in subject.sides)


def _swamped(subject: MatrixCase | LayerCase, damping: Damping) -> str:
    """The share of each spectrum that lies under what `damping` adds to it."""
    layer = subject.within if isinstance(subject, FactorCase) else subject
    shares = {}
    if isinstance(layer, LayerCase):
        *added, on_product = layer.product.shifts(damping, layer.settings.mode)
        # Under exact damping, an eigenvalue is swamped beside a typical one of the other factor.
        means = [side.measured.profile.mean_eigenvalue for side in layer.sides[::-1]]
        levels = [
            ratio(on_product, mean) or shift for mean, shift in zip(means, added, strict=True)
        ]
        shares = dict(zip(("A's", "G's"), zip(layer.sides, levels, strict=True), strict=True))
    elif isinstance(subject, MatrixCase):
        shares = {"its": (subject, damping.shift(subject.measured.profile.mean_eigenvalue))}
    told = [
        f"{(values < level).mean():.0%} of {name}"
        for name, (side, level) in shares.items()
        if (values := side.measured.eigenvalues) is not None
    ]
    return f", and swamps {' and '.join(told)} eigenvalues" if told else ""


class Indefinite(Rule):
    name = "indefinite"
    severity = "error"
    remedy = "Check the sign, decay and type of the update. `kfac regularize` can clamp it."

    def test(self, case: Case) -> Hit | None:
        if not isinstance(case, FactorCase):
            return None
        found, profile = case.measured.damped(), case.measured.profile
        if found.status is not Status.INDEFINITE or found.low is None:
            return None
        evidence = (
            f"smallest eigenvalue {found.low:.3g} beside a largest of {found.high:.3g}, and "
            f"{profile.precision} rounding explains {-case.measured.negative_floor:.2g}"
        )
        if case.measured.hidden_negative:
            evidence += f" among its other features, as {outliers_of(profile)}"
        gravity = -found.low / profile.frobenius
        if profile.precision not in HALF and -found.low < 2 * EPS["bfloat16"] * profile.frobenius:
            cause = "It may have been summed in a narrower type and widened before saving."
            return Hit(
                evidence,
                cause,
                f"If so, name that type with {option('precision')}. {self.remedy}",
                gravity=gravity,
            )
        return Hit(evidence, "A sum of outer products has no negative eigenvalue.", gravity=gravity)


class NotInvertible(Rule):
    name = "not-invertible"
    severity = "error"

    def test(self, case: Case) -> Hit | None:
        if case.settings.damping is None or not (subject := inverted(case)):
            return None
        found = subject.damped
        if found.invertible or found.low is None:
            return None
        if isinstance(subject, LayerCase):
            works = subject.product.working_damping(case.settings.mode)
            share = subject.product.working_damping(case.settings.mode, relative=True)
            how = f" in {case.settings.mode} mode"
        else:
            works = working_damping(subject.measured)
            share = working_damping(subject.measured, relative=True)
            how = ""
        relative = case.settings.damping.relative
        advised = share if relative else works
        evidence = (
            f"at damping {subject.damping:g} the smallest eigenvalue is "
            f"{found.low:.3g}{_rank(subject)}; "
        )
        if advised is None:
            evidence += "its mean eigenvalue is not positive, so no relative damping works"
            remedy = "Mend the factor."
        else:
            evidence += f"{as_option(advised)} works{how}{_swamped(subject, advised)}"
            remedy = self._remedy(subject)
        return Hit(
            evidence,
            "The damping does not lift it to positive definite, so its inverse fails or explodes.",
            remedy,
            damping=works.amount if advised and works else None,
            relative_damping=share.amount if relative and share else None,
            rank=subject.rank,
            gravity=math.inf if advised is None else advised.amount,
        )

    def _remedy(self, subject: MatrixCase | LayerCase) -> str:
        if any(side.measured.damped().status is Status.INDEFINITE for side in subject.sides):
            return "Mend what makes the eigenvalues negative: more damping only hides that."
        if _precision(subject) in HALF and not isinstance(subject, CorrectedCase):
            return (
                f"{_precision(subject)}'s rounding is what it must outweigh, so accumulate in "
                "float32, or else raise the damping."
            )
        return "Raise the damping."


class MaxCondition(Rule):
    name = "max-condition"
    severity = "error"
    remedy = "Raise the damping, or clamp with `kfac regularize --max-condition`."

    def test(self, case: Case) -> Hit | None:
        if (limit := case.settings.max_condition) is None or not (subject := inverted(case)):
            return None
        if not (condition := subject.damped.condition) > limit:
            return None
        at = f"at damping {subject.damping:g}" if subject.damping else "undamped"
        remedy = None if isinstance(subject, FactorCase) else "Raise the damping."
        if case.settings.damping is None:
            remedy = f"Give {option('damping')}, to hold the limit against what is inverted."
        return Hit(
            f"condition number {condition:.4g} {at}, above the limit of {limit:g}",
            "Some directions have almost no curvature, and the inverse amplifies their noise.",
            remedy,
            gravity=condition / limit,
        )


class DampingInNoise(Rule):
    name = "damping-in-noise"
    severity = "warning"

    def test(self, case: Case) -> Hit | None:
        if case.settings.damping is None or not (subject := inverted(case)):
            return None
        if (found := subject.damped).status is not Status.NEAR_SINGULAR or found.low is None:
            return None
        if isinstance(subject, MatrixCase):
            low, floor, whose = found.low, subject.measured.profile.floor, "the"
        elif subject.shifts.product:
            low, floor, whose = found.low, subject.product.floor, "the"
        else:
            damped = zip(subject.product, subject.shifts, ("A's", "G's"), strict=False)
            ends = (
                (x.damped(shift).low or 0.0, x.profile.floor, name) for x, shift, name in damped
            )
            low, floor, whose = min(ends, key=lambda end: ratio(*end[:2]))
        precision = _precision(subject)
        wider = {"float64": "", "float32": ", or invert in float64"}.get(
            precision, ", or accumulate in float32"
        )
        evidence = (
            f"at damping {subject.damping:g} {whose} smallest eigenvalue is {low:.3g}, within the "
            f"noise floor {floor:.3g}{_rank(subject)}"
        )
        if isinstance(subject, MatrixCase) and subject.measured.profile.outliers:
            evidence += f"; {outliers_of(subject.measured.profile)}"
        return Hit(
            evidence,
            f"It is positive definite only by less than {precision}'s rounding, so an inverse in "
            "that type is unreliable.",
            f"Raise the damping until that eigenvalue clears the floor{wider}.",
            rank=subject.rank,
            gravity=ratio(floor, low),
        )


class Singular(Rule):
    name = "singular"
    severity = "warning"
    remedy = (
        f"Damping is the usual answer: give {option('damping')} to check the value that you train "
        "with."
    )

    def test(self, case: Case) -> Hit | None:
        if not isinstance(case, FactorCase) or case.settings.damping is not None:
            return None
        found, profile, rank = case.damped, case.measured.profile, case.rank
        # An all-zero factor has a rule of its own.
        empty = not profile.frobenius and not case.stacked and "zero" not in case.settings.ignore
        if (
            found.status not in (Status.SINGULAR, Status.NEAR_SINGULAR)
            or found.low is None
            or empty
        ):
            return None
        if profile.dead_rows:
            evidence = f"{count(len(profile.dead_rows), 'dead row')} ({some(profile.dead_rows, 8)})"
        else:
            evidence = (
                f"smallest eigenvalue {found.low:.3g}, within the noise floor {profile.floor:.3g}"
            )
        if profile.outliers:
            evidence += f"; {outliers_of(profile)}"
        evidence += _rank(case)
        nulls = 0 if rank is None else profile.size - rank
        cause, remedy = self._cause(case, nulls), None
        if self._many_repeat(profile, nulls):
            evidence += f", so {nulls} eigenvalues repeat"
            cause += (
                " A GPU's eigensolver can fail on so many equal eigenvalues, which damping does "
                "not cure."
            )
            wider = "" if profile.precision == "float64" else " or in float64"
            remedy = f"If it does, solve on the CPU{wider}."
        elif case.in_optimiser:
            remedy = "The optimiser's own epsilon covers it."
        return Hit(evidence, cause, remedy, rank=rank, gravity=nulls / profile.size)

    def _cause(self, case: FactorCase, nulls: int) -> str:
        profile = case.measured.profile
        if case.rank is None:
            return "This is common in healthy training. `kfac spectrum` gives its rank."
        if not nulls:
            return (
                "It has full rank, but its features are on very different scales. Cholesky "
                f"copes with that, and an eigensolver in {profile.precision} does not."
            )
        if self._many_repeat(profile, nulls - len(profile.dead_rows)):
            return "The matrix is sound, but has seen few samples."
        if nulls == len(profile.dead_rows):
            return "Dead units cause it, and are common in healthy training."
        return "This is common in healthy training: dead units, softmax or few samples cause it."

    def _many_repeat(self, profile: Profile, nulls: int) -> bool:
        return nulls >= REPEATED and nulls > profile.size / 2 and profile.precision not in HALF


class Flat(Rule):
    name = "flat"
    severity = "warning"
    remedy = "Lower the damping, or check the factors' scale against `kfac factors`."

    def test(self, case: Case) -> Hit | None:
        if case.settings.damping is None or not isinstance(case, LayerCase | MatrixCase):
            return None
        if isinstance(case, FactorCase):
            return self._factor(case)
        if not case.damped.condition < FLAT:
            return None
        largest = math.prod(side.measured.damped().high or 0.0 for side in case.sides)
        what = "of G (x) A " if isinstance(case, LayerCase) else ""
        return Hit(
            f"damped condition number {case.damped.condition:.4g}: the largest eigenvalue {what}is "
            f"{largest:.3g} and the damping {case.damping:g}",
            "The step is plain SGD: the damping swamps the curvature, or the factors are still "
            "the identity that they started from.",
            gravity=ratio(case.damping, largest),
        )

    def _factor(self, case: FactorCase) -> Hit | None:
        largest, alone = case.measured.damped().high or 0.0, not case.judged_as_layer
        if not (
            alone and case.settings.mode is DampingMode.FACTOR and case.measured.profile.size > 1
        ):
            return None
        # Where the whole layer is flat, one finding says so.
        if not 0 < largest < (FLAT - 1) * case.damping or (case.within and self.test(case.within)):
            return None
        return Hit(
            f"its largest eigenvalue is {largest:.3g}, far under the damping {case.damping:g}",
            "The damping swamps this factor, so it has no say in the step."
            + (
                ""
                if case.in_optimiser
                else " G from a mean loss is too small by the batch size squared."
            ),
            "Lower the damping." if case.in_optimiser else None,
            gravity=case.damping / largest,
        )
