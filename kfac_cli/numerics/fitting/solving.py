"""Least squares for the exponent, the dampings and the scale of one form."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.fitting.forms import (
    SMALLEST,
    Fit,
    Form,
    Shifts,
    damped,
    log_slopes,
    predicted,
)
from kfac_cli.numerics.fitting.problem import Problem

# A linear map that makes every entry of an update count as it should.
Weigh = Callable[[Floats], Floats]
# How many amounts of each damping a first guess tries, by the number of dampings.
GUESSES = {1: 24, 2: 12}
# A guess goes up to so many times the largest eigenvalue. The refinement may go on from there.
SWAMPING = 1e4
# Guesses lie far apart, so an entry that is known to better than this share counts no more.
GUESS_ACCURACY = 0.03
# No method has an exponent beyond this, and powers stay in float64's range.
LARGEST_EXPONENT = 4.0
# Near its answer the solver doubles its digits with each step, so a right form needs far fewer.
MOST_EVALUATIONS = 100
# A step that takes less than this share off the squared misfit is the last.
LEAST_GAIN = 1e-4


def amount_range(problem: Problem, shifts: Shifts) -> tuple[float, float]:
    """Return the amounts of a damping that equal the least and the greatest eigenvalue it meets."""
    products = problem.g * problem.a if problem.corrected is None else problem.corrected
    least = math.inf
    most = 0.0
    for values, shift in zip((problem.a, problem.g, products), shifts, strict=True):
        if shift.any():
            peak = float(np.abs(values).max()) or 1.0
            least = min(least, max(float(values.min()), SMALLEST * peak) / shift.max())
            most = max(most, peak / shift.max())
    if not 0 < least <= most < math.inf:
        return 1.0, 1.0
    return least, most


def guesses(problem: Problem, form: Form, exponents: Sequence[float | None]) -> list[Fit]:
    """Return a rough fit of `form` for each of `exponents`, where None is any.

    log |update / gradient| is linear in the log of the damped eigenvalues. So this tries a grid of
    dampings, and regresses. The scale is left at 1.
    """
    errors = (problem.rounding.gradient / problem.gradient) ** 2
    errors += (problem.rounding.update / problem.update) ** 2
    weights = 1 / (errors + GUESS_ACCURACY**2).ravel()
    weights /= weights.sum()
    ratios = np.log(np.abs(problem.update / problem.gradient)).ravel()
    ratios[~np.isfinite(ratios)] = 0
    ratios -= weights @ ratios

    axes = []
    for shifts in form.dampings:
        least, most = amount_range(problem, shifts)
        axes.append(np.geomspace(least / 10, most * SWAMPING, GUESSES[len(form.dampings)]))
    grid = list(itertools.product(*axes))
    logs = np.array([np.log(damped(problem, form, amounts).values).ravel() for amounts in grid])
    logs -= (logs @ weights)[:, None]
    variances = logs**2 @ weights
    covariances = logs @ (weights * ratios)

    fits = []
    for exponent in exponents:
        if exponent is None:
            slopes = np.nan_to_num(covariances / variances)
            slopes = slopes.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT)
        else:
            slopes = np.full(len(grid), exponent)
        best = int(np.argmin(slopes**2 * variances - 2 * slopes * covariances))
        fits.append(Fit(form, float(slopes[best]), grid[best]))
    return fits


def rescaled(problem: Problem, fit: Fit, weigh: Weigh) -> Fit:
    """Return `fit` with the scale that brings it nearest to the update."""
    unscaled = weigh(predicted(problem, fit._replace(scale=1.0)))
    return fit._replace(scale=_best_scale(unscaled, weigh(problem.update)))


def refine(
    problem: Problem, start: Fit, weigh: Weigh, free_exponent: bool, held: Sequence[int] = ()
) -> Fit:
    """Return the fit near `start` with the least ||weigh(update - prediction)||.

    The dampings whose places are in `held` stay as they are. None comes out negative.
    """
    from scipy.optimize import leastsq

    free = [place for place in range(len(start.amounts)) if place not in held]
    # The solver moves log(1 + amount / unit): a logarithm for large amounts, that reaches zero.
    units = {place: amount_range(problem, start.form.dampings[place])[0] for place in free}
    target = weigh(problem.update)

    def fit_at(point: Floats) -> Fit:
        amounts = list(start.amounts)
        for place, value in zip(free, point, strict=False):
            amounts[place] = float(units[place] * np.expm1(value - 1))
        exponent = start.exponent
        if free_exponent:
            # A logarithm too: where a damping swamps the layer only the exponent over the damping
            # shows, and the solver can follow that valley only if it is straight.
            exponent = float(start.exponent * np.exp(point[-1] - 1))
            exponent = min(max(exponent, -LARGEST_EXPONENT), LARGEST_EXPONENT)
        return Fit(start.form, exponent, tuple(amounts))

    def misses(point: Floats) -> Floats:
        unscaled = weigh(predicted(problem, fit_at(point)))
        scale = _best_scale(unscaled, target)
        if not scale:
            return target.ravel()
        return (target - scale * unscaled).ravel()

    def slopes(point: Floats) -> Floats:
        """Return the derivatives of `misses`, less what a change of the scale would take up."""
        fit = fit_at(point)
        prediction = predicted(problem, fit)
        unscaled = weigh(prediction)
        scale = _best_scale(unscaled, target)
        by_amounts, by_exponent = log_slopes(problem, fit)
        changes = [by_amounts[place] * (fit.amounts[place] + units[place]) for place in free]
        if free_exponent:
            changes.append(by_exponent * fit.exponent)
        columns = []
        for change in changes:
            column = weigh(change * prediction)
            columns.append((_best_scale(unscaled, column) * unscaled - column).ravel())
        return np.nan_to_num(scale * np.stack(columns, axis=1))

    # It starts from 1 for no damping, since its steps are in proportion to where it stands.
    first = [1 + math.log1p(start.amounts[place] / units[place]) for place in free]
    if free_exponent:
        first.append(1.0)
    if not 0 < len(first) <= target.size:
        return rescaled(problem, start, weigh)
    # With its full output, the solver gives no warning when it runs out of evaluations.
    point, *_ = leastsq(
        misses,
        first,
        Dfun=slopes,
        full_output=True,
        ftol=LEAST_GAIN,
        xtol=SMALLEST,
        maxfev=MOST_EVALUATIONS,
        factor=1.0,
    )
    fit = fit_at(np.asarray(point))
    for place in free:
        if fit.amounts[place] < 0:
            amounts = tuple(max(amount, 0.0) for amount in fit.amounts)
            undamped = fit._replace(amounts=amounts)
            return refine(problem, undamped, weigh, free_exponent, [*held, place])
    return rescaled(problem, fit, weigh)


def with_amount(fit: Fit, place: int, amount: float) -> Fit:
    """Return `fit` with another amount for its damping at `place`."""
    amounts = list(fit.amounts)
    amounts[place] = amount
    return fit._replace(amounts=tuple(amounts))


def over(deviation: Floats) -> Weigh:
    """Return the map that measures each entry in its own `deviation`."""
    return lambda values: values / deviation


def _best_scale(unscaled: Floats, target: Floats) -> float:
    """Return the c with the least ||target - c * unscaled||, or 0 if float64 cannot hold it."""
    scale = float(np.vdot(unscaled, target) / np.vdot(unscaled, unscaled))
    return scale if math.isfinite(scale) else 0.0
