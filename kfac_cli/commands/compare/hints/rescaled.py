"""The hint for two matrices whose rows and columns each have a scale of their own."""

from typing import NamedTuple

import numpy as np

from kfac_cli.commands.compare.hint import MatrixHint
from kfac_cli.commands.compare.pair import GAP, RESOLVED, ArrayPair
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import EPS

# The fewest entries that must agree beyond those that fix the scales. Chance brings each within
# 1 / GAP about once in GAP times, so it does that for five less than once in ten million.
LEAST_CHECKS = 5
# The fit of a dense matrix settles in a few sweeps, and one that is nearly diagonal in dozens.
MOST_SWEEPS = 100
# The power method settles in this many steps wherever one direction dominates.
POWER_STEPS = 8


class _Scales(NamedTuple):
    """A scale for each row and each column of a matrix [m, n]."""

    rows: Floats  # [m]
    columns: Floats  # [n]

    def apply(self, matrix: Floats) -> Floats:
        """Return diag(rows) M diag(columns)."""
        scaled = matrix * self.rows[:, None]
        scaled *= self.columns
        return scaled

    def inverse(self) -> "_Scales":
        """Return the scales that undo these."""
        return _Scales(1 / self.rows, 1 / self.columns)


class Rescaled(MatrixHint):
    """Each row and column has a scale of its own, as in D H D.

    Positive scales are fitted, and with them the pair must pass. Any two diagonal matrices, or of
    rank 1, differ only so. Therefore five entries must agree beyond those that fix the scales, and
    thirty times better than sampling noise of that size would leave them.

    Why it matters: The matrix is of features in other units, so its eigenvectors differ too, and
    no single scale mends it.

    Example: A quantiser divides each input channel by a smoothing scale, and its Hessian is of the
    input before that.

    What to do: Check on which side of a per-channel scale, such as a norm layer's weight, each
    side takes its samples.
    """

    name = "rescaled"
    order = 75

    def matrix_cause(self, pair: ArrayPair) -> str | None:
        if _checks(pair) < LEAST_CHECKS:
            return None
        scales = _from_diagonals(pair) if pair.symmetric else _by_least_squares(pair)
        if not all(np.isfinite(part).all() and (part > 0).all() for part in scales):
            return None
        if not (pair.fits(scales.apply(pair.expected_values)) and _beyond_chance(pair, scales)):
            return None
        return _describe(pair, scales)


def _checks(pair: ArrayPair) -> int:
    """Return how many of expected's entries are left to test the scales, once some fix them."""
    filled = pair.expected_values != 0
    if pair.symmetric:
        return int(filled.sum() - np.diag(filled).sum()) // 2
    return int(filled.sum() - filled.any(axis=0).sum() - filled.any(axis=1).sum()) + 1


def _quotient(top: Floats, bottom: Floats) -> Floats:
    """Return top / bottom, with 1 where `bottom` is 0, since a row of zeros fits any scale."""
    return np.asarray(np.divide(top, bottom, out=np.ones_like(top), where=bottom != 0))


def _from_diagonals(pair: ArrayPair) -> _Scales:
    """Return the D for which D expected D has actual's diagonal."""
    scales = np.sqrt(_quotient(np.diag(pair.actual_values), np.diag(pair.expected_values)))
    return _Scales(scales, scales)


def _by_least_squares(pair: ArrayPair) -> _Scales:
    """Return the scales that bring expected nearest to actual, fitting each side in turn."""
    squares = pair.expected_values / pair.norm
    products = pair.actual_values / pair.norm
    products *= squares
    squares *= squares
    rows = np.ones(len(squares))
    columns = np.ones(squares.shape[1])
    for _ in range(MOST_SWEEPS):
        before = columns
        rows = _quotient(products @ columns, squares @ columns**2)
        columns = _quotient(rows @ products, rows**2 @ squares)
        if (rows <= 0).any() or np.allclose(columns, before, rtol=pair.rtol / GAP, atol=0):
            break
    return _Scales(rows, columns)


def _beyond_chance(pair: ArrayPair, scales: _Scales) -> bool:
    """Return whether the scales leave far less than they would of noise between two samples.

    Scales take up all the noise in a matrix of rank 1. Of any other's they leave about the share
    that lies outside its largest direction. All is measured with the rows and columns brought to
    one size, so that a few large features do not decide it.
    """
    to_one_size = _sizes(pair).inverse()
    expected = to_one_size.apply(pair.expected_values)
    actual = to_one_size.apply(pair.actual_values)
    norm = frobenius(expected)
    outside = _outside_largest_direction(expected) / norm
    if outside <= RESOLVED * EPS[pair.precision]:
        return False
    one_scale = np.vdot(actual, expected) / norm**2
    left_by_one_scale = frobenius(actual - one_scale * expected) / frobenius(actual)
    left_by_scales = frobenius(scales.inverse().apply(actual) - expected) / norm
    return GAP * max(left_by_scales, EPS["float64"]) < left_by_one_scale * outside


def _sizes(pair: ArrayPair) -> _Scales:
    """Return the size of each of expected's rows and columns, with 1 for those of zeros."""
    expected = pair.expected_values
    if pair.symmetric:
        roots = np.sqrt(np.abs(np.diag(expected)))
        roots[roots == 0] = 1
        return _Scales(roots, roots)
    rows = np.abs(expected).max(axis=1)
    rows[rows == 0] = 1
    columns = np.abs(expected / rows[:, None]).max(axis=0)
    columns[columns == 0] = 1
    return _Scales(rows, columns)


def _outside_largest_direction(matrix: Floats) -> float:
    """Return the Frobenius distance from `matrix` [m, n] to the nearest one of rank 1."""
    direction = matrix[np.einsum("ij,ij->i", matrix, matrix).argmax()]
    for _ in range(POWER_STEPS):
        direction = (matrix @ direction) @ matrix
        direction /= frobenius(direction)
    return frobenius(matrix - np.outer(matrix @ direction, direction))


def _describe(pair: ArrayPair, scales: _Scales) -> str:
    """Return the cause, with the range of the scales. Rows and columns of zeros have none."""
    rows = scales.rows[pair.expected_values.any(axis=1)]
    columns = scales.columns[pair.expected_values.any(axis=0)]
    if pair.symmetric:
        return (
            f"actual is D expected D, for a diagonal D from {_span(rows)}: usually samples taken "
            "on the other side of a per-channel scale, as in smoothing or a norm layer."
        )
    if np.allclose(columns, columns[0], rtol=pair.rtol, atol=0):
        return f"each row of actual is expected's times a scale, from {_span(rows * columns[0])}."
    if np.allclose(rows, rows[0], rtol=pair.rtol, atol=0):
        return (
            f"each column of actual is expected's times a scale, from {_span(columns * rows[0])}."
        )
    products = np.array([rows.min() * columns.min(), rows.max() * columns.max()])
    return f"each row and column has a scale of its own. Their products run from {_span(products)}."


def _span(values: Floats) -> str:
    """Return "0.56 to 5.0": two digits, or as many more as tell the ends apart."""
    for digits in range(2, 17):
        low, high = (f"{end:#.{digits}g}".rstrip(".") for end in (values.min(), values.max()))
        if low != high and "e+" not in high:
            break
    return f"{low} to {high}"
