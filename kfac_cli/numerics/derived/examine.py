"""Reads the derived arrays of one axis or layer, and gives each its verdict."""

from typing import NamedTuple

import numpy as np

from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array, LazyArray, Shape, triangle_width
from kfac_cli.model.layer import Axis, Packing
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.views import Member
from kfac_cli.numerics.derived import bases, roots
from kfac_cli.numerics.derived.root_limits import Limits
from kfac_cli.numerics.derived.verdicts import Flaw, Partial, Skip, Verdict
from kfac_cli.numerics.finite import bad_values
from kfac_cli.numerics.norms import frobenius, ratio
from kfac_cli.numerics.precision import (
    EPS,
    ROUNDING_STEPS,
    coarsest,
    decomposition_error,
    float_type,
)
from kfac_cli.numerics.survey import survey

# How many float64 copies of a root, and of any other array, are held while it is judged.
ROOT_COPIES = 8
OTHER_COPIES = 4
# A factor's symmetry is judged roughly, by so many of its rows. The tolerance is three times what
# bfloat16's rounding explains.
SAMPLED_ROWS = 8
ROUGH_ASYMMETRY = 0.05

NOT_YET_UPDATED = Verdict(skipped=Skip.NOT_YET_UPDATED)


class AxisArrays(NamedTuple):
    """The arrays of an Axis by their roles, with nothing that a worker does not need."""

    covariance: LazyArray | None  # the factor: [n, n], or a stack [k, n, n] as the others may be
    eigenvectors: LazyArray | None  # [n, n]
    eigenvalues: LazyArray | None  # [n]
    inverse: LazyArray | None  # an inverse or an inverse root, [n, n]
    triangle: LazyArray | None  # PSGD's Q

    @classmethod
    def of(cls, axis: Axis) -> "AxisArrays":
        """Return the arrays of `axis`."""
        entries = [getattr(axis, role) for role in cls._fields]
        return cls(*(entry.array if entry else None for entry in entries))


class Recipe(NamedTuple):
    """How a library made its derived arrays from their factor, as far as the dump says."""

    schedule: RefreshSchedule
    exponent: float | None = None  # the inverse is the damped factor to this power, such as -1/4
    packing: Packing = "square"  # how the triangle is stored
    precision: str | None = None  # in place of the stored types
    # Libraries decompose in float32 whatever they store, or may be told to.
    solver: str = "float32"
    summed_in: str | None = None  # the type that the factor was accumulated in

    def type_of(self, *arrays: LazyArray | None) -> str:
        """Return the coarsest type that `arrays` went through: the solver's, or their own."""
        stored = [self.precision or float_type(array.dtype) for array in arrays if array]
        return coarsest([self.solver, *stored])

    def type_with_sums(self, *arrays: LazyArray | None) -> str:
        """Return `type_of(*arrays)`, or the type that the factor was summed in if coarser."""
        return coarsest([self.type_of(*arrays), self.summed_in or self.solver])


@np.errstate(all="ignore")
def examine_axis(arrays: AxisArrays, recipe: Recipe) -> dict[str, Verdict]:
    """Return a verdict for each derived array of an axis, by its role. A stack gets its worst."""
    verdicts = {}
    if arrays.triangle:
        verdicts["triangle"] = _examine_triangle(arrays.triangle, recipe)
    by_role = {role: array for role, array in arrays._asdict().items() if array}
    by_role.pop("triangle", None)
    if not by_role:
        return verdicts

    shape = _matrix_shape(by_role)
    for role in _misshapen(by_role, shape):
        verdicts[role] = Verdict(Flaw.SHAPE)
        del by_role[role]

    members = [by_role]
    if len(shape) > 2:
        members = [_member(by_role, index) for index in range(shape[0])]
    for member in members:
        for role, verdict in _examine_matrices(member, recipe).items():
            worst_so_far = verdicts.get(role, verdict)
            verdicts[role] = max(verdict, worst_so_far, key=_gravity)
    return verdicts


def examine_corrected(
    array: LazyArray, shape: Shape | None, axes: list[AxisArrays], recipe: Recipe
) -> dict[str, Verdict]:
    """Return the verdict on a layer's corrected eigenvalues, under the role "corrected".

    They are means of squares, so none is negative, and all are zero only if no gradient came.
    `shape` is what their last axes must be, if that is known. `axes` are the layer's own.
    """
    stats = survey(array)
    low = stats.min or 0.0
    high = stats.max or 0.0
    rounding = ROUNDING_STEPS * EPS[recipe.type_of(array)] * high
    # Eight steps of a float8 type would excuse anything, so half the largest is always too much.
    is_negative = low < -rounding or (low < 0 and ratio(-low, high) > 0.5)
    if stats.bad.total:
        verdict = Verdict(bad=stats.bad)
    elif shape and array.shape[-len(shape) :] != shape:
        verdict = Verdict(Flaw.SHAPE)
    elif is_negative:
        verdict = Verdict(Flaw.NEGATIVE, low, high)
    elif not stats.frobenius:
        verdict = _judge_zero_eigenvalues(axes, recipe)
    else:
        verdict = Verdict()
    return {"corrected": verdict}


def _judge_zero_eigenvalues(axes: list[AxisArrays], recipe: Recipe) -> Verdict:
    """Judge corrected eigenvalues that are all zero: a flaw, unless no gradient may have come."""
    schedule = recipe.schedule
    factors = [axis.covariance for axis in axes if axis.covariance]
    if schedule.lags and not schedule.step:
        return NOT_YET_UPDATED
    if schedule.seeded or (schedule.lags and not factors):
        return Verdict()
    if not all(survey(factor).frobenius for factor in factors):
        return Verdict()
    # SOAP's first gradient goes to the factors alone, and a rare expert may have had no other.
    # Only then does its basis fit exactly, as each later refresh only approaches the answer.
    if schedule.iterative and all(_is_diagonalised(axis, recipe) for axis in axes):
        return NOT_YET_UPDATED
    return Verdict(Flaw.ZERO)


def _is_diagonalised(axis: AxisArrays, recipe: Recipe) -> bool:
    """Return whether Q^T M Q is diagonal to rounding, or else that the axis has no factor M."""
    if not axis.covariance:
        return True
    if not axis.eigenvectors or axis.eigenvectors.shape != axis.covariance.shape:
        return False
    require_matrix(axis.covariance.label, axis.covariance.shape, OTHER_COPIES)
    share = bases.off_diagonal_share(axis.eigenvectors.read(), axis.covariance.read())
    precision = recipe.type_with_sums(axis.covariance, axis.eigenvectors)
    return share <= decomposition_error(axis.covariance.shape[-1], precision)


def _matrix_shape(by_role: dict[str, LazyArray]) -> Shape:
    """Return the [n, n] or [k, n, n] that the first of an axis's arrays sets for the others."""
    role, first = next(iter(by_role.items()))
    if role == "eigenvalues":
        return first.shape + first.shape[-1:]
    return first.shape


def _misshapen(by_role: dict[str, LazyArray], shape: Shape) -> list[str]:
    """Return the roles of the arrays that do not go with matrices of `shape`."""
    if len(shape) < 2:  # a diagonal factor sets no shape
        return []
    roles = []
    for role, array in by_role.items():
        due = shape[:-1] if role == "eigenvalues" else shape
        if array.shape != due:
            roles.append(role)
    return roles


def _member(stacks: dict[str, LazyArray], index: int) -> dict[str, LazyArray]:
    return {role: Member(stack, index) for role, stack in stacks.items()}


def _gravity(verdict: Verdict) -> tuple[bool, ...]:
    """Return a key that orders verdicts: skipped, sound, partial, flawed, and not finite last."""
    return bool(verdict.bad), bool(verdict.flaw), not verdict.skipped, bool(verdict.partial)


def _examine_matrices(arrays: dict[str, LazyArray], recipe: Recipe) -> dict[str, Verdict]:
    """Return the verdicts, by role, on the root, basis and eigenvalues of one factor [n, n]."""
    finite, verdicts = _read(arrays)
    schedule = recipe.schedule
    factor = finite.get("covariance")
    may_be_untouched = _may_await_first_refresh(factor, schedule)
    if factor is not None and (factor.ndim < 2 or not _is_roughly_symmetric(factor)):
        factor = None  # that is the factor's own fault, and has its own rule

    inverse = finite.get("inverse")
    if inverse is not None and may_be_untouched and _is_untouched(inverse):
        verdicts["inverse"] = NOT_YET_UPDATED
    elif inverse is not None:
        limits = Limits(
            width=len(inverse),
            root_type=recipe.type_of(arrays["inverse"]),
            factor_type=recipe.type_with_sums(arrays.get("covariance")),
            schedule=schedule,
        )
        power = -1 / recipe.exponent if recipe.exponent else None
        verdicts["inverse"] = roots.judge_root(inverse, factor, power, limits)

    basis = finite.get("eigenvectors")
    eigenvalues = finite.get("eigenvalues")
    if basis is not None and may_be_untouched and _is_initial_basis(basis, factor, schedule):
        pair = bases.PairVerdict(NOT_YET_UPDATED, NOT_YET_UPDATED)
    else:
        pair = _examine_eigenpairs(basis, eigenvalues, factor, arrays, recipe)
    if basis is not None:
        verdicts["eigenvectors"] = pair.basis
    if eigenvalues is not None:
        verdicts["eigenvalues"] = pair.values
    return verdicts


def _read(arrays: dict[str, LazyArray]) -> tuple[dict[str, Array], dict[str, Verdict]]:
    """Return the finite arrays in float32 or wider, and a verdict on each other derived one."""
    finite = {}
    verdicts = {}
    for role, array in arrays.items():
        require_matrix(array.label, array.shape, ROOT_COPIES if role == "inverse" else OTHER_COPIES)
        values = array.read()
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        # A finite sum is the quick proof. One that is not may only have overflowed.
        bad = None if np.isfinite(values.sum()) else bad_values(array)
        if bad is None or not bad.total:
            finite[role] = values
        elif role != "covariance":
            verdicts[role] = Verdict(bad=bad)
    return finite, verdicts


def _may_await_first_refresh(factor: Array | None, schedule: RefreshSchedule) -> bool:
    """Return whether the optimiser may not yet have derived anything from `factor`."""
    if not schedule.lags:
        return False
    # A parameter that gets no gradient is never refreshed, however far the counter has run.
    return not schedule.begun or factor is None or not factor.any()


def _is_untouched(matrix: Array) -> bool:
    """Return whether `matrix` is c I, for any c, as optimisers start their bases and roots."""
    diagonal = matrix.diagonal()
    # The first row rules out nearly any other matrix, without reading the rest.
    if not (diagonal == diagonal[0]).all() or matrix[0, 1:].any():
        return False
    return bool(np.count_nonzero(matrix) == np.count_nonzero(diagonal))


def _is_initial_basis(basis: Array, factor: Array | None, schedule: RefreshSchedule) -> bool:
    """Return whether `basis` can be what the optimiser began with."""
    if not _is_untouched(basis):
        return False
    # Where no period is recorded, a basis that is zero after many steps still was never sound.
    is_young = schedule.start > 0 or (schedule.step or 0) < 2 or schedule.scaled or factor is None
    return is_young or bool(basis.any())


def _is_roughly_symmetric(factor: Array) -> bool:
    rows = factor[:SAMPLED_ROWS]
    columns = factor[:, :SAMPLED_ROWS]
    return frobenius(rows - columns.T) <= ROUGH_ASYMMETRY * frobenius(rows)


def _examine_eigenpairs(
    basis: Array | None,
    eigenvalues: Array | None,
    factor: Array | None,
    arrays: dict[str, LazyArray],
    recipe: Recipe,
) -> bases.PairVerdict:
    """Judge a `basis` [n, n] and its `eigenvalues` [n]: against `factor`, or else by themselves.

    `arrays` are what they were read from, whose types set the tolerances.
    """
    values = None if eigenvalues is None else eigenvalues.astype(np.float64)
    on_basis = Verdict(partial=Partial.NO_FACTOR)
    if basis is not None:
        limit = decomposition_error(len(basis), recipe.type_of(arrays["eigenvectors"]))
        orthogonality = bases.judge_orthogonality(basis, limit)
        if orthogonality.flaw:
            on_basis = orthogonality
        elif factor is not None:
            limit = decomposition_error(len(basis), recipe.type_with_sums(*arrays.values()))
            return bases.judge_fit(basis, values, factor, recipe.schedule, limit)

    on_values = Verdict(partial=Partial.NO_BASIS)
    if values is not None and values.size:
        limit = decomposition_error(values.size, recipe.type_of(*arrays.values()))
        if values.min() < -limit * frobenius(values):
            on_values = Verdict(Flaw.NEGATIVE, float(values.min()), float(values.max()))
    return bases.PairVerdict(on_basis, on_values)


def _examine_triangle(array: LazyArray, recipe: Recipe) -> Verdict:
    """Judge whether PSGD's Q is singular. The eigenvalues of a triangle are its diagonal."""
    require_matrix(array.label, array.shape, copies=2)
    bad = bad_values(array)
    if bad.total:
        return Verdict(bad=bad)
    values = np.atleast_1d(array.read())
    width = triangle_width(values.shape[-1])
    if recipe.packing == "diagonal":
        diagonal = values
    elif recipe.packing == "rows" and width:
        row = np.arange(width)
        row_starts = row * width - row * (row - 1) // 2
        diagonal = values[..., row_starts]
    elif recipe.packing == "square" and values.ndim > 1 and values.shape[-2] == values.shape[-1]:
        if np.tril(values, -1).any() and np.triu(values, 1).any():
            return Verdict(partial=Partial.NOT_TRIANGULAR)
        diagonal = values.diagonal(axis1=-2, axis2=-1)
    else:
        return Verdict(Flaw.SHAPE)
    if not diagonal.size:
        return Verdict()
    pivots = np.abs(diagonal.astype(np.float64))
    least_share = float(np.nan_to_num(pivots.min(axis=-1) / pivots.max(axis=-1)).min())
    # Each pivot keeps its digits in any type, so this is what the arithmetic on Q can resolve.
    limit = min(EPS[recipe.precision or float_type(array.dtype)], EPS["float32"])
    return Verdict(Flaw.SINGULAR if least_share <= limit else None, least_share, limit)
