"""Finds the dampings under which rounding alone could keep a right update from fitting."""

from kfac_cli.numerics.fitting.forms import Fit, Form, Mode, forms_of, predicted
from kfac_cli.numerics.fitting.noise import deviations
from kfac_cli.numerics.fitting.problem import Problem, root_mean_square
from kfac_cli.numerics.fitting.search import LARGEST_TOLERANCE
from kfac_cli.numerics.fitting.solving import amount_range

# The modes that have one damping, and apply the whole layer.
WHOLE_MODES = Mode.FACTOR, Mode.PI, Mode.EXACT, Mode.EKFAC
# An amount is halved at each step, so it is found to within that factor.
STEP = 2.0


def hiding_dampings(problem: Problem, residual: float) -> dict[Mode, float]:
    """Return, by mode, the damping under which rounding may move K-FAC's update by `residual`.

    A mode is left out if rounding moves its update by less even with no damping.
    """
    sample = problem.selected(problem.sample())
    share = min(residual, LARGEST_TOLERANCE)
    dampings = {}
    for form in forms_of(problem.curvature):
        if form.mode not in WHOLE_MODES or form.relative:
            continue
        amount = _hiding_amount(sample, form, share)
        if amount is not None:
            dampings[form.mode] = amount * amount if form.mode is Mode.PI else amount
    return dampings


def _hiding_amount(sample: Problem, form: Form, share: float) -> float | None:
    """Return an amount just above the greatest at which rounding reaches `share` of the update."""
    least, amount = amount_range(sample, form.dampings[0])
    while amount > least / STEP:
        fit = Fit(form, -1.0, (amount,))
        rounding = root_mean_square(deviations(sample, fit))
        if rounding >= share * root_mean_square(predicted(sample, fit)):
            return STEP * amount
        amount /= STEP
    return None
