"""What the rules on derived arrays share. `numerics/derived` has already found the flaw."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import DerivedCase
from kfac_cli.rules.rule import Hit, Need
from kfac_cli.text import dims


class DerivedRule(CheckRule[DerivedCase]):
    """A rule that puts into words some flaws of the derived arrays that have one of `roles`."""

    severity = "error"
    subject = DerivedCase
    needs = frozenset({Need.DERIVED})
    remedy = "Derive it anew from the factor."
    roles: ClassVar[tuple[str, ...]]

    def test(self, case: DerivedCase) -> Hit | None:
        if case.role not in self.roles or case.verdict.flaw is None:
            return None
        hit = self.describe(case)
        if hit is None:
            return None
        size = case.verdict.size
        return replace(hit, gravity=size if size > 0 else 1.0)

    @abstractmethod
    def describe(self, case: DerivedCase) -> Hit | None:
        """Return the hit for the flaw of `case`, or None if that flaw is another rule's."""


def wrong_shape(case: DerivedCase) -> Hit:
    """Return the hit for an array whose shape does not fit its layer."""
    evidence = f"it is {dims(case.array.shape)}, which does not fit the rest of its layer"
    return Hit(evidence, "It is transposed, or belongs to another layer.")
