"""How far rounding can move each entry of an update, and whether a fit could be chance.

docs/numerics.md derives both.
"""

import math

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.fitting.forms import Damped, Fit, damped
from kfac_cli.numerics.fitting.problem import Problem, Rounding
from kfac_cli.numerics.precision import (
    EPS,
    HALF,
    ROUNDING_STEPS,
    coarsest,
    decomposition_error,
    float_type,
)


def relative_error(dtype: str, width: int) -> float:
    """Return the relative error of an array of `dtype`, in a layer of `width`.

    A half type is worked out in float32 and rounded once, by half a step at most. In float64 the
    error of this program's own solver counts too.
    """
    precision = float_type(dtype)
    if precision in HALF:
        return EPS[precision] / 2
    if precision == "float32":
        return ROUNDING_STEPS * EPS[precision]
    return decomposition_error(width, precision)


def rounding_of(gradient: str, update: str, factors: list[str], width: int) -> Rounding:
    """Return the rounding of a gradient, an update and factors of these types.

    The arithmetic may have been in the coarsest of them, but is taken to be in a half type only
    if both the gradient and the update are.
    """
    of_gradient = relative_error(gradient, width)
    of_update = relative_error(update, width)
    worked_in = coarsest([gradient, update, *factors])
    if worked_in in HALF:
        worked_in = "float32"
    arithmetic = max(relative_error(worked_in, width), min(of_gradient, of_update))
    return Rounding(max(of_gradient, arithmetic), max(of_update, arithmetic), arithmetic)


def deviations(problem: Problem, fit: Fit) -> Floats:
    """Return how far rounding may move each entry of the update, if `fit` is what was applied."""
    layer = damped(problem, fit.form, fit.amounts)
    rounding = problem.rounding
    squared_gains = (fit.scale * layer.values**fit.exponent) ** 2
    variance = rounding.update**2 + rounding.gradient**2 * squared_gains
    # The error of a product by one factor is spread over a row or a column, and the other factor
    # then amplifies it.
    by_row = squared_gains.mean(axis=2, keepdims=True)
    by_column = squared_gains.mean(axis=1, keepdims=True)
    variance += rounding.arithmetic**2 * (by_row + by_column)
    squared_gradient = problem.gradient**2
    if problem.turned.any():
        squares = squared_gains * squared_gradient
        neighbours = squares.mean(axis=2, keepdims=True) + squares.mean(axis=1, keepdims=True)
        variance += problem.turned * (squares + neighbours)
    if fit.exponent and problem.corrected is None:
        variance += _from_factors(problem, fit, layer, squared_gradient)
    return np.sqrt(variance)


def _from_factors(problem: Problem, fit: Fit, layer: Damped, squared_gradient: Floats) -> Floats:
    """Return the variance that errors in the entries of A and G give each entry of the update.

    To first order, an error E in A moves update[i, j] by sum_l gradient[i, l] E[l, j] times the
    divided difference of x^p between the damped eigenvalues x = [i, l] and y = [i, j]. Its size
    is at most |p| (x y)^((p - 1) / 2) for |p| <= 1, and |p| (x^p / y + y^p / x) otherwise.
    """
    exponent = fit.exponent
    if abs(exponent) <= 1:
        both = layer.values ** (exponent - 1)
        terms = [(both, both)]
    else:
        power = layer.values ** (2 * exponent)
        inverse = layer.values**-2.0
        terms = [(power, inverse), (inverse, power)]
    a, g = problem.curvature.a, problem.curvature.g
    # A sum over the whole width is a mean times that width, also in a sample.
    of_a = (problem.by_group(a.error) * layer.by_a) ** 2 * a.values.shape[1]
    of_g = (problem.by_group(g.error) * layer.by_g) ** 2 * g.values.shape[1]
    variance = np.zeros_like(squared_gradient)
    for of_x, of_y in terms:
        sources = of_x * squared_gradient
        along_a = sources.mean(axis=2, keepdims=True)
        along_g = sources.mean(axis=1, keepdims=True)
        variance += of_y * (of_a * along_a + of_g * along_g)
    variance *= np.square(fit.scale * exponent)
    return variance


def log_chance(problem: Problem, prediction: Floats, parameters: int) -> float:
    """Return the log of the chance that an unrelated update agrees so well with `prediction`.

    An unrelated entry is met to within a share t of itself with a chance of at most t. So j of m
    entries are with a chance of C(m, j) t^j, where each fitted parameter buys one entry. A
    gradient of rank r has only r (out + in - r) entries that are free of each other.
    """
    from scipy.special import gammaln

    shares = np.abs(problem.update - prediction) / np.abs(problem.update)
    shares = np.sort(np.fmin(shares, 1.0), axis=None).clip(EPS["float64"])
    total = len(shares)
    met = np.arange(1, total + 1)
    choices = gammaln(total + 1) - gammaln(met + 1) - gammaln(total - met + 1)
    ranks = np.linalg.matrix_rank(problem.gradient, rtol=problem.rounding.gradient)
    free = np.sum(ranks * (sum(problem.gradient.shape[1:]) - ranks))
    unbought = np.maximum(np.minimum(met, free) - parameters, 0)
    return float(np.min(choices + unbought * np.log(shares))) + math.log(total)
