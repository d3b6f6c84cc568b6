"""The few eigenpairs of a wide matrix that lie under a limit, without the rest.

The method is block Lanczos on (M - shift I)^-1, with the shift just under the smallest eigenvalue.
The eigenvalues that are wanted are then the inverse's largest. As in `lanczos.py`, every product
goes through SciPy's BLAS.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import is_moderate
from kfac_cli.numerics.solvers.lanczos import random_start
from kfac_cli.numerics.solvers.shifted import Shifted

# ||M v - w v|| of each pair, relative to ||M||_F.
TOLERANCE = 1e-13
# The shift is at least this share of ||M||_F under the smallest eigenvalue, which is far more
# than the factorisation's rounding.
LEAST_GAP = 1e-11
# The vectors in a block at first. It doubles while it is too small, up to this share of the width.
FIRST_BLOCK = 64
LARGEST_BLOCK_SHARE = 1 / 8
# The most blocks in a basis.
MOST_STEPS = 24
# A block this much larger than the number of pairs cannot miss a repeated eigenvalue.
SPARE = 8
# The first pair that is not wanted need settle only to this share of itself.
NEIGHBOUR_TOLERANCE = 1e-3


class _Attempt(NamedTuple):
    """What iterating with one size of block gave."""

    basis: Floats | None = None  # [n, k], if it settled
    crowded: bool = False  # whether there are too many pairs for a block of that size


def lowest_pairs(
    matrix: Floats, norm: float, smallest: float, limit: float
) -> tuple[Floats, Floats] | None:
    """Return the eigenvalues [k] under `limit` and their vectors [n, k], of a symmetric `matrix`.

    `norm` is its Frobenius norm, and no eigenvalue is under `smallest`. The result is None if the
    pairs are many or slow to settle. `matrix` [n, n] is left as it was.
    """
    if not is_moderate(norm):
        return None
    shift = smallest - max((limit - smallest) / 4, LEAST_GAP * norm)
    shifted = Shifted(matrix)
    basis = None
    if shifted.factor(shift):
        basis = _top_basis(shifted, 1 / (limit - shift), TOLERANCE * norm)
    shifted.restore()
    if basis is None or not basis.size:
        return None
    # The pairs come from M itself, within that basis, and are tested against it.
    image = _product(matrix.T, basis)
    values, rotation = scipy.linalg.eigh(_overlaps(basis, image))
    vectors = _product(basis, rotation)
    residuals = np.linalg.norm(_product(image, rotation) - vectors * values, axis=0)
    if residuals.max() <= 10 * TOLERANCE * norm:
        return np.asarray(values, dtype=np.float64), vectors
    return None


def _top_basis(shifted: Shifted, threshold: float, tolerance: float) -> Floats | None:
    """Return a basis [n, k] for the inverse's eigenvalues above `threshold`, or None."""
    block_size = FIRST_BLOCK
    while block_size <= LARGEST_BLOCK_SHARE * len(shifted.matrix):
        attempt = _iterate(shifted, block_size, threshold, tolerance)
        if not attempt.crowded:
            return attempt.basis
        block_size *= 2
    return None


def _iterate(shifted: Shifted, block_size: int, threshold: float, tolerance: float) -> _Attempt:
    """Grow a basis by `block_size` vectors a step, until the pairs above `threshold` settle.

    `tolerance` is the residual that a pair may have as one of M.
    """
    n = len(shifted.matrix)
    room = min(MOST_STEPS, n // (2 * block_size)) * block_size
    basis = np.empty((n, room), order="F")
    images = np.empty((n, room), order="F")  # the inverse times the basis
    projected = np.zeros((room, room))  # the upper triangle of basis^T images
    block = random_start(n, block_size)
    previous_count = None
    for size in range(block_size, room + 1, block_size):
        start = size - block_size
        block = _orthonormal_beside(block, basis[:, :start])
        basis[:, start:size] = block
        block = shifted.solve_block(block)
        images[:, start:size] = block
        projected[:size, start:size] = _overlaps(basis[:, :size], block)
        values, coordinates = scipy.linalg.eigh(
            projected[:size, :size], lower=False, subset_by_index=(start, size - 1)
        )
        count = int((values > threshold).sum())
        if count > block_size - SPARE:
            return _Attempt(crowded=True)

        # The wanted pairs, after their neighbour just under the threshold.
        values = values[-count - 1 :]
        coordinates = coordinates[:, -count - 1 :]
        # One more application of the inverse, which is already at hand, damps what is left of
        # M's large eigenvalues.
        cleaned = _product(images[:, :size], coordinates)
        vectors = _product(basis[:, :size], coordinates)
        residuals = np.linalg.norm(cleaned - vectors * values, axis=0)
        is_steady = count > 0 and count == previous_count
        if is_steady and _have_settled(values, residuals, threshold, tolerance):
            return _Attempt(basis=_orthonormal(cleaned[:, 1:]))
        previous_count = count
    return _Attempt()


def _have_settled(values: Floats, residuals: Floats, threshold: float, tolerance: float) -> bool:
    """Return whether the wanted pairs are exact, and the first, their neighbour, is not one."""
    neighbour = values[0]
    doubt = residuals[0]
    is_told_apart = neighbour + doubt < threshold or doubt <= NEIGHBOUR_TOLERANCE * neighbour
    return bool(is_told_apart and (residuals[1:] <= tolerance * values[1:] ** 2).all())


def _product(left: Floats, right: Floats) -> Floats:
    """Return left @ right."""
    return np.asarray(blas.dgemm(1.0, left, right), dtype=np.float64)


def _overlaps(left: Floats, right: Floats) -> Floats:
    """Return left^T @ right."""
    return np.asarray(blas.dgemm(1.0, left, right, trans_a=True), dtype=np.float64)


def _orthonormal_beside(block: Floats, known: Floats) -> Floats:
    """Return `block` [n, k] made orthonormal, and orthogonal to the orthonormal `known` [n, m]."""
    for _ in range(2):  # the second pass removes what rounding left of the first
        if known.size:
            block = block - _product(known, _overlaps(known, block))
        block = _orthonormal(block)
    return block


def _orthonormal(block: Floats) -> Floats:
    """Return orthonormal columns [n, k] that span those of `block` [n, k]."""
    # The recursive QR, which is the quicker on a tall block.
    reflectors, triangle, _ = lapack.dgeqrt(block.shape[1], block)
    identity = np.eye(len(block), block.shape[1], order="F")
    columns, _ = lapack.dgemqrt(reflectors, triangle, identity)
    return np.asarray(columns, dtype=np.float64)
