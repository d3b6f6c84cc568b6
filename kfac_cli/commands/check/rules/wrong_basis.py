"""The rule `wrong-basis`."""

from kfac_cli.commands.check.derived_rule import DerivedRule, wrong_shape
from kfac_cli.commands.check.subjects import (
    DerivedCase,
)
from kfac_cli.commands.check.wording import (
    FOREIGN,
    since_refresh,
)
from kfac_cli.numerics.derived.verdicts import Flaw
from kfac_cli.rules.rule import Hit


class WrongBasis(DerivedRule):
    """An eigenbasis Q does not diagonalise its factor M.

    It fires when more of Q^T M Q lies off the diagonal than rounding explains. An optimiser's basis
    lags behind its factor, so there it fires only on a refresh, or if Q^T fits far better than Q.

    Why it matters: The update is scaled along the wrong directions, though it stays finite and
    training may limp on.

    Example: NumPy's `eigh` returns eigenvectors in columns. Code that takes its rows saves Q^T.

    What to do: Look for a transpose, or for another layer's basis.
    """

    name = "wrong-basis"
    order = 70
    roles = ("eigenvectors",)

    def describe(self, case: DerivedCase) -> Hit | None:
        verdict = case.verdict
        evidence = f"a share of {verdict.size:.2g} of Q^T M Q lies off the diagonal"
        if verdict.flaw is Flaw.SHAPE:
            return wrong_shape(case)
        if verdict.flaw is Flaw.TRANSPOSED:
            evidence += f", but only {verdict.limit:.2g} with Q transposed"
            return Hit(evidence, "Its eigenvectors are in rows.", "Store them in columns.")
        if verdict.flaw is Flaw.UNFIT:
            evidence += f", and rounding explains {verdict.limit:.2g}"
            return Hit(since_refresh(case) + evidence, FOREIGN)
        return None
