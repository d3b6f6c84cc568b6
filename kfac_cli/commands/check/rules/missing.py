"""The rule `missing`."""

from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    MissingCase,
    StatelessCase,
)
from kfac_cli.rules.rule import Hit
from kfac_cli.text import some


class Missing(CheckRule[MissingCase | StatelessCase]):
    """A layer lacks arrays that the other layers have.

    It fires where a library lists a layer and has saved no factors for it, or no EK-FAC arrays.
    With one factor of the two it is a warning. So it is where some parameters of an optimiser's
    group have no state and others have, since they may be frozen.

    Why it matters: Such a layer gets no curvature, so the library leaves it unpreconditioned or
    never updates it.

    Example: PyTorch's attention uses `out_proj.weight` without calling `out_proj`, so that module's
    hooks never run.

    What to do: Call the layer, or have the library skip it.
    """

    name = "missing"
    order = 20
    severity = "error"
    subject = MissingCase | StatelessCase

    def test(self, case: MissingCase | StatelessCase) -> Hit | None:
        if isinstance(case, StatelessCase):
            return _of_group(case)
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


def _of_group(case: StatelessCase) -> Hit | None:
    remedy = "If they train, gather every rank's state before saving."
    if case.emptied_at:
        evidence = f"the optimiser has no state at all, though the run is at step {case.emptied_at}"
        cause = "It was saved before its first step, or was made anew."
        return Hit(evidence, cause, "Save the optimiser that the run steps.", "warning")
    if len(case.stateless) == case.group_size:
        return None
    names = some((layer.model_name or layer.name for layer in case.stateless), 3)
    verb = "has" if len(case.stateless) == 1 else "have"
    evidence = f"{len(case.stateless)} of {case.group_size} parameters {verb} no state: {names}"
    return Hit(evidence, "They may be frozen or unused, or another rank's.", remedy, "warning")
