"""The few eigenpairs of a wide matrix that lie under a limit, without the rest."""

import numpy as np
import scipy.linalg
from scipy.linalg import blas, lapack

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.solvers.lanczos import random_start
from kfac_cli.numerics.solvers.shifted import Shifted

# ||M v - w v|| of each pair, relative to ||M||_F.
TOLERANCE = 1e-13
FIRST_BLOCK = 64
# A block this much larger than the number of pairs cannot miss a repeated eigenvalue.
SPARE = 8


def lowest_pairs(
    matrix: Floats, norm: float, smallest: float, limit: float
) -> tuple[Floats, Floats] | None:
    """Eigenvalues [k] under `limit` and their vectors [n, k]; None if many or slow to settle.

    It is block Lanczos on the inverse of the matrix shifted to just under its `smallest`.
    """
    if not 1e-100 < norm < 1e100:
        return None
    shift = smallest - max((limit - smallest) / 4, 1e-11 * norm)
    shifted, block, vectors = Shifted(matrix), FIRST_BLOCK, None
    if shifted.factor(shift):
        while vectors is None and block <= len(matrix) / 8:
            vectors, crowded = _iterate(shifted, block, 1 / (limit - shift), TOLERANCE * norm)
            block = 2 * block if crowded else len(matrix)
    shifted.restore()
    if vectors is None or not vectors.size:
        return None
    image = _product(matrix.T, vectors)
    values, rotation = scipy.linalg.eigh(_product(vectors, image, turn=True))
    vectors, image = _product(vectors, rotation), _product(image, rotation)
    settled = np.linalg.norm(image - vectors * values, axis=0).max() <= 10 * TOLERANCE * norm
    return (np.asarray(values, dtype=np.float64), vectors) if settled else None


def _iterate(
    shifted: Shifted, block: int, threshold: float, tolerance: float
) -> tuple[Floats | None, bool]:
    """A basis for the inverse's eigenvalues above `threshold`, and whether there are too many."""
    n = len(shifted.matrix)
    room = min(24, n // (2 * block)) * block
    basis, images = np.empty((n, room), order="F"), np.empty((n, room), order="F")
    projected, fresh, before = np.zeros((room, room)), random_start(n, block), -1
    for size in range(block, room + 1, block):
        old, new = slice(0, size - block), slice(size - block, size)
        for _ in range(2):
            if size > block:
                fresh = fresh - _product(basis[:, old], _product(basis[:, old], fresh, turn=True))
            fresh = _orthonormal(fresh)
        basis[:, new] = fresh
        images[:, new] = fresh = shifted.solve_block(fresh)
        projected[:size, new] = _product(basis[:, :size], fresh, turn=True)
        top = size - block, size - 1
        values, mixes = scipy.linalg.eigh(projected[:size, :size], lower=False, subset_by_index=top)
        wanted = int((values > threshold).sum())
        if wanted > block - SPARE:
            return None, True
        # One more application of the inverse, which is already at hand, damps what is left of
        # the large eigenvalues. The next pair down must be near enough to be told from these.
        values, mixes = values[-wanted - 1 :], mixes[:, -wanted - 1 :]
        cleaned = _product(images[:, :size], mixes)
        residuals = np.linalg.norm(cleaned - _product(basis[:, :size], mixes) * values, axis=0)
        clear = values[0] + residuals[0] < threshold or residuals[0] <= 1e-3 * values[0]
        if wanted == before > 0 and clear and (residuals <= tolerance * values**2)[1:].all():
            return _orthonormal(cleaned[:, 1:]), False
        before = wanted
    return None, False


def _product(left: Floats, right: Floats, turn: bool = False) -> Floats:
    return np.asarray(blas.dgemm(1.0, left, right, trans_a=turn), dtype=np.float64)


def _orthonormal(block: Floats) -> Floats:
    # The recursive QR, which is the quicker on a tall block.
    reflectors, triangle, _ = lapack.dgeqrt(block.shape[1], block)
    identity = np.eye(len(block), block.shape[1], order="F")
    return np.asarray(lapack.dgemqrt(reflectors, triangle, identity)[0], dtype=np.float64)
