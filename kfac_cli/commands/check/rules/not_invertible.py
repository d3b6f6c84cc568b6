"""The rule `not-invertible`."""

import math

from kfac_cli.commands.check.rule import CheckRule, SpectrumHit
from kfac_cli.commands.check.subjects import (
    CorrectedCase,
    DampedCase,
    FactorCase,
    LayerCase,
    MatrixCase,
)
from kfac_cli.commands.check.wording import (
    precision_of,
    rank_clause,
)
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.norms import ratio
from kfac_cli.numerics.precision import HALF
from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.options.damping import as_option
from kfac_cli.rules.rule import Hit, Need


class NotInvertible(CheckRule[DampedCase]):
    """With its damping added, a factor or layer is not positive definite.

    It needs a damping: given, in the config, or recorded by the library. It judges what is
    inverted, which is each factor in `factor` mode, and the whole layer under `pi`, `exact` and
    EK-FAC. A factor that is all zeros is left to `zero`, and no damping is advised for it. A norm
    layer's dead channel under a relative damping is only a warning.

    Why it matters: Cholesky fails on such a matrix, and a general inverse explodes.

    Example: A factor whose least eigenvalue is -0.002 still has -0.001 at a damping of 0.001. The
    finding gives 0.003, a round value near the least that works.

    What to do: Use the finding's `damping`, or its `relative_damping` under --relative-damping. In
    16 bits, accumulate in float32.
    """

    name = "not-invertible"
    order = 100
    severity = "error"
    subject = DampedCase
    needs = frozenset({Need.EIGENVALUES})

    def test(self, case: DampedCase) -> Hit | None:
        given = case.settings.damping
        if given is None or not case.is_inverted or case.is_left_to_zero:
            return None
        if case.damped.invertible or case.damped.low is None:
            return None
        if not all(side.profile.frobenius for side in case.sides):
            return _of_zero_matrix(case)
        evidence = (
            f"at damping {case.damping:g} the smallest eigenvalue is "
            f"{case.damped.low:.3g}{rank_clause(case)}; "
        )
        cause = (
            "The damping does not lift it to positive definite, so its inverse fails or explodes."
        )
        advised = case.working_damping(given.relative)
        if advised is None:
            evidence += "its mean eigenvalue is not positive, so no relative damping works"
            remedy = "Mend the factor."
            return SpectrumHit(evidence, cause, remedy, gravity=math.inf, rank=case.rank)
        evidence += f"{as_option(advised)} works"
        if isinstance(case, LayerCase):
            evidence += f" in {case.settings.mode} mode"
        absolute = case.working_damping(relative=False)
        return SpectrumHit(
            evidence + _swamped(case, advised),
            cause,
            _remedy(case),
            gravity=advised.amount,
            rank=case.rank,
            damping=absolute.amount if absolute else None,
            relative_damping=advised.amount if advised.relative else None,
        )


def _of_zero_matrix(case: DampedCase) -> Hit:
    """Return the hit for zeros that `zero` passes, such as one dead member of a stack."""
    given = case.settings.damping
    if case.layer and case.layer.is_norm and given and given.relative:
        # The fault is not in F: any ReLU that is never active leaves its channel at zero.
        return SpectrumHit(
            "it is all zeros, so a share of its own mean eigenvalue adds nothing to it",
            "This channel had no gradient, which is common in healthy training.",
            "Damp a norm layer by an absolute amount, or leave such channels out.",
            gravity=0.0,
            rank=case.rank,
            severity="warning",
        )
    what = "one of its factors" if isinstance(case, LayerCase) else "it"
    return SpectrumHit(
        f"{what} is all zeros, and its damping comes to {case.damping:g}",
        "There is no curvature to invert, and a damping would only stand in for it.",
        "Give it data, or leave it out of the inversion.",
        gravity=math.inf,
        rank=case.rank,
    )


def _remedy(case: DampedCase) -> str:
    if any(side.measured.damped().status is Status.INDEFINITE for side in case.sides):
        return "Mend what makes the eigenvalues negative: more damping only hides that."
    if precision_of(case) in HALF and not isinstance(case, CorrectedCase):
        return (
            f"{precision_of(case)}'s rounding is what it must outweigh, so accumulate in "
            "float32, or else raise the damping."
        )
    return "Raise the damping."


def _swamped(case: DampedCase, damping: Damping) -> str:
    """Return a clause with the share of each spectrum that lies under what `damping` adds to it."""
    shares = []
    for whose, matrix, level in _levels(case, damping):
        eigenvalues = matrix.measured.eigenvalues
        if eigenvalues is not None:
            shares.append(f"{(eigenvalues < level).mean():.0%} of {whose}")
    if not shares:
        return ""
    return f", and swamps {' and '.join(shares)} eigenvalues"


def _levels(case: DampedCase, damping: Damping) -> list[tuple[str, MatrixCase, float]]:
    """Return each matrix of `case`, or of its layer, with the level that `damping` swamps."""
    layer = case.within if isinstance(case, FactorCase) else case
    if not isinstance(layer, LayerCase):
        return [("its", side, damping.shift(side.mean_eigenvalue)) for side in case.sides]
    shifts = layer.product.shifts(damping, layer.settings.mode)
    # Under exact damping, an eigenvalue is swamped beside a typical one of the other factor.
    return [
        ("A's", layer.a, ratio(shifts.product, layer.g.mean_eigenvalue) or shifts.a),
        ("G's", layer.g, ratio(shifts.product, layer.a.mean_eigenvalue) or shifts.g),
    ]
