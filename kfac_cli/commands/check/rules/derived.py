"""Rules on what a library derives from its factors, and then applies."""

from abc import abstractmethod
from fractions import Fraction

from kfac_cli.commands.check.subjects import Case, DerivedCase, Hit, Rule
from kfac_cli.numerics.derived.verdicts import Flaw, Verdict
from kfac_cli.numerics.precision import EPS
from kfac_cli.spelling import option
from kfac_cli.text import dims

FOREIGN = "It comes from another layer or step, or the factor was changed after it was derived."


class DerivedRule(Rule):
    severity = "error"
    remedy = "Derive it anew from the factor."
    roles: tuple[str, ...]

    def test(self, case: Case) -> Hit | None:
        if not (isinstance(case, DerivedCase) and case.role in self.roles and case.verdict.flaw):
            return None
        if case.verdict.flaw is Flaw.SHAPE and not isinstance(self, NotOrthogonal):
            evidence = f"it is {dims(case.array.shape)}, which does not fit the rest of its layer"
            return Hit(evidence, "It is transposed, or belongs to another layer.", gravity=1.0)
        hit = self.explain(case, case.verdict)
        size = case.verdict.size
        return hit and hit._replace(gravity=size if size > 0 else 1.0)

    @abstractmethod
    def explain(self, case: DerivedCase, verdict: Verdict) -> Hit | None: ...


def _when(case: DerivedCase) -> str:
    schedule = case.block.schedule if case.block else None
    if not (schedule and schedule.lags and schedule.step is not None):
        return ""
    if schedule.refreshed_at is None:
        return f"at step {schedule.step}, "
    if schedule.fresh:
        return f"on step {schedule.step}, which is a refresh, "
    return f"since the refresh due at step {schedule.refreshed_at}, "


class NotOrthogonal(DerivedRule):
    name = "not-orthogonal"
    roles = ("eigenvectors",)

    def explain(self, case: DerivedCase, verdict: Verdict) -> Hit | None:
        if verdict.flaw is Flaw.ZERO:
            return Hit(
                "every entry is zero",
                "It was never computed, or was lost in a resume, so the update is zero.",
            )
        if verdict.flaw is not Flaw.SKEWED:
            return None
        evidence = (
            f"Q^T Q is {verdict.size:.2g} from the identity, and rounding explains "
            f"{verdict.limit:.2g}"
        )
        if verdict.size < 3 * EPS["bfloat16"]:
            cause = "It may have been rounded to a narrower type and widened before saving."
            return Hit(evidence, cause, f"If so, name that type with {option('precision')}.")
        return Hit(evidence, "Rotating into it and back distorts the gradient.")


class WrongBasis(DerivedRule):
    name = "wrong-basis"
    roles = ("eigenvectors",)

    def explain(self, case: DerivedCase, verdict: Verdict) -> Hit | None:
        evidence = f"a share of {verdict.size:.2g} of Q^T M Q lies off the diagonal"
        if verdict.flaw is Flaw.TRANSPOSED:
            evidence += f", but only {verdict.limit:.2g} with Q transposed"
            return Hit(evidence, "Its eigenvectors are in rows.", "Store them in columns.")
        if verdict.flaw is Flaw.UNFIT:
            return Hit(
                f"{_when(case)}{evidence}, and rounding explains {verdict.limit:.2g}", FOREIGN
            )
        return None


class WrongEigenvalues(DerivedRule):
    name = "wrong-eigenvalues"
    roles = "eigenvalues", "corrected"

    def explain(self, case: DerivedCase, verdict: Verdict) -> Hit | None:
        size, limit = verdict.size, verdict.limit
        if verdict.flaw is Flaw.ZERO:
            cause = "No gradient reached them, so the update is divided by the damping alone."
            return Hit("every entry is zero", cause, "Check the pass that accumulates them.")
        if verdict.flaw is Flaw.NEGATIVE:
            evidence = f"the smallest is {size:.3g} beside a largest of {limit:.3g}"
            if case.role == "corrected":
                return Hit(
                    evidence,
                    "They are means of squares.",
                    "Check their update, and that only the momentum is rotated with the basis.",
                )
            return Hit(evidence, "A sum of outer products has no negative eigenvalue.")
        if verdict.flaw is Flaw.REVERSED:
            evidence = (
                f"they are {size:.2g} off the diagonal of Q^T M Q, and fit it in reverse order"
            )
            return Hit(evidence, "They were sorted, and the basis was not.", "Sort both alike.")
        if verdict.flaw is Flaw.AHEAD:
            return Hit(
                f"{_when(case)}the factor cannot have decayed from them: it falls short by "
                f"{size:.2g} of their size",
                FOREIGN,
            )
        evidence = (
            f"they are {size:.2g} off the diagonal of Q^T M Q, and rounding explains {limit:.2g}"
        )
        return Hit(
            _when(case) + evidence,
            "They are in another order or on another scale than their basis and factor.",
        )


class WrongInverse(DerivedRule):
    name = "wrong-inverse"
    roles = "inverse", "triangle"

    def explain(self, case: DerivedCase, verdict: Verdict) -> Hit | None:
        flaw, size, limit = verdict.flaw, verdict.size, verdict.limit
        if flaw is Flaw.SINGULAR:
            return Hit(
                f"the least entry of its diagonal is {size:.2g} of the greatest",
                "Q^T Q is singular, so one direction is never updated, and PSGD's own update "
                "divides by it.",
                "Go back to an earlier checkpoint, or reset this parameter's Q.",
            )
        if flaw is Flaw.POWER:
            found, due = (Fraction(x).limit_denominator(64) for x in (size, limit))
            evidence = f"it is its factor to the power {found}, where {due} is due"
            return Hit(
                evidence,
                "The exponent is wrong.",
                "Check the order of the tensor, and any override.",
            )
        if flaw is Flaw.ZERO:
            return Hit(
                f"{_when(case)}every entry is zero",
                "It was never computed, or was lost in a resume.",
            )
        if flaw is Flaw.ASYMMETRIC:
            return Hit(f"||X - X^T|| / ||X|| is {size:.2g}", "A power of a factor is symmetric.")
        if flaw is Flaw.NEGATIVE:
            evidence = f"it has an eigenvalue of {size:.3g} beside a largest of {limit:.3g}"
            return Hit(evidence, "A power of a damped factor is positive definite.")
        if flaw is Flaw.AHEAD:
            evidence = (
                "the factor cannot have decayed from the matrix that this inverts: it falls "
                f"short by {size:.2g} of that"
            )
        else:
            evidence = f"the matrix that it inverts is {size:.2g} off the damped factor"
        return Hit(f"{_when(case)}{evidence}, and rounding explains {limit:.2g}", FOREIGN)
