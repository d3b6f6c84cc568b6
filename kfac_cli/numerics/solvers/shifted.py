"""Cholesky factorisations of M - shift * I, made in the memory that M already has."""

import numpy as np
from scipy.linalg import blas, lapack

from kfac_cli.model.arrays import Array, Floats, upper_tiles


class Shifted:
    """A symmetric `matrix` [n, n], which keeps M in one triangle and a factor in the other.

    A factorisation that succeeds proves that no eigenvalue lies below its shift.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix.T  # the same matrix, in the column order that LAPACK works in
        self.diagonal = matrix.diagonal().copy()
        self.intact = True

    def factor(self, shift: float | Floats) -> bool:
        """Try M - shift * I = U^T U. Each row may have a shift of its own."""
        self.restore()
        self.intact = False
        np.fill_diagonal(self.matrix, self.diagonal - shift)
        return self._factored()

    def bounded_by(self, limit: float) -> bool:
        """Is limit * I - M positive definite, so that no eigenvalue lies above `limit`?"""
        self.restore()
        self.intact = False
        for j in range(len(self.matrix)):
            self.matrix[:j, j] *= -1
        np.fill_diagonal(self.matrix, limit - self.diagonal)
        return self._factored()

    def _factored(self) -> bool:
        potrf = lapack.spotrf if self.matrix.dtype == np.float32 else lapack.dpotrf
        return bool(potrf(self.matrix, lower=0, clean=0, overwrite_a=1)[1] == 0)

    def solve(self, vector: Floats) -> Floats:
        """(M - shift * I)^-1 @ vector, for the last shift that was factored."""
        trsv = blas.strsv if self.matrix.dtype == np.float32 else blas.dtrsv
        half = trsv(self.matrix, vector.astype(self.matrix.dtype), trans=1)
        return np.asarray(trsv(self.matrix, half), dtype=np.float64)

    def solve_block(self, block: Floats) -> Floats:
        return np.asarray(lapack.dpotrs(self.matrix, block)[0], dtype=np.float64)

    def multiply(self, vector: Floats) -> Floats:
        """M @ vector, before any factorisation."""
        return np.asarray(blas.dsymv(1.0, self.matrix, vector), dtype=np.float64)

    def restore(self) -> None:
        """Put M back whole."""
        if self.intact:
            return
        for rows, columns in upper_tiles(len(self.matrix)):
            mirror = self.matrix[columns, rows].T
            if rows == columns:
                mirror = np.triu(mirror) + np.triu(mirror, 1).T
            self.matrix[rows, columns] = mirror
        np.fill_diagonal(self.matrix, self.diagonal)
        self.intact = True
