"""The rule `singular`."""

from kfac_cli.commands.check.rule import CheckRule, SpectrumHit
from kfac_cli.commands.check.subjects import (
    FactorCase,
)
from kfac_cli.commands.check.wording import (
    more_samples,
    rank_clause,
    samples_clause,
)
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.numerics.precision import HALF
from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.numerics.spectra.profile import Profile
from kfac_cli.rules.rule import Hit, Need
from kfac_cli.spelling import option
from kfac_cli.text import count, some

# The fewest equal eigenvalues that are worth a word. GPUs use another solver up to this width.
REPEATED = 32


class Singular(CheckRule[FactorCase]):
    """A factor is singular, and no damping is known or its samples were too few.

    It fires when the least eigenvalue is within the noise floor. Dead units, a softmax, few samples
    and a few very large features all cause that in healthy training, so it is a warning.
    An optimiser's factors are only counted in the summary, since its epsilon covers them.
    Under a damping it still fires on a lone Hessian or an expert's factor, if the count saved
    beside it is under its width and its rank confirms that count.

    Why it matters: The factor cannot be inverted without a damping. Where most eigenvalues are
    equal, a GPU's eigensolver may fail, and damping does not cure that.

    Example: A of 512 features, summed over a batch of 64 examples, has rank 64 at most.

    What to do: Give --damping, to check the value that you train with. Where samples were too few,
    collect more.
    """

    name = "singular"
    order = 130
    severity = "warning"
    subject = FactorCase
    needs = frozenset({Need.EIGENVALUES})
    remedy = (
        f"Damping is the usual answer: give {option('damping')} to check the value that you train "
        "with."
    )

    def test(self, case: FactorCase) -> Hit | None:
        if case.in_optimiser or case.is_left_to_zero:
            return None
        if hit := _of_few_samples(case):
            return hit
        if case.settings.damping is not None or case.damped.low is None:
            return None
        if case.damped.status not in (Status.SINGULAR, Status.NEAR_SINGULAR):
            return None
        profile = case.profile
        evidence = _evidence(case)
        nulls = 0 if case.rank is None else profile.size - case.rank
        cause = _cause(case, nulls)
        remedy = None
        if _many_repeat(profile, nulls):
            evidence += f", so {nulls} eigenvalues repeat"
            cause += (
                " A GPU's eigensolver can fail on so many equal eigenvalues, which damping does "
                "not cure."
            )
            wider = "" if profile.precision == "float64" else " or in float64"
            remedy = f"If it does, solve on the CPU{wider}."
        return SpectrumHit(evidence, cause, remedy, gravity=nulls / profile.size, rank=case.rank)


def _of_few_samples(case: FactorCase) -> Hit | None:
    """Return a hit if the saved count is under the width, and no less than the rank.

    A higher rank shows that something else was counted, such as sequences of many tokens.
    """
    width = case.profile.size
    if case.samples is None or case.rank is None or not case.rank <= case.samples < width:
        return None
    unseen = width - case.rank
    return SpectrumHit(
        f"rank {case.rank} of {width}{samples_clause(case)}",
        "It has seen fewer samples than it has features, so in the other directions only a "
        "damping stands in for the curvature.",
        more_samples(case),
        gravity=unseen / width,
        rank=case.rank,
    )


def _evidence(case: FactorCase) -> str:
    profile = case.profile
    if profile.dead_rows:
        evidence = f"{count(len(profile.dead_rows), 'dead row')} ({some(profile.dead_rows, 8)})"
    else:
        evidence = (
            f"smallest eigenvalue {case.damped.low:.3g}, within the noise floor {profile.floor:.3g}"
        )
    if profile.outliers:
        evidence += f"; {outliers_of(profile)}"
    return evidence + rank_clause(case)


def _cause(case: FactorCase, nulls: int) -> str:
    """Return what accounts for a factor's `nulls` eigenvalues that are zero."""
    profile = case.profile
    if case.rank is None:
        return "This is common in healthy training. `kfac spectrum` gives its rank."
    if not nulls:
        return (
            "It has full rank, but its features are on very different scales. Cholesky "
            f"copes with that, and an eigensolver in {profile.precision} does not."
        )
    if _many_repeat(profile, nulls - len(profile.dead_rows)):
        return "The matrix is sound, but has seen few samples."
    if nulls == len(profile.dead_rows):
        return "Dead units cause it, and are common in healthy training."
    return "This is common in healthy training: dead units, softmax or few samples cause it."


def _many_repeat(profile: Profile, nulls: int) -> bool:
    """Return whether most eigenvalues are zero, in a type that is fine enough to tell."""
    return nulls >= REPEATED and nulls > profile.size / 2 and profile.precision not in HALF
