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
    actual: LazyArray,
    expected: LazyArray,
    actual_weights: Floats | None,
    expected_weights: Floats | None,
) -> Alignment:
    """Match the signs and the order of actual's columns to expected's. Both are [..., n, n].

    The weights [..., n] are each side's eigenvalues, where they are known. With neither, the
    columns keep their order, since what goes with them is out of sight. So do those of stacks.
    """
    require_matrix(actual.label, actual.shape, copies=6)
    basis = actual.load()
    reference = expected.load()
    weights = actual_weights if expected_weights is None else expected_weights
    order = None
    if weights is not None and basis.ndim == 2:
        order = _best_order(basis, reference)
        if order is not None:
            basis = basis[:, order]
            if expected_weights is None:
                weights = weights[order]
    cosines = (basis * reference).sum(axis=-2, keepdims=True)
    basis = basis * np.where(cosines < 0, -1, 1)
    operators = None
    if weights is not None and weights.any():
        weights = weights / np.abs(weights).max()
        operators = _operator(basis, weights), _operator(reference, weights)
    return Alignment((InMemory(basis), expected), operators, order)


def _best_order(basis: Floats, reference: Floats) -> Array | None:
    """Return the order of `basis`'s columns that overlaps most with `reference`, if finite."""
    overlap = np.abs(reference.T @ basis)
    if not np.isfinite(overlap).all():
        return None
    from scipy.optimize import linear_sum_assignment

    _, columns = linear_sum_assignment(overlap * overlap, maximize=True)
    return np.asarray(columns)


def _operator(basis: Floats, weights: Floats) -> LazyArray:
    """Return Q diag(w) Q^T."""
    return InMemory((basis * weights[..., None, :]) @ basis.mT)


def rayleigh(basis: LazyArray, factor: LazyArray) -> Floats:
    """Return diag(Q^T M Q) [..., n]: the eigenvalue of `factor` for each column of `basis`."""
    require_matrix(basis.label, basis.shape, copies=3)
    vectors = basis.load()
    return np.asarray((vectors * (factor.load() @ vectors)).sum(axis=-2))
