"""The rule `flat`."""

import math

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.rule import ArrayHit, CheckRule
from kfac_cli.commands.check.subjects import (
    DampedCase,
    FactorCase,
    LayerCase,
    ParameterCase,
)
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.model.layer import Bound
from kfac_cli.numerics.norms import ratio
from kfac_cli.rules.rule import Hit, Need

# Under this condition number, no direction's step differs from another's by more than a tenth.
FLAT = 1.1
# A weight whose gradient has a root mean square of this many epsilons is trained in spite of it.
CARRIED = 100


class Flat(CheckRule[DampedCase | ParameterCase]):
    """The damping swamps the curvature, so the step is plain SGD.

    It fires when a damped layer's condition number is under 1.1, so that no direction is scaled a
    tenth more than another. In `factor` mode it also fires on one factor that lies under a tenth of
    the damping. A relative damping is a share of the trace, so it also fires where a few features
    hold the trace and lift the damping above nine in ten of the others. It names those few.

    Epsilon is Adam's and SOAP's damping. It fires on a weight matrix where epsilon is above the
    root of the second moment in most of the entries that get a gradient, or for SOAP in nine in
    ten.

    Why it matters: The preconditioner costs time and changes nothing.

    Example: G from a mean loss over 256 examples is 65,536 times too small. Its greatest eigenvalue
    of 2 becomes 3e-5, far under a damping of 1e-3.

    What to do: Lower the damping, or mend the scale. Early in training, a moving average may still
    be the identity that it started from. Where a few features hold the trace, scale them down.
    """

    name = "flat"
    order = 150
    severity = "warning"
    subject = DampedCase | ParameterCase
    needs = frozenset({Need.EIGENVALUES})
    remedy = "Lower the damping, or check the factors' scale against `kfac factors`."

    def test(self, case: DampedCase | ParameterCase) -> Hit | None:
        if isinstance(case, ParameterCase):
            return _of_epsilon(case)
        if case.settings.damping is None or case.is_left_to_zero:
            return None
        if isinstance(case, FactorCase):
            return _of_factor(case) or _of_features(case)
        return _of_layer(case)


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


def _of_features(case: FactorCase) -> Hit | None:
    """Return a hit if a few features lift a relative damping above nearly all the others.

    This reads the diagonal alone, so it fires alike at both bounds on the eigenvalues.
    """
    outliers = case.profile.outliers
    damping = case.settings.damping
    if outliers is None or damping is None or not damping.relative:
        return None
    added = _added_to(case)
    without_them = added * (1 - outliers.share)
    if not without_them < outliers.bulk < added:
        return None
    evidence = (
        f"{outliers_of(case.profile)}, so the relative damping comes to {added:.3g}, while nine in "
        f"ten of the other features have a diagonal entry of {outliers.bulk:.3g} or less"
    )
    return Hit(
        evidence,
        "The damping follows the few large features, and swamps the curvature of the rest.",
        "Scale those features down, leave them out of the mean, or use an absolute damping.",
        gravity=added / outliers.bulk,
    )


def _added_to(case: FactorCase) -> float:
    """Return what the damping adds to a factor's diagonal, or 0 if EK-FAC damps in its place."""
    if case.is_inverted:
        return case.damping
    layer = case.within
    if layer is None:
        return 0.0
    # Exact damping is added to the product, so it is held against a mean eigenvalue of the other.
    if case is layer.a:
        return layer.shifts.a + ratio(layer.shifts.product, layer.g.mean_eigenvalue)
    return layer.shifts.g + ratio(layer.shifts.product, layer.a.mean_eigenvalue)


def _of_epsilon(case: ParameterCase) -> Hit | None:
    second = case.moments.second
    share = case.measured.share_under_epsilon
    # A vector may have no gradient but rounding's by design, as the bias of attention's keys has.
    if second is None or second.array.ndim < 2:
        return None
    # In a vocabulary most rows are rare, and a few carry the gradient.
    stats = case.measured.finite(second)
    level = case.moments.epsilon_level(case.layer.schedule.step)
    if stats is None or stats.total / second.array.size > CARRIED**2 * level:
        return None
    # In SOAP's eigenbasis, every direction in which a factor is singular has no gradient.
    if share <= (0.9 if case.moments.bound is Bound.IN_SUM else 0.5):
        return None
    return ArrayHit(
        f"epsilon ({case.moments.epsilon:g}) is above the root of {share:.0%} of its second moment",
        "The step there is momentum over epsilon: it is not scaled, and is smaller than meant.",
        "Lower epsilon, or look for what makes these gradients so small.",
        gravity=share,
        array=second,
    )
