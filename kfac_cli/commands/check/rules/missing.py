"""The rule `missing`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    MissingCase,
)
from kfac_cli.rules.rule import Hit


class Missing(CheckRule[MissingCase]):
    """A layer lacks arrays that the other layers have.

    It fires where a library lists a layer and has saved no factors for it, or no EK-FAC arrays.
    With one factor of the two it is a warning.

    Why it matters: Such a layer gets no curvature, so the library leaves it unpreconditioned or
    never updates it.

    Example: PyTorch's attention uses `out_proj.weight` without calling `out_proj`, so that module's
    hooks never run.

    What to do: Call the layer, or have the library skip it.
    """

    name = "missing"
    order = 20
    severity = "error"
    subject = MissingCase

    def test(self, case: MissingCase) -> Hit | None:
        evidence = f"there is no {' or '.join(case.absent)}, though other layers have theirs"
        if case.layer and case.layer.derived:
            cause = "The run that derives them stopped early or left it out."
            return Hit(evidence, cause, "Run that again.")
        if case.layer and case.layer.covariances:
            cause = "Only one of its two hooks has run."
            return Hit(evidence, cause, "Check that the layer gets a gradient.", "warning")
        cause = (
            "Its hooks never ran: the layer is unused, or its weight is used without calling it, "
            "as attention does with out_proj."
        )
        return Hit(evidence, cause, "Call the layer, or have the library skip it.")
