"""The K-FAC update G^-1 @ grad @ A^-1, without the Kronecker product."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import DampingMode
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import Floats, LazyArray, is_square
from kfac_cli.model.damping import Damping
from kfac_cli.model.views import Member
from kfac_cli.numerics.algebra import load_finite, require_shape, swapped
from kfac_cli.numerics.precision import SMALLEST_NORMAL
from kfac_cli.numerics.solvers.dense import eigenpairs
from kfac_cli.numerics.spectra.damping import (
    KroneckerProduct,
    Shifts,
    working_damping,
)
from kfac_cli.numerics.spectra.measurements import Measurements, Status, measure_diagonal
from kfac_cli.numerics.spectra.profile import load_matrix
from kfac_cli.numerics.survey import require_finite
from kfac_cli.options.damping import as_option
from kfac_cli.spelling import option
from kfac_cli.text import dims


class Update(NamedTuple):
    gradient: Floats
    update: Floats
    shifts: list[Shifts]  # one for each group


@np.errstate(all="ignore")
def precondition(
    gradient: LazyArray,
    a: LazyArray,
    g: LazyArray,
    damping: Damping,
    mode: DampingMode,
    precision: str | None = None,
    transpose: bool = False,
) -> Update:
    """Apply the inverse of the damped layer to `gradient` [out, in] or [out, c, kh, kw].

    `a` is [in, in] and `g` [out, out], or they are stacks [k, in, in] and [k, out / k, out / k].
    A vector `a` is a diagonal. With `transpose`, the gradient's first two axes are [in, out].
    With A = Qa diag(a) Qa^T and G alike, every mode divides Qg^T grad Qa entry by entry.
    """
    groups = _require_fit(gradient, a, g, transpose)
    values = load_finite(gradient, copies=5)
    turned = swapped(values, groups) if transpose else values
    blocks = turned.reshape(groups, g.shape[-1], a.shape[-1])
    update, all_shifts = np.empty_like(blocks), []
    unfit: list[tuple[Damping | None, str]] = []
    for k in range(groups):
        members = [Member(x, k) if x.ndim == 3 else x for x in (a, g)]
        (of_a, values_a, qa), (of_g, values_g, qg) = (_decompose(x, precision) for x in members)
        layer = KroneckerProduct(of_a, of_g)
        shifts = layer.shifts(damping, mode)
        all_shifts.append(shifts)
        found = layer.damped(shifts)
        if not found.invertible or (found.status is not Status.OK and not damping):
            works = layer.working_damping(mode, damping.relative)
            unfit.append((works, _blame(layer, shifts, members)))
            continue
        scales, exponent = _products(values_g + shifts.g, values_a + shifts.a, shifts.product)
        update[k] = _divided(blocks[k], qa, qg, scales, exponent)
    if unfit:
        works, cause = max(unfit, key=lambda x: math.inf if x[0] is None else x[0].amount)
        raise _not_invertible(cause, damping, works, f" in {mode} mode")
    shaped = update.reshape(turned.shape)
    return Update(values, swapped(shaped, groups) if transpose else shaped, all_shifts)


@np.errstate(all="ignore")
def precondition_corrected(
    gradient: LazyArray,
    qa: LazyArray,
    qg: LazyArray,
    corrected: LazyArray,
    damping: Damping,
    transpose: bool = False,
) -> Update:
    """EK-FAC's QG ((QG^T grad QA) / (lam + L)) QA^T, with lam `corrected` [out, in] or stacks.

    A diagonal A has no QA, and is given in its place.
    """
    groups = _require_fit(gradient, qa, qg, transpose)
    shape = groups, qg.shape[-1], qa.shape[-1]
    fits = corrected.shape[-2:] == shape[1:] and corrected.size == gradient.size
    require_shape(corrected, fits, f"{dims(shape[groups == 1 :])}, to fit its bases")
    values, left, right, scales = (load_finite(x, copies=5) for x in (gradient, qg, qa, corrected))
    shift = damping.shift(float(scales.mean()))
    found = measure_diagonal(corrected)
    if not found.damped(shift).invertible:
        cause = f"the smallest of {corrected.label} is {scales.min():.3g}"
        raise _not_invertible(cause, damping, working_damping(found, damping.relative))
    turned = swapped(values, groups) if transpose else values
    update = _divided(turned.reshape(shape), right if qa.ndim > 1 else None, left, scales + shift)
    update = update.reshape(turned.shape)
    return Update(values, swapped(update, groups) if transpose else update, [Shifts(product=shift)])


def _not_invertible(
    cause: str, damping: Damping, works: Damping | None, how: str = ""
) -> InvalidParameterError:
    """`works` is a damping of the same kind that would do, if there is one."""
    state = f"at {as_option(damping)}" if damping else "with no damping"
    if works is None:
        advice = f"Its mean eigenvalue is not positive, so give {option('damping')}."
    else:
        advice = f"{as_option(works)} works{how}."
    return InvalidParameterError(f"{cause}, so the layer cannot be inverted {state}. {advice}")


def _exponent(values: Floats | float) -> int:
    """Return the e for which the largest of `values`, over 2**e, lies from 1/2 to 1."""
    return math.frexp(float(np.abs(values).max()))[1]


def _products(g: Floats, a: Floats, shift: float) -> tuple[Floats, int]:
    """Return (S, e) with S * 2**e = outer(g, a) + shift, which may be out of float64's range."""
    of_g, of_a = _exponent(g), _exponent(a)
    exponent = max(of_g + of_a, _exponent(shift)) if shift else of_g + of_a
    products = np.outer(np.ldexp(g, -of_g), np.ldexp(a, of_g - exponent))
    return products + math.ldexp(shift, -exponent), exponent


def _divided(
    gradient: Floats, qa: Floats | None, qg: Floats | None, scales: Floats, exponent: int = 0
) -> Floats:
    """Return QG ((QG^T gradient QA) / (scales * 2**exponent)) QA^T. None is the identity."""
    of_gradient = _exponent(gradient)
    inner = np.ldexp(gradient, -of_gradient)
    inner = inner if qg is None else qg.mT @ inner
    inner = (inner if qa is None else inner @ qa) / scales
    inner = inner if qg is None else qg @ inner
    inner = inner if qa is None else inner @ qa.mT
    update = np.ldexp(inner, of_gradient - exponent)
    if inner.any() and np.abs(update).max() < SMALLEST_NORMAL["float64"]:
        raise InvalidParameterError(
            "the update underflows float64. Scale the factors down, or the gradient up."
        )
    return update


def _decompose(
    factor: LazyArray, precision: str | None
) -> tuple[Measurements, Floats, Floats | None]:
    if factor.ndim == 1:
        return measure_diagonal(factor, precision), load_finite(factor), None
    matrix, profile = load_matrix(factor, precision, copies=4)
    if profile.bad.total:
        require_finite(matrix, factor)
    if not profile.symmetric:
        raise InvalidParameterError(asymmetry_message(factor.label, profile.asymmetry))
    values, vectors = eigenpairs(matrix)
    return Measurements.of(profile, values), values, vectors


def asymmetry_message(label: str, asymmetry: float) -> str:
    return (
        f"{label} is not symmetric (||M - M^T|| / ||M|| = {asymmetry:.3g}), so it is no factor. "
        f"If it was widened before saving give {option('precision')}, or else use `kfac matrix "
        "symmetrize`."
    )


def _blame(layer: KroneckerProduct, shifts: Shifts, members: list[LazyArray]) -> str:
    causes = [
        f"{member.label} is {found.status} (smallest eigenvalue {factor.damped().low:.3g})"
        for factor, shift, member in zip(layer, shifts[:2], members, strict=True)
        if (found := factor.damped(shift)).status is not Status.OK
    ]
    return " and ".join(causes)


def _require_fit(gradient: LazyArray, a: LazyArray, g: LazyArray, transpose: bool) -> int:
    """The number of groups, or an error that says why the gradient does not fit the factors."""
    for factor in (a, g)[a.ndim == 1 and a.size > 0 :]:
        require_shape(factor, is_square(factor.shape), "a square matrix or a stack of them")
    groups, others = (math.prod(x.shape[:-2]) for x in (a, g))
    if groups != others:
        raise DimensionMismatchError(
            f"{a.label} is {dims(a.shape)} but {g.label} is {dims(g.shape)}. "
            "Both need one matrix for each group."
        )
    require_shape(gradient, gradient.ndim >= 2, "[out, in] or [out, c, kh, kw]")
    rows, columns = gradient.shape[0], math.prod(gradient.shape[1:])
    outputs, inputs = groups * g.shape[-1], a.shape[-1]
    stored, taps = (rows, columns), math.prod(gradient.shape[2:])
    swap = (groups * gradient.shape[1], rows * taps // groups) if rows % groups == 0 else (0, 0)
    rows, columns = swap if transpose else stored
    if (rows, columns) == (outputs, inputs):
        return groups
    turned = math.prod(gradient.shape[:-1]), gradient.shape[-1]
    if transpose and stored == (outputs, inputs):
        cause = f"It would fit without {option('transpose', True)}."
    elif swap == (outputs, inputs):
        cause = f"It would fit transposed ({option('transpose', True)}), or with A and G swapped."
    elif turned == (inputs, outputs):
        cause = "It would fit transposed, or with A and G swapped."
    elif (rows, columns + 1) == (outputs, inputs):
        cause = (
            "A has a bias column that the gradient lacks: append the bias gradient as its last "
            f"column, or make the factors without {option('bias')}."
        )
    elif (rows, columns - 1) == (outputs, inputs):
        cause = (
            "The gradient has a bias column that A lacks: drop its last column, or make the "
            f"factors with {option('bias')}."
        )
    elif (rows, columns) == (outputs, groups * inputs):
        cause = "It is block-diagonal; with stacks it must be in the `weight` layout."
    else:
        cause = "Check that all three are of the same layer."
    raise DimensionMismatchError(
        f"{gradient.label} is {dims(gradient.shape)}, but {g.label} and {a.label} need "
        f"{dims((outputs, inputs)[:: -1 if transpose else 1])}. {cause}"
    )
