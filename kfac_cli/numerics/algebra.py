"""Small operations on arrays that are held whole."""

import numpy as np

from kfac_cli.model.arrays import Floats, upper_tiles


def symmetrize_in_place(matrix: Floats) -> None:
    """Replace `matrix` [..., n, n] by (M + M^T) / 2, a tile at a time."""
    for rows, columns in upper_tiles(matrix.shape[-1]):
        # Halved first, so that the sum cannot overflow.
        mean = 0.5 * matrix[..., rows, columns] + 0.5 * matrix[..., columns, rows].mT
        matrix[..., rows, columns] = mean
        matrix[..., columns, rows] = mean.mT


def add_to_diagonal(matrix: Floats, shift: float) -> None:
    """Replace `matrix` [n, n] by M + shift * I."""
    np.fill_diagonal(matrix, matrix.diagonal() + shift)


def swapped(weight: Floats, groups: int) -> Floats:
    """Return a weight [in, out / groups, ...] as [out, in / groups, ...], or the other way."""
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return by_group.reshape(-1, *by_group.shape[2:])
