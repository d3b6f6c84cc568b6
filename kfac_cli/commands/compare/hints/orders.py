"""The hints for the same numbers in another order."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from kfac_cli.commands.compare.hints.pair import ArrayPair, of_matrices
from kfac_cli.numerics.norms import frobenius

# Sorted, two independent samples of n numbers are about 1 / sqrt(n) as far apart as before. A
# reordering must do twenty times better than that.
BEYOND_CHANCE = 0.05


def swapped(pair: ArrayPair) -> str | None:
    partner = pair.context.partner
    if partner and pair.comparison.judge(pair.actual, partner).passed:
        return "it is the other factor of expected's layer: A stands for G."
    return _kronecker(pair)


@of_matrices
def _kronecker(pair: ArrayPair) -> str | None:
    for rows, columns in itertools.product(*_interleavings(pair)) if pair.same_norm else ():
        blocks = pair.e.reshape(*rows, *columns)
        if pair.fits(blocks.transpose(1, 0, 3, 2).reshape(pair.a.shape)):
            i, j, k, m = np.unravel_index(np.abs(blocks).argmax(), blocks.shape)
            if pair.fits(np.kron(blocks[i, :, k] / blocks[i, j, k, m], blocks[:, j, :, m])):
                return (
                    "it is a Kronecker product in the other order: usually row-major against "
                    "column-major flattening."
                )
    return None


def _splits(n: int) -> list[tuple[int, int]]:
    small = [p for p in range(2, math.isqrt(n) + 1) if n % p == 0]
    return [(p, n // p) for p in sorted({*small, *(n // p for p in small)})]


def _interleavings(pair: ArrayPair) -> Iterator[list[tuple[int, int]]]:
    """For rows and for columns: the (p, q) such that actual's are expected's, [p, q] to [q, p]."""
    for axis in (1, 0):
        mine, theirs = (np.linalg.norm(x, axis=axis) for x in (pair.a, pair.e))
        gaps = {x: frobenius(theirs.reshape(x).T.ravel() - mine) for x in _splits(len(mine))}
        # Where many fit, the rows are all of one size and tell nothing.
        yield [x for x, gap in gaps.items() if gap <= pair.rtol * pair.norm][:4]


def permuted(pair: ArrayPair) -> str | None:
    if not (pair.held and pair.same_norm):
        return None
    if known := _known_order(pair):
        return f"the same entries stand in another order: {known}."
    mine, theirs = np.sort(pair.a, axis=None), np.sort(pair.e, axis=None)
    near = frobenius(mine - theirs) <= BEYOND_CHANCE * pair.distance / math.sqrt(mine.size)
    return "the same entries stand in another order." if near and pair.fits(mine, theirs) else None


def _known_order(pair: ArrayPair) -> str | None:
    a, e = pair.a, pair.e
    if a.shape != e.shape and pair.fits(e.reshape(a.shape)):
        return "one is the other reshaped"
    # Either may be the one that was turned, and a kernel's axes count as one.
    turned = (e.reshape(len(e), -1).T, e.reshape(-1, len(e)).T) if e.ndim > 1 else ()
    if any(pair.fits(x.reshape(a.shape)) for x in turned):
        return "a transposed buffer, filled in [in, out] order and read as [out, in]"
    if a.shape != e.shape or a.ndim not in (2, 3):
        return None
    both = a.shape[-1] == a.shape[-2]
    for shift, axes in itertools.product((1, -1), [(-1,), (-2, -1)][: 1 + both]):
        if pair.fits(np.roll(e, shift, axes)):
            return f"the bias comes first in {'actual' if shift == 1 else 'expected'}"
    for split in [*_interleavings(pair)][1] if a.ndim == 2 else ():
        order = np.arange(a.shape[1]).reshape(split).T.ravel()
        if pair.fits(e[:, order]) or (both and pair.fits(e[np.ix_(order, order)])):
            return f"{split[0]} x {split[1]} against {split[1]} x {split[0]}, as with channels last"
    return None
