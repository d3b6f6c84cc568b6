"""Moves the eigenvalues of a symmetric matrix that lie outside an interval to its ends."""

import math

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.algebra import symmetrize_in_place
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.solvers import dense


class Clamper:
    """Clamps one matrix, and keeps its eigenpairs, as the interval may have to be narrowed."""

    def __init__(self, matrix: Floats, ends: tuple[float, float], eps: float) -> None:
        """Take a symmetric `matrix` [n, n] whose smallest and largest eigenvalue are `ends`.

        `eps` is of the type that the result will be rounded to.
        """
        self.matrix = matrix
        self.smallest, self.largest = ends
        self.eps = eps
        # The k eigenpairs found so far, which are all those under `known_below`.
        self.values = np.empty(0)
        self.vectors = np.empty((len(matrix), 0))
        self.known_below = -math.inf

    def clamped(self, low: float, high: float) -> Floats:
        """Return V diag(clip(w, low, high)) V^T, where the matrix is V diag(w) V^T."""
        self._find_pairs(low, high)
        wanted = np.clip(self.values, low, high)
        if self._must_rebuild(low, high):
            result = (self.vectors * wanted) @ self.vectors.T
        else:
            moved = wanted != self.values
            vectors = self.vectors[:, moved]
            corrections = (wanted - self.values)[moved]
            result = (vectors * corrections) @ vectors.T
            result += self.matrix
        symmetrize_in_place(result)
        return result

    def rounding(self, low: float, high: float) -> float:
        """Return how far rounding is likely to lower the eigenvalues that are raised to `low`.

        On their k vectors the rounding is a random matrix, whose norm is about 2 sqrt(k) times
        one of its entries. An entry of M rounds by about 0.2 eps of itself.
        """
        self._find_pairs(low, high)
        vectors = self.vectors[:, self.values < low]
        if not vectors.size or self._must_rebuild(low, high):
            return 0.0
        # The root mean square of M's entries, each weighted by how much those vectors touch it.
        weights = np.square(vectors).mean(axis=1)
        scale = max(abs(self.smallest), abs(self.largest)) or 1.0  # keeps the squares in range
        row_squares = np.array([np.square(row / scale) @ weights for row in self.matrix])
        typical_entry = scale * math.sqrt(weights @ row_squares)
        return 0.5 * self.eps * (math.sqrt(vectors.shape[1]) + 1) * typical_entry

    def _must_rebuild(self, low: float, high: float) -> bool:
        """Return whether a large eigenvalue moves. Correcting one leaves its rounding behind."""
        return self.largest > high or self.smallest < -max(self.largest, low)

    def _find_pairs(self, low: float, high: float) -> None:
        """Find the eigenpairs that clamping to [low, high] takes, unless they are known."""
        needed_below = math.inf if self._must_rebuild(low, high) else low
        if needed_below <= self.known_below:
            return
        n = len(self.matrix)
        if n >= dense.WIDE and needed_below < math.inf:
            from kfac_cli.numerics.solvers.lowest import lowest_pairs

            norm = frobenius(self.matrix)
            # Room for the margin, so that widening it does not start this again.
            limit = low + 1e-5 * abs(low) + 16 * self.eps * norm / n
            pairs = lowest_pairs(self.matrix, norm, min(self.smallest, low), limit)
            if pairs is not None:
                self.values, self.vectors = pairs
                self.known_below = limit
                return
        self.values, self.vectors = dense.eigenpairs(self.matrix)
        self.known_below = math.inf
