"""The K-FAC update G^-1 @ grad @ A^-1, without the Kronecker product."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import DampingMode
from kfac_cli.core.algebra import load_finite, require_shape
from kfac_cli.core.solvers.dense import eigenpairs
from kfac_cli.core.spectra.damping import Layer, Shifts, working_damping
from kfac_cli.core.spectra.measurements import Measurements, Status, measure_diagonal
from kfac_cli.core.spectra.profile import load_matrix
from kfac_cli.core.spectra.relative import Relative, absolute, worded
from kfac_cli.core.survey import require_finite
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, require_range
from kfac_cli.model.arrays import Floats, LazyArray, is_square
from kfac_cli.model.views import Member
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
    damping: float,
    mode: DampingMode,
    precision: str | None = None,
) -> Update:
    """Apply the inverse of the damped layer to `gradient` [out, in] or [out, c, kh, kw].

    `a` is [in, in] and `g` [out, out], or they are stacks [k, in, in] and [k, out / k, out / k].
    With A = Qa diag(a) Qa^T and G alike, every mode divides Qg^T grad Qa entry by entry.
    """
    require_range("damping", damping, 0)
    groups = _require_fit(gradient, a, g)
    values = load_finite(gradient, copies=5)
    blocks = values.reshape(groups, g.shape[-1], a.shape[-1])
    update, all_shifts = np.empty_like(blocks), []
    unfit: list[tuple[float, str]] = []
    for k in range(groups):
        members = [Member(x, k) if x.ndim == 3 else x for x in (a, g)]
        (of_a, values_a, qa), (of_g, values_g, qg) = (_decompose(x, precision) for x in members)
        layer = Layer(of_a, of_g)
        shifts = layer.shifts(damping, mode)
        all_shifts.append(shifts)
        found = layer.damped(shifts)
        if not found.invertible or (found.status is not Status.OK and not damping):
            unfit.append((layer.working_damping(mode), _blame(layer, shifts, members)))
            continue
        scales = np.outer(values_g + shifts.g, values_a + shifts.a) + shifts.product
        update[k] = qg @ ((qg.T @ blocks[k] @ qa) / scales) @ qa.T
    if unfit:
        works, cause = max(unfit)
        state = (
            f"at damping {worded(damping)}"
            if isinstance(damping, Relative)
            else f"at {option('damping', damping)}"
            if damping
            else "with no damping"
        )
        raise InvalidParameterError(
            f"{cause}, so the layer cannot be inverted {state}. "
            f"{option('damping', works)} works in {mode} mode."
        )
    return Update(values, update.reshape(values.shape), all_shifts)


@np.errstate(all="ignore")
def precondition_corrected(
    gradient: LazyArray, qa: LazyArray, qg: LazyArray, corrected: LazyArray, damping: float
) -> Update:
    """EK-FAC's QG ((QG^T grad QA) / (lam + L)) QA^T, with lam `corrected` [out, in] or stacks."""
    groups = _require_fit(gradient, qa, qg)
    shape = groups, qg.shape[-1], qa.shape[-1]
    fits = corrected.shape[-2:] == shape[1:] and corrected.size == gradient.size
    require_shape(corrected, fits, f"{dims(shape[groups == 1 :])}, to fit its bases")
    values, left, right, scales = (load_finite(x, copies=5) for x in (gradient, qg, qa, corrected))
    shift = absolute(damping, float(scales.mean()))
    found = measure_diagonal(corrected)
    if not found.damped(shift).invertible:
        raise InvalidParameterError(
            f"the smallest of {corrected.label} is {scales.min():.3g}, so the layer cannot be "
            f"inverted at damping {shift:g}. {option('damping', working_damping(found))} works."
        )
    update = left @ ((left.mT @ values.reshape(shape) @ right) / (scales + shift)) @ right.mT
    return Update(values, update.reshape(values.shape), [Shifts(product=shift)])


def _decompose(factor: LazyArray, precision: str | None) -> tuple[Measurements, Floats, Floats]:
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


def _blame(layer: Layer, shifts: Shifts, members: list[LazyArray]) -> str:
    causes = [
        f"{member.label} is {found.status} (smallest eigenvalue {factor.damped().low:.3g})"
        for factor, shift, member in zip(layer, shifts[:2], members, strict=True)
        if (found := factor.damped(shift)).status is not Status.OK
    ]
    return " and ".join(causes)


def _require_fit(gradient: LazyArray, a: LazyArray, g: LazyArray) -> int:
    """The number of groups, or an error that says why the gradient does not fit the factors."""
    for factor in (a, g):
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
    if (rows, columns) == (outputs, inputs):
        return groups
    turned = math.prod(gradient.shape[:-1]), gradient.shape[-1]
    if turned == (inputs, outputs):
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
        f"{outputs}x{inputs}. {cause}"
    )
