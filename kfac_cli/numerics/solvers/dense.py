"""The dense solvers, which give every eigenvalue.

SciPy is given the transpose, which is in the column order that LAPACK works in without a copy.
"""

from typing import Literal

import numpy as np

from kfac_cli.model.arrays import Floats

# From this width SciPy repays its import: it works in place, and has what the fast paths need.
WIDE = 1000
# From this width, the workspace of LAPACK's divide and conquer overflows a 32-bit integer.
TOO_WIDE_TO_DIVIDE = 32_767


def all_eigenvalues(matrix: Floats) -> Floats:
    """Return the ascending eigenvalues of a symmetric `matrix` [n, n]. It may be overwritten."""
    if len(matrix) < WIDE:
        return np.asarray(np.linalg.eigvalsh(matrix), dtype=np.float64)
    import scipy.linalg

    values = scipy.linalg.eigvalsh(matrix.T, overwrite_a=True, check_finite=False, driver="evd")
    return np.asarray(values, dtype=np.float64)


def eigenpairs(matrix: Floats) -> tuple[Floats, Floats]:
    """Return the ascending eigenvalues [n] of a symmetric `matrix`, and its eigenvectors [n, n].

    The vectors are columns. `matrix` [n, n] is left as it is.
    """
    if len(matrix) < WIDE:
        values, vectors = np.linalg.eigh(matrix)
    else:
        import scipy.linalg

        # Divide and conquer, "evd", is the quicker.
        driver: Literal["evd", "evr"] = "evd" if len(matrix) < TOO_WIDE_TO_DIVIDE else "evr"
        values, vectors = scipy.linalg.eigh(matrix.T, check_finite=False, driver=driver)
    return np.asarray(values, dtype=np.float64), np.asarray(vectors, dtype=np.float64)


def singular_values(matrix: Floats) -> Floats:
    """Return the ascending singular values of `matrix` [m, n], which may be overwritten."""
    if min(matrix.shape) < WIDE:
        values = np.linalg.svdvals(matrix)
    else:
        import scipy.linalg

        values = scipy.linalg.svdvals(matrix.T, overwrite_a=True, check_finite=False)
    return np.asarray(values[::-1], dtype=np.float64)
