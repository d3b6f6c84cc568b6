"""Cholesky factorisations of M - shift * I, made in the memory that M already has."""

import numpy as np
from scipy.linalg import blas, lapack

from kfac_cli.model.arrays import Array, Floats, upper_tiles


class Shifted:
    """A symmetric `matrix` M [n, n], with M in one triangle and a factorisation in the other.

    A factorisation that succeeds proves that no eigenvalue lies below its shift. It overwrites the
    caller's array, until `restore` is called. The array is float32 or float64.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix.T  # the same matrix, in the column order that LAPACK works in
        self.diagonal = matrix.diagonal().copy()
        self._intact = True

    def factor(self, shift: float | Floats) -> bool:
        """Factorise M - shift * I as U^T U, and return whether it is positive definite.

        With a `shift` [n], each row has its own.
        """
        self.restore()
        np.fill_diagonal(self.matrix, self.diagonal - shift)
        return self._factor_upper_triangle()

    def bounded_by(self, limit: float) -> bool:
        """Return whether no eigenvalue lies above `limit`, by factorising limit * I - M."""
        self.restore()
        for column in range(len(self.matrix)):
            self.matrix[:column, column] *= -1
        np.fill_diagonal(self.matrix, limit - self.diagonal)
        return self._factor_upper_triangle()

    def solve(self, vector: Floats) -> Floats:
        """Return (M - shift * I)^-1 @ `vector` [n], for the last shift that was factorised."""
        solve_triangle = blas.strsv if self.matrix.dtype == np.float32 else blas.dtrsv
        half_solved = solve_triangle(self.matrix, vector.astype(self.matrix.dtype), trans=1)
        return np.asarray(solve_triangle(self.matrix, half_solved), dtype=np.float64)

    def solve_block(self, block: Floats) -> Floats:
        """Return what `solve` does, for each column of `block` [n, k]. M must be float64."""
        solution, _ = lapack.dpotrs(self.matrix, block)
        return np.asarray(solution, dtype=np.float64)

    def multiply(self, vector: Floats) -> Floats:
        """Return M @ `vector` [n]. M must be float64, and whole."""
        return np.asarray(blas.dsymv(1.0, self.matrix, vector), dtype=np.float64)

    def restore(self) -> None:
        """Put M back whole, from its lower triangle and the copy of its diagonal."""
        if self._intact:
            return
        for rows, columns in upper_tiles(len(self.matrix)):
            mirror = self.matrix[columns, rows].T
            if rows == columns:
                mirror = np.triu(mirror) + np.triu(mirror, 1).T
            self.matrix[rows, columns] = mirror
        np.fill_diagonal(self.matrix, self.diagonal)
        self._intact = True

    def _factor_upper_triangle(self) -> bool:
        """Replace the upper triangle by its Cholesky factor, and return whether it has one."""
        self._intact = False
        cholesky = lapack.spotrf if self.matrix.dtype == np.float32 else lapack.dpotrf
        _, failed = cholesky(self.matrix, lower=0, clean=0, overwrite_a=1)
        return not failed
