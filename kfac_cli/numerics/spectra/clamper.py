"""Moves the eigenvalues of a symmetric matrix that lie outside an interval to its ends."""

import math

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.algebra import symmetrize_in_place
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.solvers import dense


class Clamper:
    """Keeps the eigenpairs of `matrix` [n, n], as the interval may have to be narrowed again."""

    def __init__(self, matrix: Floats, ends: tuple[float, float], eps: float) -> None:
        """`ends` are its extreme eigenvalues, and `eps` is of the type it will be rounded to."""
        self.matrix, self.ends, self.eps = matrix, ends, eps
        self.values, self.vectors = np.empty(0), np.empty((len(matrix), 0))
        self.known_below = -math.inf

    def clamped(self, low: float, high: float) -> Floats:
        self._prepare(low, high)
        wanted = np.clip(self.values, low, high)
        if self._rebuilds(low, high):
            result = (self.vectors * wanted) @ self.vectors.T
        else:
            moved = wanted != self.values
            vectors = self.vectors[:, moved]
            result = (vectors * (wanted - self.values)[moved]) @ vectors.T
            result += self.matrix
        symmetrize_in_place(result)
        return result

    def rounding(self, low: float, high: float) -> float:
        """How far rounding the entries is likely to lower the eigenvalues that are raised to `low`.

        On their k vectors the rounding is a random matrix, whose norm is about 2 sqrt(k) times
        one of its entries. An entry of M rounds by about 0.2 eps of itself.
        """
        self._prepare(low, high)
        vectors = self.vectors[:, self.values < low]
        if not vectors.size or self._rebuilds(low, high):
            return 0.0
        weights, scale = np.square(vectors).mean(axis=1), max(map(abs, self.ends)) or 1.0
        rows = (np.square(row / scale) @ weights for row in self.matrix)
        typical = scale * math.sqrt(weights @ np.fromiter(rows, np.float64))
        return 0.5 * self.eps * (math.sqrt(vectors.shape[1]) + 1) * typical

    def _rebuilds(self, low: float, high: float) -> bool:
        """Correcting a large eigenvalue would leave its rounding error behind."""
        return self.ends[1] > high or self.ends[0] < -max(self.ends[1], low)

    def _prepare(self, low: float, high: float) -> None:
        needed = math.inf if self._rebuilds(low, high) else low
        if needed <= self.known_below:
            return
        pairs, n = None, len(self.matrix)
        if n >= dense.WIDE and needed < math.inf:
            from kfac_cli.numerics.solvers.lowest import lowest_pairs

            norm = frobenius(self.matrix)
            # Room for the margin, so that widening it does not start this again.
            self.known_below = low + 1e-5 * abs(low) + 16 * self.eps * norm / n
            pairs = lowest_pairs(self.matrix, norm, min(self.ends[0], low), self.known_below)
        if pairs is None:
            pairs, self.known_below = dense.eigenpairs(self.matrix), math.inf
        self.values, self.vectors = pairs
