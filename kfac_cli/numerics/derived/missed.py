"""Whether a layer's derived arrays are sound, but left from an earlier refresh than the last.

A parameter with no gradient on the step of a refresh misses it, while a shared counter goes on.
That is common in a mixture of experts, and nothing records it. But all of a layer's axes miss a
refresh together, so what they keep must still be of one step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.numerics.derived.bases import FAR_BETTER, off_diagonal_share
from kfac_cli.numerics.derived.examine import AxisArrays, Recipe, examine_axis
from kfac_cli.numerics.derived.root_limits import Limits, misfit
from kfac_cli.numerics.derived.verdicts import Flaw
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import decomposition_error
from kfac_cli.numerics.solvers.dense import eigenpairs

# The flaws that age alone can cause. A factor that stood still is debiased by another divisor at
# each step, so its old eigenvalues are off by one multiple.
FLAWS_OF_AGE = Flaw.UNFIT, Flaw.AHEAD, Flaw.SCALED, Flaw.SHIFTED
# A narrower factor has so few entries that an old root or basis can fit it by chance.
LEAST_TELLING_WIDTH = 3


class Implied(NamedTuple):
    """What an axis's derived arrays say of the factor that they were derived from."""

    drift: float  # its relative distance from the factor as saved
    least_trace: float = -math.inf
    most_trace: float = math.inf


@np.errstate(all="ignore")
def fits_earlier_refresh(axes: Sequence[tuple[AxisArrays, Recipe]], equal_traces: bool) -> bool:
    """Return whether one earlier refresh explains what is derived on all the `axes` of a layer.

    `equal_traces` says that the layer's factors have one trace at every step.
    """
    skipped = []
    for arrays, recipe in axes:
        # With no period, the refresh may have been any since the first, or none at all.
        any_age = recipe._replace(schedule=recipe.schedule._replace(period=None))
        verdicts = examine_axis(arrays, any_age).values()
        if any(verdict.flaw or verdict.bad for verdict in verdicts):
            return False
        # What is derived from a 1 x 1 factor looks untouched at every step.
        if _width(arrays) > 1:
            skipped.append(all(verdict.skipped for verdict in verdicts))
    if any(skipped):
        return all(skipped)

    implied = [each for arrays, recipe in axes if (each := _implied(arrays, recipe))]
    if len(implied) < 2:
        return True
    least_trace = max(each.least_trace for each in implied)
    most_trace = min(each.most_trace for each in implied)
    if equal_traces and least_trace > most_trace:
        return False
    # An axis that fits its factor as saved shows that the refresh was made.
    drifts = [each.drift for each in implied]
    _, recipe = axes[0]
    return not (recipe.schedule.fresh and FAR_BETTER * min(drifts) < max(drifts))


def _width(arrays: AxisArrays) -> int:
    return arrays.covariance.shape[-1] if arrays.covariance else 0


def _implied(arrays: AxisArrays, recipe: Recipe) -> Implied | None:
    """Return what one axis implies, or None if it cannot tell. A stack goes by its first matrix."""
    width = _width(arrays)
    if not arrays.covariance or width < LEAST_TELLING_WIDTH:
        return None
    schedule = recipe.schedule
    factor = _first(arrays.covariance)
    if not np.isfinite(factor).all():
        return None

    if arrays.inverse and recipe.exponent:
        root = _first(arrays.inverse)
        signed, basis = eigenpairs((root + root.T) / 2)
        sizes = np.abs(signed)
        power = -1 / recipe.exponent
        values = sizes**-power
        factor_type = recipe.type_with_sums(arrays.covariance)
        limits = Limits(width, recipe.type_of(arrays.inverse), factor_type, schedule)
        error = limits.misfit(power, float(sizes.min()), float(sizes.max()), math.inf)
    elif arrays.eigenvectors and arrays.eigenvalues:
        basis = _first(arrays.eigenvectors)
        values = arrays.eigenvalues.read().reshape(-1, width)[0].astype(np.float64)
        error = decomposition_error(width, recipe.type_with_sums(*arrays))
    elif arrays.eigenvectors and not schedule.iterative:
        return Implied(off_diagonal_share(_first(arrays.eigenvectors), factor))
    else:
        return None

    top = float(values.max())
    drift = misfit((basis * values) @ basis.T, factor, np.eye(width), schedule, top)
    if schedule.scaled or schedule.epsilon is None:
        return Implied(drift)
    # An error of e in the Frobenius norm moves a trace by at most e sqrt(n).
    slack = error * frobenius(values) * math.sqrt(width)
    damping = width * (schedule.epsilon + schedule.relative_epsilon * top)
    trace = float(values.sum())
    return Implied(drift, trace - damping - slack, trace + slack)


def _first(array: LazyArray) -> Floats:
    """Return a matrix [n, n] in float64, or the first of a stack [k, n, n]."""
    width = array.shape[-1]
    return np.asarray(array.read().reshape(-1, width, width)[0], np.float64)
