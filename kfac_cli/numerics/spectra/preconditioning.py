"""The K-FAC update G^-1 @ grad @ A^-1, without the Kronecker product.

With A = QA diag(a) QA^T and G = QG diag(g) QG^T, the update in every damping mode is

    QG ((QG^T grad QA) / S) QA^T

where the division is entry by entry, and S [out, in] holds the damped products g_i * a_j.
The caller sees to it that the shapes fit.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kfac_cli import refusals
from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import Floats, LazyArray, Shape
from kfac_cli.model.damping import Damping
from kfac_cli.model.views import Member
from kfac_cli.numerics.algebra import swapped
from kfac_cli.numerics.finite import load_finite, require_finite
from kfac_cli.numerics.precision import SMALLEST_NORMAL
from kfac_cli.numerics.solvers.dense import eigenpairs
from kfac_cli.numerics.spectra.damping import KroneckerProduct, Shifts, working_damping
from kfac_cli.numerics.spectra.measure import measure_diagonal
from kfac_cli.numerics.spectra.measurements import Measurements, Status
from kfac_cli.numerics.spectra.profile import load_matrix

# How many float64 copies of a gradient, and of a factor, the work holds at its peak.
GRADIENT_COPIES = 5
FACTOR_COPIES = 4


class Update(NamedTuple):
    """A gradient and its preconditioned update, both in float64 and in the gradient's shape."""

    gradient: Floats
    update: Floats
    shifts: list[Shifts]  # one for each group


class Acts(Enum):
    """Where one matrix that stands for a whole layer acts on a gradient."""

    LAST = auto()  # on its last axis
    FLATTENED = auto()  # on all but its first, as on a convolution's [c, kh, kw]
    FIRST = auto()

    def as_rows(self, gradient: Floats) -> Floats:
        """Return `gradient` as a matrix, whose rows are the vectors that are acted on."""
        if self is Acts.LAST:
            return gradient.reshape(-1, gradient.shape[-1])
        matrix = gradient.reshape(len(gradient), -1)
        return matrix.T if self is Acts.FIRST else matrix

    def restored(self, rows: Floats, shape: Shape) -> Floats:
        """Return what `as_rows` made of a gradient of `shape` in that shape again."""
        return (rows.T if self is Acts.FIRST else rows).reshape(shape)


class Culprit(NamedTuple):
    """An array whose eigenvalues keep a layer from being inverted."""

    label: str
    status: Status  # once it is damped
    smallest: float | None  # its smallest eigenvalue, undamped


class NotInvertibleError(Exception):
    """A damped layer is not positive definite.

    `works` is a damping of the same kind that would do, or None if no relative one would.
    """

    def __init__(self, culprits: list[Culprit], works: Damping | None) -> None:
        super().__init__(culprits, works)
        self.culprits = culprits
        self.works = works


class Decomposed(NamedTuple):
    """A factor as Q diag(values) Q^T."""

    label: str
    measured: Measurements
    values: Floats  # [n]
    vectors: Floats | None  # [n, n], or None for a diagonal factor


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
    Raises NotInvertibleError, for the group that needs the most damping.
    """
    groups = math.prod(g.shape[:-2])
    values = load_finite(gradient, GRADIENT_COPIES)
    oriented = swapped(values, groups) if transpose else values
    by_group = oriented.reshape(groups, g.shape[-1], a.shape[-1])
    update = np.empty_like(by_group)
    all_shifts = []
    failures = []
    for group in range(groups):
        of_a = decompose(member(a, group), precision)
        of_g = decompose(member(g, group), precision)
        layer = KroneckerProduct(of_a.measured, of_g.measured)
        shifts = layer.shifts(damping, mode)
        all_shifts.append(shifts)
        damped = layer.damped(shifts)
        # With no damping, the inverse of a near-singular layer would be mostly rounding.
        is_usable = damped.invertible if damping else damped.status is Status.OK
        if not is_usable:
            works = layer.working_damping(mode, damping.relative)
            failures.append(NotInvertibleError(_culprits(of_a, of_g, shifts), works))
            continue
        scales, exponent = _products(of_g.values + shifts.g, of_a.values + shifts.a, shifts.product)
        update[group] = _divided(by_group[group], of_a.vectors, of_g.vectors, scales, exponent)
    if failures:
        raise max(failures, key=_damping_needed)
    shaped = update.reshape(oriented.shape)
    return Update(values, swapped(shaped, groups) if transpose else shaped, all_shifts)


@np.errstate(all="ignore")
def precondition_single(
    gradient: LazyArray, matrix: LazyArray, acts: Acts, damping: Damping, precision: str | None
) -> Update:
    """Apply (H + L I)^-1 to `gradient` where it `acts`, with H `matrix` [n, n].

    The shift is given as A's. Raises NotInvertibleError.
    """
    values = load_finite(gradient, GRADIENT_COPIES)
    factor = decompose(matrix, precision)
    shift = damping.shift(factor.measured.profile.mean_eigenvalue)
    damped = factor.measured.damped(shift)
    is_usable = damped.invertible if damping else damped.status is Status.OK
    if not is_usable:
        culprit = Culprit(factor.label, damped.status, factor.measured.damped().low)
        raise NotInvertibleError([culprit], working_damping(factor.measured, damping.relative))
    rows = _divided(acts.as_rows(values), factor.vectors, None, factor.values + shift)
    return Update(values, acts.restored(rows, values.shape), [Shifts(a=shift)])


@np.errstate(all="ignore")
def precondition_corrected(
    gradient: LazyArray,
    qa: LazyArray,
    qg: LazyArray,
    corrected: LazyArray,
    damping: Damping,
    transpose: bool = False,
) -> Update:
    """Return EK-FAC's QG ((QG^T grad QA) / (lam + L)) QA^T, with lam `corrected` [out, in].

    The bases `qa` and `qg` are shaped like the factors of `precondition`, and all three may be
    stacks. A diagonal A has no QA, and is given in its place. Raises NotInvertibleError.
    """
    groups = math.prod(qg.shape[:-2])
    values = load_finite(gradient, GRADIENT_COPIES)
    basis_g = load_finite(qg, GRADIENT_COPIES)
    basis_a = load_finite(qa, GRADIENT_COPIES)
    eigenvalues = load_finite(corrected, GRADIENT_COPIES)
    shift = damping.shift(float(eigenvalues.mean()))
    measured = measure_diagonal(corrected)
    damped = measured.damped(shift)
    if not damped.invertible:
        culprit = Culprit(corrected.label, damped.status, float(eigenvalues.min()))
        raise NotInvertibleError([culprit], working_damping(measured, damping.relative))
    oriented = swapped(values, groups) if transpose else values
    by_group = oriented.reshape(groups, qg.shape[-1], qa.shape[-1])
    update = _divided(by_group, basis_a if qa.ndim > 1 else None, basis_g, eigenvalues + shift)
    shaped = update.reshape(oriented.shape)
    return Update(values, swapped(shaped, groups) if transpose else shaped, [Shifts(product=shift)])


def member(factor: LazyArray, group: int) -> LazyArray:
    """Return the matrix of a stack that belongs to `group`. A lone factor is its own."""
    return Member(factor, group) if factor.ndim == 3 else factor


def decompose(factor: LazyArray, precision: str | None) -> Decomposed:
    """Return the eigenpairs of a factor [n, n] or a diagonal [n], if it is finite and symmetric."""
    if factor.ndim == 1:
        measured = measure_diagonal(factor, precision)
        return Decomposed(factor.label, measured, load_finite(factor), None)
    matrix, profile = load_matrix(factor, precision, FACTOR_COPIES)
    if profile.bad.total:
        require_finite(matrix, factor)
    if not profile.symmetric:
        raise refusals.not_symmetric(factor.label, profile.asymmetry)
    values, vectors = eigenpairs(matrix)
    return Decomposed(factor.label, Measurements.of(profile, values), values, vectors)


def _culprits(a: Decomposed, g: Decomposed, shifts: Shifts) -> list[Culprit]:
    """Return those of the two factors that are not sound with their own shift."""
    culprits = []
    for factor, shift in ((a, shifts.a), (g, shifts.g)):
        status = factor.measured.damped(shift).status
        if status is not Status.OK:
            culprits.append(Culprit(factor.label, status, factor.measured.damped().low))
    return culprits


def _damping_needed(failure: NotInvertibleError) -> float:
    return math.inf if failure.works is None else failure.works.amount


def _exponent(values: Floats | float) -> int:
    """Return the e for which the largest of `values`, over 2**e, lies from 1/2 to 1."""
    _, exponent = math.frexp(float(np.abs(values).max()))
    return exponent


def _products(g: Floats, a: Floats, shift: float) -> tuple[Floats, int]:
    """Return (S, e) with S * 2**e = outer(g, a) + shift, which may be out of float64's range."""
    exponent_g = _exponent(g)
    exponent = exponent_g + _exponent(a)
    if shift:
        exponent = max(exponent, _exponent(shift))
    products = np.outer(np.ldexp(g, -exponent_g), np.ldexp(a, exponent_g - exponent))
    return products + math.ldexp(shift, -exponent), exponent


def _divided(
    gradient: Floats, qa: Floats | None, qg: Floats | None, scales: Floats, exponent: int = 0
) -> Floats:
    """Return QG ((QG^T gradient QA) / (scales * 2**exponent)) QA^T. None is the identity."""
    # The work is done near 1 and scaled back at the end, so that no step leaves float64's range.
    gradient_exponent = _exponent(gradient)
    scaled = np.ldexp(gradient, -gradient_exponent)
    if qg is not None:
        scaled = qg.mT @ scaled
    if qa is not None:
        scaled = scaled @ qa
    scaled = scaled / scales
    if qg is not None:
        scaled = qg @ scaled
    if qa is not None:
        scaled = scaled @ qa.mT
    update = np.ldexp(scaled, gradient_exponent - exponent)
    if scaled.any() and np.abs(update).max() < SMALLEST_NORMAL["float64"]:
        raise refusals.update_underflows()
    return update
