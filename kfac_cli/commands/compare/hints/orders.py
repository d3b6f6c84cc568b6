"""The hints for the same numbers in another order."""

import itertools
import math

import numpy as np

from kfac_cli.commands.compare.hint import Hint, for_each_matrix
from kfac_cli.commands.compare.pair import ArrayPair
from kfac_cli.numerics.norms import frobenius

# Sorted, two independent samples of n numbers are about 1 / sqrt(n) as far apart as before. A
# reordering must do twenty times better than that.
BEYOND_CHANCE = 0.05
# Where more splits than this fit, the rows are all of one size and tell nothing.
MAX_SPLITS = 4

# The (p, q) of an axis of length p * q that is read as [p, q].
Split = tuple[int, int]


class Swapped(Hint):
    """A stands for G, or a Kronecker product is in the other order.

    The hint is given if actual passes for the other factor of expected's layer. It is also given
    if expected is B (x) C and actual is C (x) B, to the tolerance of their float type.

    Why it matters: Each factor then acts on the wrong axis of the gradient. A square layer raises
    no error for that.

    Example: A weight [out, in] has the curvature G (x) A if it is flattened row by row, and
    A (x) G if column by column.

    What to do: Check which factor is saved under which name, and how the weight is flattened.
    """

    name = "swapped"
    order = 40

    def cause(self, pair: ArrayPair) -> str | None:
        partner = pair.context.partner
        if partner is not None and pair.comparison.judge(pair.actual, partner).passed:
            return "it is the other factor of expected's layer: A stands for G."
        return for_each_matrix(pair, _other_kronecker_order)


def _other_kronecker_order(pair: ArrayPair) -> str | None:
    """Return the cause if expected is B (x) C and actual is C (x) B, and else None."""
    if not pair.same_norm:
        return None
    row_splits = _interleavings(pair, axis=0)
    column_splits = _interleavings(pair, axis=1)
    for rows, columns in itertools.product(row_splits, column_splits):
        # For B (x) C, blocks[i, j, k, m] = B[i, k] * C[j, m].
        blocks = pair.expected_values.reshape(*rows, *columns)
        if not pair.fits(blocks.transpose(1, 0, 3, 2).reshape(pair.actual.shape)):
            continue
        # The slices through the largest entry give B and C with the least rounding.
        i, j, k, m = np.unravel_index(np.abs(blocks).argmax(), blocks.shape)
        outer = blocks[:, j, :, m]
        inner = blocks[i, :, k] / blocks[i, j, k, m]
        if pair.fits(np.kron(inner, outer)):
            return (
                "it is a Kronecker product in the other order: usually row-major against "
                "column-major flattening."
            )
    return None


def _splits(n: int) -> list[Split]:
    """Return each (p, q) with p * q = n and both above 1, in order of p."""
    small = [p for p in range(2, math.isqrt(n) + 1) if n % p == 0]
    large = [n // p for p in small]
    return [(p, n // p) for p in sorted({*small, *large})]


def _interleavings(pair: ArrayPair, axis: int) -> list[Split]:
    """Return the (p, q) for which actual's `axis` may be expected's, turned from [p, q] to [q, p].

    Only the norms of the rows (axis 0) or of the columns (axis 1) are compared, which is cheap.
    """
    actual_norms = np.linalg.norm(pair.actual_values, axis=1 - axis)
    expected_norms = np.linalg.norm(pair.expected_values, axis=1 - axis)
    fitting = []
    for split in _splits(len(actual_norms)):
        turned = expected_norms.reshape(split).T.ravel()
        if frobenius(turned - actual_norms) <= pair.rtol * pair.norm:
            fitting.append(split)
    return fitting[:MAX_SPLITS]


class Permuted(Hint):
    """The same entries stand in another order.

    The usual orders are tried first: a reshape, a transposed buffer, the bias first, and channels
    last. Failing those, the entries of both are sorted. Sorting brings any two samples of n
    numbers about sqrt(n) times closer, so it must do twenty times better than that, and pass.

    Why it matters: The norm is right, and often the eigenvalues too, but each entry acts on the
    wrong weight.

    Example: One side flattens a convolution's patch as [channels, height, width], and the other
    as [height, width, channels].

    What to do: Flatten as the weight is flattened, and put the bias at the same end on both sides.
    """

    name = "permuted"
    order = 60

    def cause(self, pair: ArrayPair) -> str | None:
        if not (pair.loadable and pair.same_norm):
            return None
        if usual := _usual_order(pair):
            return f"the same entries stand in another order: {usual}."
        actual = np.sort(pair.actual_values, axis=None)
        expected = np.sort(pair.expected_values, axis=None)
        limit = BEYOND_CHANCE * pair.distance / math.sqrt(actual.size)
        if frobenius(actual - expected) <= limit and pair.fits(actual, expected):
            return "the same entries stand in another order."
        return None


def _usual_order(pair: ArrayPair) -> str | None:
    """Return the words for a common reordering that turns expected into actual, if one does."""
    shape = pair.actual.shape
    expected = pair.expected_values
    if shape != expected.shape and pair.fits(expected.reshape(shape)):
        return "one is the other reshaped"
    if expected.ndim > 1:
        # Either may be the one that was turned, and a kernel's axes count as one.
        for as_matrix in ((len(expected), -1), (-1, len(expected))):
            if pair.fits(expected.reshape(as_matrix).T.reshape(shape)):
                return "a transposed buffer, filled in [in, out] order and read as [out, in]"
    if shape != expected.shape or len(shape) not in (2, 3):
        return None
    return _bias_first(pair) or _channels_last(pair)


def _bias_first(pair: ArrayPair) -> str | None:
    """Try moving the last column to the front, or back, and in a square matrix the row too."""
    choices_of_axes: list[tuple[int, ...]] = [(-1,)]
    if pair.actual.shape[-1] == pair.actual.shape[-2]:
        choices_of_axes.append((-2, -1))
    for shift, side in ((1, "actual"), (-1, "expected")):
        for axes in choices_of_axes:
            if pair.fits(np.roll(pair.expected_values, shift, axes)):
                return f"the bias comes first in {side}"
    return None


def _channels_last(pair: ArrayPair) -> str | None:
    """Try turning the columns from [p, q] to [q, p], and in a square matrix the rows too."""
    expected = pair.expected_values
    if expected.ndim != 2:
        return None
    rows, columns = expected.shape
    for p, q in _interleavings(pair, axis=1):
        order = np.arange(columns).reshape(p, q).T.ravel()
        fits = pair.fits(expected[:, order])
        if not fits and rows == columns:
            fits = pair.fits(expected[np.ix_(order, order)])
        if fits:
            return f"{p} x {q} against {q} x {p}, as with channels last"
    return None
