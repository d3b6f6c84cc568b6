"""The ways in which a layer may be damped, and the update that each predicts."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.fitting.problem import Curvature, Problem
from kfac_cli.numerics.precision import EPS
from kfac_cli.numerics.spectra.damping import balance

# Beside a largest eigenvalue of 1, float64 cannot tell a smaller one from zero.
SMALLEST = EPS["float64"]


class Mode(StrEnum):
    """How an update was damped. The last two leave a factor out, and so are faults."""

    NONE = "none"
    FACTOR = "factor"
    PI = "pi"
    EXACT = "exact"
    EKFAC = "ekfac"
    SEPARATE = "separate"
    ONLY_A = "only-a"
    ONLY_G = "only-g"


class Shifts(NamedTuple):
    """What is added to the eigenvalues of A, of G and of the layer: [groups] each, in its unit."""

    a: Floats
    g: Floats
    product: Floats


class Form(NamedTuple):
    """A mode, with the shifts that one unit of each of its dampings makes."""

    mode: Mode
    dampings: tuple[Shifts, ...]
    uses_a: bool = True
    uses_g: bool = True
    relative: bool = False  # each group is damped by a share of its own mean eigenvalue


class Fit(NamedTuple):
    """A form with a value for each of its parameters."""

    form: Form
    exponent: float
    amounts: tuple[float, ...]  # one for each of the form's dampings
    scale: float = 1.0  # in the problem's units


class Damped(NamedTuple):
    """A damped layer's eigenvalues, and how they change with those of A and of G."""

    values: Floats
    by_a: Floats
    by_g: Floats


def forms_of(curvature: Curvature) -> list[Form]:
    """Return the forms that an update by `curvature` may have, from the simplest on."""
    a, g = curvature.a, curvature.g
    zero = np.zeros(len(a.values))
    one = zero + 1
    is_stack = len(zero) > 1
    forms = [Form(Mode.NONE, (), uses_a=False, uses_g=False)]
    if curvature.corrected is not None:
        return [*forms, Form(Mode.EKFAC, (Shifts(zero, zero, one),))]
    on_a = Shifts(one / a.unit, zero, zero)
    on_g = Shifts(zero, one / g.unit, zero)
    if curvature.is_single:
        return [*forms, Form(Mode.FACTOR, (on_a,), uses_g=False)]
    mean_a = a.values.mean(axis=1)
    mean_g = g.values.mean(axis=1)
    pi = np.array([balance(*means) for means in zip(mean_a * a.unit, mean_g * g.unit, strict=True)])
    forms += [
        Form(Mode.FACTOR, (Shifts(on_a.a, on_g.g, zero),)),
        Form(Mode.PI, (Shifts(on_a.a * pi, on_g.g / pi, zero),)),
        Form(Mode.EXACT, (Shifts(zero, zero, one / a.unit / g.unit),)),
    ]
    if is_stack:
        forms += [
            Form(Mode.PI, (Shifts(mean_a, mean_g, zero),), relative=True),
            Form(Mode.EXACT, (Shifts(zero, zero, mean_a * mean_g),), relative=True),
        ]
    return [
        *forms,
        Form(Mode.ONLY_A, (on_a,), uses_g=False),
        Form(Mode.ONLY_G, (on_g,), uses_a=False),
        Form(Mode.SEPARATE, (on_a, on_g)),
    ]


def damped(problem: Problem, form: Form, amounts: tuple[float, ...]) -> Damped:
    """Return the eigenvalues of the layer under `form`. None is below what float64 resolves."""
    a = problem.a
    g = problem.g
    added = np.zeros((1, 1, 1))
    for amount, shifts in zip(amounts, form.dampings, strict=True):
        a = a + problem.by_group(amount * shifts.a)
        g = g + problem.by_group(amount * shifts.g)
        added = added + problem.by_group(amount * shifts.product)
    if not form.uses_a:
        a = np.ones_like(a)
    if not form.uses_g:
        g = np.ones_like(g)
    if form.mode is Mode.EKFAC:
        assert problem.corrected is not None
        values = np.maximum(problem.corrected + added, SMALLEST**2 * problem.corrected.max())
    elif form.mode is Mode.EXACT:
        values = np.maximum(g * a + added, SMALLEST**2)
    else:
        values = np.maximum(g, SMALLEST) * np.maximum(a, SMALLEST)
    by_a = g if form.uses_a else np.zeros_like(g)
    by_g = a if form.uses_g else np.zeros_like(a)
    return Damped(values, by_a, by_g)


def predicted(problem: Problem, fit: Fit) -> Floats:
    """Return the update that `fit` makes of the problem's gradient, in the eigenbasis."""
    values = damped(problem, fit.form, fit.amounts).values
    return fit.scale * values**fit.exponent * problem.gradient


def log_slopes(problem: Problem, fit: Fit) -> tuple[list[Floats], Floats]:
    """Return the derivatives of log(prediction) by each amount of `fit`, and by its exponent."""
    layer = damped(problem, fit.form, fit.amounts)
    by_amounts = []
    for shifts in fit.form.dampings:
        on_a, on_g, on_product = map(problem.by_group, shifts)
        change = layer.by_a * on_a + layer.by_g * on_g + on_product
        by_amounts.append(fit.exponent * change / layer.values)
    return by_amounts, np.log(layer.values)


def true_scale(problem: Problem, fit: Fit) -> float:
    """Return the scale of `fit` for the gradient, the update and the factors as they were given."""
    scale = np.float64(fit.scale * problem.gain)
    if fit.form.uses_a:
        scale /= np.float64(problem.curvature.a.unit) ** fit.exponent
    if fit.form.uses_g:
        scale /= np.float64(problem.curvature.g.unit) ** fit.exponent
    return float(scale)
