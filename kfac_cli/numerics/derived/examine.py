"""Reads the derived arrays of one part or block, and gives each its verdict."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array, LazyArray, Shape, triangle_width
from kfac_cli.model.layer import Axis, Packing
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.views import Member
from kfac_cli.numerics.derived import bases, roots
from kfac_cli.numerics.derived.root_limits import Limits
from kfac_cli.numerics.derived.verdicts import ALONE, UNBORN, Flaw, Verdict, is_untouched, rounding
from kfac_cli.numerics.precision import EPS, coarsest, float_type
from kfac_cli.numerics.survey import bad_values, frobenius, ratio, survey

# How many float64 copies of a root are held while it is judged.
ROOT_COPIES = 8


class Arrays(NamedTuple):
    """A Axis, with nothing that a worker does not need."""

    covariance: LazyArray | None
    eigenvectors: LazyArray | None
    eigenvalues: LazyArray | None
    inverse: LazyArray | None
    triangle: LazyArray | None

    @classmethod
    def of(cls, part: Axis) -> "Arrays":
        return cls(*(entry and entry.array for entry in (getattr(part, x) for x in cls._fields)))


class Recipe(NamedTuple):
    schedule: RefreshSchedule
    exponent: float | None = None
    packing: Packing = "square"
    precision: str | None = None  # in place of the stored types
    # Libraries decompose in float32 whatever they store, or may be told to.
    solver: str = "float32"
    summed_in: str | None = None

    def type_of(self, *arrays: LazyArray | None) -> str:
        return coarsest(
            [self.solver, *(self.precision or float_type(x.dtype) for x in arrays if x)]
        )


@np.errstate(all="ignore")
def examine_part(arrays: Arrays, recipe: Recipe) -> dict[str, Verdict]:
    """A verdict for each role that `arrays` has, but the covariance. A stack gets its worst."""
    verdicts = {"triangle": _triangle(arrays.triangle, recipe)} if arrays.triangle else {}
    held = {role: x for role, x in arrays._asdict().items() if x and role != "triangle"}
    if not (first := next(iter(held.values()), None)):
        return verdicts
    shape = first.shape + first.shape[-1:] * (first is arrays.eigenvalues)
    for role, array in list(held.items()):
        if array.shape != (shape[:-1] if role == "eigenvalues" else shape) and len(shape) > 1:
            verdicts[role] = Verdict(Flaw.SHAPE)
            del held[role]
    depth = shape[:-2]
    for k in range(depth[0]) if depth else [None]:
        members = {role: x if k is None else Member(x, k) for role, x in held.items()}
        for role, verdict in _matrices(members, recipe):
            verdicts[role] = max(verdict, verdicts.get(role, verdict), key=_gravity)
    return verdicts


def _gravity(verdict: Verdict) -> tuple[bool, ...]:
    return bool(verdict.bad), bool(verdict.flaw), not verdict.skipped, bool(verdict.partial)


def _matrices(held: dict[str, LazyArray], recipe: Recipe) -> Iterator[tuple[str, Verdict]]:
    read, schedule = dict[str, Array](), recipe.schedule
    for role, array in held.items():
        require_matrix(array.label, array.shape, ROOT_COPIES if role == "inverse" else 4)
        values = array.read()
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        if np.isfinite(values.sum()) or not (bad := bad_values(array)).total:
            read[role] = values
        elif role != "covariance":
            yield role, Verdict(bad=bad)
    factor = read.get("covariance")
    # A parameter that gets no gradient is never refreshed, however far the counter has run.
    waiting = schedule.lags and not (schedule.begun and factor is not None and factor.any())
    if factor is not None and (factor.ndim < 2 or not _is_symmetric(factor)):
        factor = None  # that is the factor's own fault, and has its own rule
    if (x := read.get("inverse")) is not None:
        factor_types = [recipe.type_of(held.get("covariance")), recipe.summed_in or recipe.solver]
        limits = Limits(len(x), recipe.type_of(held["inverse"]), coarsest(factor_types), schedule)
        power = -1 / recipe.exponent if recipe.exponent else None
        unborn = waiting and is_untouched(x)
        yield "inverse", UNBORN if unborn else roots.root(x, factor, power, limits)
    q, w = read.get("eigenvectors"), read.get("eigenvalues")
    if q is None and w is None:
        return
    # Where no period is recorded, a basis that is zero after many steps still was never sound.
    young = schedule.start > 0 or (schedule.step or 0) < 2 or schedule.scaled or factor is None
    if q is not None and waiting and is_untouched(q) and (young or q.any()):
        verdicts = UNBORN, UNBORN
    else:
        verdicts = _basis(q, w, factor, held, recipe)
    yield from (
        (role, x)
        for role, x in zip(("eigenvectors", "eigenvalues"), verdicts, strict=True)
        if role in read
    )


def _is_symmetric(factor: Array) -> bool:
    """Roughly, as its first rows and columns show."""
    return frobenius(factor[:8] - factor[:, :8].T) <= 0.05 * frobenius(factor[:8])


def _basis(
    q: Array | None,
    w: Array | None,
    factor: Array | None,
    held: dict[str, LazyArray],
    recipe: Recipe,
) -> tuple[Verdict, Verdict]:
    values, basis = None if w is None else w.astype(np.float64), Verdict(partial=ALONE)
    if q is not None:
        found = bases.orthogonality(q, rounding(len(q), recipe.type_of(held["eigenvectors"])))
        if not found.flaw and factor is not None:
            limit = rounding(
                len(q),
                coarsest([recipe.type_of(*held.values()), recipe.summed_in or recipe.solver]),
            )
            return bases.fit(q, values, factor, recipe.schedule, limit)
        basis = found if found.flaw else basis
    if values is not None and values.size:
        limit = rounding(values.size, recipe.type_of(*held.values())) * frobenius(values)
        if values.min() < -limit:
            return basis, Verdict(Flaw.NEGATIVE, float(values.min()), float(values.max()))
    return basis, Verdict(partial="there is no sound basis and factor beside it")


def _triangle(array: LazyArray, recipe: Recipe) -> Verdict:
    """The eigenvalues of a triangle are its diagonal."""
    require_matrix(array.label, array.shape, copies=2)
    if (bad := bad_values(array)).total:
        return Verdict(bad=bad)
    values = pivots = np.atleast_1d(array.read())
    width = triangle_width(values.shape[-1])
    if recipe.packing == "rows" and width:
        i = np.arange(width)
        pivots = values[..., i * width - i * (i - 1) // 2]
    elif recipe.packing == "square" and values.shape[-2:] == values.shape[-1:] * 2:
        if np.tril(values, -1).any() and np.triu(values, 1).any():
            return Verdict(partial="it is not triangular, as in some variants of PSGD")
        pivots = values.diagonal(axis1=-2, axis2=-1)
    elif recipe.packing != "diagonal":
        return Verdict(Flaw.SHAPE)
    if not pivots.size:
        return Verdict()
    pivots = np.abs(pivots.astype(np.float64))
    size = float(np.nan_to_num(pivots.min(axis=-1) / pivots.max(axis=-1)).min())
    # Each pivot keeps its digits in any type, so this is what the arithmetic on Q can resolve.
    limit = min(EPS[recipe.precision or float_type(array.dtype)], EPS["float32"])
    return Verdict(Flaw.SINGULAR if size <= limit else None, size, limit)


def examine_corrected(
    array: LazyArray, shape: Shape | None, factors: list[LazyArray], recipe: Recipe
) -> dict[str, Verdict]:
    """Corrected eigenvalues are means of squares. `shape` is the one that they must have."""
    facts, schedule = survey(array), recipe.schedule
    low, high, verdict = facts.min or 0.0, facts.max or 0.0, Verdict()
    if facts.bad.total:
        verdict = Verdict(bad=facts.bad)
    elif shape and array.shape[-len(shape) :] != shape:
        verdict = Verdict(Flaw.SHAPE)
    elif low < -8 * EPS[recipe.type_of(array)] * high or (low < 0 and ratio(-low, high) > 0.5):
        verdict = Verdict(Flaw.NEGATIVE, low, high)
    elif not facts.frobenius:
        if schedule.lags and not schedule.step:
            verdict = UNBORN
        elif all(survey(x).frobenius for x in factors) and (factors or not schedule.lags):
            verdict = Verdict(Flaw.ZERO)
    return {"corrected": verdict}
