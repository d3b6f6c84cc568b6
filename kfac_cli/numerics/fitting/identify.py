"""Says what turned a gradient into an update: a form of one of a layer's curvatures, or a slip."""

from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.numerics.finite import load_finite
from kfac_cli.numerics.fitting.forms import Mode
from kfac_cli.numerics.fitting.hiding import hiding_dampings
from kfac_cli.numerics.fitting.lines import Lines, lines_off, untouched_lines
from kfac_cli.numerics.fitting.noise import relative_error, rounding_of
from kfac_cli.numerics.fitting.problem import Curvature, Factor, Problem, Rounding, pose
from kfac_cli.numerics.fitting.search import TOLD_WITHIN, Outcome, search
from kfac_cli.numerics.fitting.slips import Slipped, find_slip
from kfac_cli.numerics.precision import coarsest
from kfac_cli.numerics.spectra.preconditioning import decompose, member


class Operands(NamedTuple):
    """What a layer has of A and G, and of EK-FAC's QA, QG and eigenvalues. One matrix is `a`."""

    a: LazyArray | None = None
    g: LazyArray | None = None
    ekfac: tuple[LazyArray, ...] = ()

    @property
    def arrays(self) -> list[LazyArray]:
        """All that it has."""
        return [array for array in (self.a, self.g, *self.ekfac) if array is not None]


class Pair(NamedTuple):
    """A gradient and its update, [groups, out, in] and not zero, and the type of each."""

    gradient: Floats
    update: Floats
    gradient_type: str
    update_type: str


class Identified(NamedTuple):
    """The fit of an update. If there is none, the nearest, and a slip or lines where they show."""

    outcome: Outcome
    curvature: Curvature
    slipped: Slipped | None = None
    lines: Lines | None = None
    # If nothing explains it: by mode, the damping under which rounding alone might.
    hiding: dict[Mode, float] | None = None


@np.errstate(all="ignore")
def identify(pair: Pair, operands: Operands, precision: str | None = None) -> Identified:
    """Return what made the update of `pair`. `precision` is a type whose rounding all carry."""
    problems = _problems(pair, operands, precision)
    tried = [Identified(search(problem), problem.curvature) for problem in problems]
    if fitted := _simplest(tried):
        return fitted
    nearest = min(tried, key=lambda identified: identified.outcome.residual)

    inputs = pair.gradient.shape[-1]
    rounding = problems[0].rounding
    gradient = pair.gradient.reshape(-1, inputs)
    update = pair.update.reshape(-1, inputs)
    if lines := untouched_lines(gradient, update, rounding.gradient + rounding.update):
        return nearest._replace(lines=lines)
    if len(problems) > 1:
        # EK-FAC depends on its bases, and the implementation may have found them by itself.
        kronecker, corrected = problems
        a = _in_basis(kronecker.curvature.a, corrected.curvature.a)
        g = _in_basis(kronecker.curvature.g, corrected.curvature.g)
        outcome = search(corrected.in_turned_basis(a, g))
        if outcome.told is not None:
            return Identified(outcome, corrected.curvature)
    for problem in problems:
        if slipped := find_slip(problem, pair.gradient, pair.update):
            return nearest._replace(slipped=slipped)
    for problem in problems:
        if lines := lines_off(problem):
            return nearest._replace(lines=lines)
    hiding: dict[Mode, float] = {}
    for problem in problems:
        hiding |= hiding_dampings(problem, nearest.outcome.residual)
    return nearest._replace(hiding=hiding)


def _simplest(tried: list[Identified]) -> Identified | None:
    """Return the first that fits, unless it leaves a factor out or a later one is far nearer."""
    fitted = [identified for identified in tried if identified.outcome.told is not None]
    if len(fitted) < 2:
        return next(iter(fitted), None)
    first, second = fitted
    is_odd = first.outcome.fit.form.mode in (Mode.SEPARATE, Mode.ONLY_A, Mode.ONLY_G)
    if is_odd or TOLD_WITHIN * second.outcome.residual < first.outcome.residual:
        return second
    return first


def _problems(pair: Pair, operands: Operands, precision: str | None) -> list[Problem]:
    """Return the problem of the factors and that of EK-FAC, for those that the layer has."""
    groups, outputs, inputs = pair.gradient.shape
    width = max(outputs, inputs)

    def type_of(*dtypes: str) -> str:
        return coarsest([*dtypes, precision or "float64"])

    def rounding_with(*bases: str) -> Rounding:
        # An error in a stored basis acts like one in the gradient, and like one in the update.
        factors = [array.dtype for array in operands.arrays]
        gradient = type_of(pair.gradient_type, *bases)
        return rounding_of(gradient, type_of(pair.update_type, *bases), factors, width)

    def factor_of(array: LazyArray) -> Factor:
        values, vectors = _eigenpairs(array, groups, precision)
        stored = relative_error(type_of(array.dtype), width)
        # No solver works in a half type.
        solved = min(rounding_with().arithmetic, relative_error("float32", width))
        return Factor.of(values, vectors, stored, solved)

    problems = []
    if operands.a is not None:
        is_single = operands.g is None
        g = Factor.of_basis(groups, outputs) if operands.g is None else factor_of(operands.g)
        curvature = Curvature(factor_of(operands.a), g, is_single=is_single)
        problems.append(pose(curvature, pair.gradient, pair.update, rounding_with()))
    if operands.ekfac:
        qa, qg, corrected = operands.ekfac
        eigenvalues = load_finite(corrected).reshape(pair.gradient.shape)
        curvature = Curvature(_stored_basis(qa, groups), _stored_basis(qg, groups), eigenvalues)
        rounding = rounding_with(*(array.dtype for array in operands.ekfac))
        problems.append(pose(curvature, pair.gradient, pair.update, rounding))
    return problems


def _eigenpairs(
    array: LazyArray, groups: int, precision: str | None
) -> tuple[Floats, Floats | None]:
    """Return the eigenvalues [groups, n] and the vectors of a factor. A diagonal has no vectors."""
    members = [decompose(member(array, group), precision) for group in range(groups)]
    values = np.stack([decomposed.values for decomposed in members])
    vectors = [decomposed.vectors for decomposed in members if decomposed.vectors is not None]
    return values, np.stack(vectors) if vectors else None


def _stored_basis(basis: LazyArray, groups: int) -> Factor:
    """Return one of EK-FAC's bases. A diagonal factor stands for the identity."""
    width = basis.shape[-1]
    if basis.ndim == 1:
        return Factor.of_basis(groups, width)
    return Factor.of_basis(groups, width, load_finite(basis).reshape(groups, width, width))


def _in_basis(factor: Factor, basis: Factor) -> Factor:
    """Return `factor` with its eigenvalues in the order of the vectors of `basis`."""
    if factor.vectors is None or basis.vectors is None:
        return factor
    overlaps = (factor.vectors.mT @ basis.vectors) ** 2
    return factor._replace(values=np.einsum("kn,knm->km", factor.values, overlaps))
