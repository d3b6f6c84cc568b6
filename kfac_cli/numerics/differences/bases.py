"""Two eigenbases compared by what they do and not by their signs or their order."""

from typing import NamedTuple

import numpy as np

from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array, Floats, InMemory, LazyArray


class Alignment(NamedTuple):
    """Pairs of arrays (actual, expected), of which any may show the two bases to be the same."""

    columns: tuple[LazyArray, LazyArray]  # with the signs and the order matched
    operators: tuple[LazyArray, LazyArray] | None  # Q diag(w) Q^T, with the same w on both sides
    order: Array | None  # expected's column j is actual's order[j]


@np.errstate(all="ignore")
def align(
    actual: LazyArray, expected: LazyArray, weights: tuple[Floats | None, Floats | None]
) -> Alignment:
    """The bases are [n, n] or stacks. `weights` are each side's eigenvalues, where they are known.

    With none the columns keep their order, since what goes with them is out of sight.
    """
    require_matrix(actual.label, actual.shape, copies=6)
    mine, theirs, order = actual.load(), expected.load(), None
    w = weights[0] if weights[1] is None else weights[1]
    if w is not None and mine.ndim == 2 and np.isfinite(overlap := np.abs(theirs.T @ mine)).all():
        from scipy.optimize import linear_sum_assignment

        order = linear_sum_assignment(overlap * overlap, maximize=True)[1]
        mine, w = mine[:, order], w[order] if weights[1] is None else w
    mine = mine * np.where((mine * theirs).sum(axis=-2, keepdims=True) < 0, -1, 1)
    operators = None
    if w is not None and w.any():
        w = w / np.abs(w).max()
        operators = (
            InMemory((mine * w[..., None, :]) @ mine.mT),
            InMemory((theirs * w[..., None, :]) @ theirs.mT),
        )
    return Alignment((InMemory(mine), expected), operators, order)


def rayleigh(basis: LazyArray, factor: LazyArray) -> Floats:
    """diag(Q^T L Q): the eigenvalue that goes with each column."""
    require_matrix(basis.label, basis.shape, copies=3)
    q = basis.load()
    return np.asarray((q * (factor.load() @ q)).sum(axis=-2))
