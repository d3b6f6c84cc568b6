"""The usual slips of an implementation, each as the problem that is left once it is undone."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.fitting.problem import Curvature, Factor, Problem, pose, root_mean_square
from kfac_cli.numerics.fitting.search import Outcome, search

# In a right update every entry has the sign of the gradient's, or every entry the opposite one.
# Where under this share of the products is left in their sum, a search would be wasted.
LEAST_AGREEMENT = 0.5


class Slip(Enum):
    """What an implementation did wrong."""

    SWAPPED = auto()  # A stands on the left, and G on the right
    UPDATE_TRANSPOSED = auto()
    GRADIENT_TRANSPOSED = auto()
    KRONECKER_ORDER = auto()  # A (x) G on a gradient that is flattened row by row
    BASIS_A_TRANSPOSED = auto()
    BASIS_G_TRANSPOSED = auto()
    BASES_TRANSPOSED = auto()
    LEFT_IN_EIGENBASIS = auto()


class Slipped(NamedTuple):
    """A slip, and the fit once it is undone."""

    slip: Slip
    outcome: Outcome


def find_slip(problem: Problem, gradient: Floats, update: Floats) -> Slipped | None:
    """Return the first slip that explains `update`. `problem` was posed from the two arrays."""
    for slip, undone in _undone(problem, gradient, update):
        products = undone.gradient * undone.update
        if abs(products.sum()) < LEAST_AGREEMENT * np.abs(products).sum():
            continue
        outcome = search(undone)
        if outcome.told is not None:
            return Slipped(slip, outcome)
    return None


def _undone(problem: Problem, gradient: Floats, update: Floats) -> Iterator[tuple[Slip, Problem]]:
    """Yield each slip that the shapes allow, with the problem that it leaves."""
    curvature = problem.curvature
    rounding = problem.rounding
    groups, outputs, inputs = gradient.shape
    if outputs == inputs:
        yield Slip.SWAPPED, pose(curvature, gradient.mT, update.mT, rounding)
        yield Slip.GRADIENT_TRANSPOSED, pose(curvature, gradient.mT, update, rounding)
    # For a square weight this is the transpose, and for any other a transposed buffer.
    other_shape = groups, inputs, outputs
    reordered = update.reshape(other_shape).mT
    yield Slip.UPDATE_TRANSPOSED, pose(curvature, gradient, reordered, rounding)
    if outputs != inputs:
        reordered_gradient = gradient.reshape(other_shape).mT
        yield Slip.KRONECKER_ORDER, pose(curvature, reordered_gradient, reordered, rounding)

    # An eigenvector's sign is arbitrary, so only the sizes can agree. Its place may be reversed.
    sizes = np.abs(update) / root_mean_square(update)
    turned = problem.in_turned_basis(curvature.a, curvature.g)
    rows = slice(None) if curvature.g.vectors is None else slice(None, None, -1)
    columns = slice(None) if curvature.a.vectors is None else slice(None, None, -1)
    for ordered in (sizes, sizes[:, rows, columns]):
        signed = np.copysign(ordered, problem.gradient)
        yield Slip.LEFT_IN_EIGENBASIS, replace(turned, update=signed)

    for slip, other in _with_transposed_bases(curvature):
        yield slip, pose(other, gradient, update, rounding)


def _with_transposed_bases(curvature: Curvature) -> Iterator[tuple[Slip, Curvature]]:
    """Yield the curvature with the eigenvectors of A, of G and of both taken from rows."""
    a = _transposed(curvature.a)
    g = _transposed(curvature.g)
    if a:
        yield Slip.BASIS_A_TRANSPOSED, curvature._replace(a=a)
    if g:
        yield Slip.BASIS_G_TRANSPOSED, curvature._replace(g=g)
    if a and g:
        yield Slip.BASES_TRANSPOSED, curvature._replace(a=a, g=g)


def _transposed(factor: Factor) -> Factor | None:
    return None if factor.vectors is None else factor._replace(vectors=factor.vectors.mT)
