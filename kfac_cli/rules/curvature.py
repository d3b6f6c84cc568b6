"""Rules on the eigenvalues of factors and layers."""

import math

from kfac_cli.choices import DampingMode
from kfac_cli.core.precision import EPS, HALF
from kfac_cli.core.spectra.damping import working_damping
from kfac_cli.core.spectra.measurements import Status
from kfac_cli.rules.cases import Case, FactorCase, Hit, LayerCase, Rule
from kfac_cli.spelling import option
from kfac_cli.text import count, some

FLAT = 1.1


def _inverted(case: Case) -> FactorCase | LayerCase | None:
    """`case`, if it is what the optimiser inverts: a factor, or under pi and exact a layer."""
    if isinstance(case, LayerCase) and case.settings.mode is not DampingMode.FACTOR:
        return case
    return case if isinstance(case, FactorCase) and not case.judged_as_layer else None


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
            f"{profile.precision} rounding explains {-profile.floor:.2g}"
        )
        if profile.precision not in HALF and -found.low < 2 * EPS["bfloat16"] * profile.frobenius:
            cause = "It may have been summed in a narrower type and widened before saving."
            return Hit(
                evidence, cause, f"If so, name that type with {option('precision')}. {self.remedy}"
            )
        return Hit(evidence, "A sum of outer products has no negative eigenvalue.")


class NotInvertible(Rule):
    name = "not-invertible"
    severity = "error"
    remedy = "Raise the damping, or accumulate the factors in a wider type."

    def test(self, case: Case) -> Hit | None:
        subject, damping = _inverted(case), case.settings.damping
        if subject is None or damping is None:
            return None
        found = subject.damped
        if found.invertible or found.low is None:
            return None
        if isinstance(subject, LayerCase):
            works, how = subject.layer.working_damping(case.settings.mode), case.settings.mode
        else:
            works, how = working_damping(subject.measured), DampingMode.FACTOR
        return Hit(
            f"at damping {damping:g} the smallest eigenvalue is {found.low:.3g}; "
            f"{option('damping', works)} works"
            + ("" if how is DampingMode.FACTOR else f" in {how} mode"),
            "The damping does not lift it to positive definite, so its inverse fails or explodes.",
            damping=works,
        )


class MaxCondition(Rule):
    name = "max-condition"
    severity = "error"
    remedy = "Raise the damping, or clamp with `kfac regularize --max-condition`."

    def test(self, case: Case) -> Hit | None:
        subject, limit = _inverted(case), case.settings.max_condition
        if subject is None or limit is None or not subject.damped.condition > limit:
            return None
        damping = case.settings.damping
        at = f"at damping {damping:g}" if damping else "undamped"
        return Hit(
            f"condition number {subject.damped.condition:.4g} {at}, above the limit of {limit:g}",
            "Some directions have almost no curvature, and the inverse amplifies their noise.",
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
        found, profile = case.damped, case.measured.profile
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
        cause = "This is common in healthy training: dead units, softmax or few samples cause it."
        return Hit(evidence, cause)


class Flat(Rule):
    name = "flat"
    severity = "warning"
    remedy = "Lower the damping, or check the factors' scale against `kfac factors`."

    def test(self, case: Case) -> Hit | None:
        if not isinstance(case, LayerCase) or case.settings.damping is None:
            return None
        if not case.damped.condition < FLAT:
            return None
        largest = math.prod(side.damped().high or 0.0 for side in case.layer)
        return Hit(
            f"damped condition number {case.damped.condition:.4g}: the largest eigenvalue of "
            f"G (x) A is {largest:.3g} and the damping {case.settings.damping:g}",
            "The step is plain SGD: the damping swamps the curvature, or the factors are still "
            "the identity that they started from.",
        )
