"""The dense solvers, which give every eigenvalue."""

from typing import Literal

import numpy as np

from kfac_cli.model.arrays import Floats

# From this width SciPy repays its import: it works in place, and has what the fast paths need.
WIDE = 1000


def all_eigenvalues(matrix: Floats) -> Floats:
    """Ascending eigenvalues of a symmetric matrix, which may be overwritten."""
    if len(matrix) < WIDE:
        return np.asarray(np.linalg.eigvalsh(matrix), dtype=np.float64)
    import scipy.linalg

    values = scipy.linalg.eigvalsh(matrix.T, overwrite_a=True, check_finite=False, driver="evd")
    return np.asarray(values, dtype=np.float64)


def eigenpairs(matrix: Floats) -> tuple[Floats, Floats]:
    """Ascending eigenvalues [n] and eigenvectors [n, n], as columns, of a symmetric matrix."""
    if len(matrix) < WIDE:
        values, vectors = np.linalg.eigh(matrix)
    else:
        import scipy.linalg

        # Divide and conquer is the quicker, but its workspace size overflows from 32,767.
        driver: Literal["evd", "evr"] = "evd" if len(matrix) < 32_767 else "evr"
        values, vectors = scipy.linalg.eigh(matrix.T, check_finite=False, driver=driver)
    return np.asarray(values, dtype=np.float64), np.asarray(vectors, dtype=np.float64)


def singular_values(matrix: Floats) -> Floats:
    """Ascending singular values of a matrix, which may be overwritten."""
    if min(matrix.shape) < WIDE:
        values = np.linalg.svdvals(matrix)
    else:
        import scipy.linalg

        values = scipy.linalg.svdvals(matrix.T, overwrite_a=True, check_finite=False)
    return np.asarray(values[::-1], dtype=np.float64)
