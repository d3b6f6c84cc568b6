"""The rule `flat`."""

import math

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.rule import CheckRule
from kfac_cli.commands.check.subjects import (
    DampedCase,
    FactorCase,
    LayerCase,
)
from kfac_cli.numerics.norms import ratio
from kfac_cli.rules.rule import Hit, Need

# Under this condition number, no direction's step differs from another's by more than a tenth.
FLAT = 1.1


class Flat(CheckRule[DampedCase]):
    """The damping swamps the curvature, so the step is plain SGD.

    It fires when a damped layer's condition number is under 1.1, so that no direction is scaled a
    tenth more than another. In `factor` mode it also fires on one factor that lies under a tenth of
    the damping.

    Why it matters: The preconditioner costs time and changes nothing.

    Example: G from a mean loss over 256 examples is 65,536 times too small. Its greatest eigenvalue
    of 2 becomes 3e-5, far under a damping of 1e-3.

    What to do: Lower the damping, or mend the scale. Early in training, a moving average may still
    be the identity that it started from.
    """

    name = "flat"
    order = 150
    severity = "warning"
    subject = DampedCase
    needs = frozenset({Need.EIGENVALUES})
    remedy = "Lower the damping, or check the factors' scale against `kfac factors`."

    def test(self, case: DampedCase) -> Hit | None:
        if case.settings.damping is None:
            return None
        return _of_factor(case) if isinstance(case, FactorCase) else _of_layer(case)


def _of_layer(case: DampedCase) -> Hit | None:
    if not case.damped.condition < FLAT:
        return None
    largest = math.prod(side.measured.damped().high or 0.0 for side in case.sides)
    what = "eigenvalue of G (x) A" if isinstance(case, LayerCase) else "eigenvalue"
    return Hit(
        f"damped condition number {case.damped.condition:.4g}: the largest {what} is "
        f"{largest:.3g} and the damping {case.damping:g}",
        "The step is plain SGD: the damping swamps the curvature, or the factors are still "
        "the identity that they started from.",
        gravity=ratio(case.damping, largest),
    )


def _of_factor(case: FactorCase) -> Hit | None:
    if not case.is_inverted or case.settings.mode is not DampingMode.FACTOR:
        return None
    largest = case.measured.damped().high or 0.0
    if case.profile.size == 1 or not 0 < largest < (FLAT - 1) * case.damping:
        return None
    layer = case.within
    if layer and layer.settings.damping is not None and _of_layer(layer):
        return None  # one finding says so of the whole layer
    evidence = f"its largest eigenvalue is {largest:.3g}, far under the damping {case.damping:g}"
    cause = "The damping swamps this factor, so it has no say in the step."
    if case.in_optimiser:
        return Hit(evidence, cause, "Lower the damping.", gravity=case.damping / largest)
    cause += " G from a mean loss is too small by the batch size squared."
    return Hit(evidence, cause, gravity=case.damping / largest)
