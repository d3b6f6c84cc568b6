"""The operations of the `matrix` group. Each checks its operands, and works in float64."""

import numpy as np

from kfac_cli.commands.transform.operands import require_shape
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Floats, LazyArray, is_square
from kfac_cli.numerics.algebra import symmetrize_in_place
from kfac_cli.numerics.finite import load_finite
from kfac_cli.numerics.precision import representable
from kfac_cli.spelling import option
from kfac_cli.text import dims


@np.errstate(all="ignore")
def kron(a: LazyArray, b: LazyArray) -> Floats:
    """Return the Kronecker product [m p, n q] of `a` [m, n] and `b` [p, q]."""
    for array in (a, b):
        require_shape(array, array.ndim == 2, "a 2-D matrix")
    shape = (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1])
    require_result(f"the Kronecker product of {a.label} and {b.label}", shape)
    return np.asarray(np.kron(load_finite(a), load_finite(b)), dtype=np.float64)


@np.errstate(all="ignore")
def moving_average(current: LazyArray, new: LazyArray, decay: float) -> Floats:
    """Return decay * current + (1 - decay) * new, for two arrays of one shape."""
    require_range("decay", decay, 0, 1)
    require_shape(new, new.shape == current.shape, f"{dims(current.shape)} like {current.label}")
    average = load_finite(current, copies=3)
    update = load_finite(new)
    average *= decay
    update *= 1 - decay
    average += update
    return average


def diagonal(vector: LazyArray) -> Floats:
    """Return the [n, n] matrix with `vector` [n] on its diagonal."""
    require_shape(vector, vector.ndim == 1, "a 1-D vector")
    require_result(f"the diagonal matrix of {vector.label}", (vector.size, vector.size))
    return np.diag(load_finite(vector))


def symmetric_part(matrix: LazyArray) -> Floats:
    """Return (M + M^T) / 2, of a matrix [d, d] or of each in a stack [k, d, d]."""
    require_shape(matrix, is_square(matrix.shape) or matrix.shape == (0, 0), "a square matrix")
    values = load_finite(matrix)
    symmetrize_in_place(values)
    return values


def clamp(vector: LazyArray, low: float | None, high: float | None, dtype: str) -> Floats:
    """Return `vector` [n] held within [low, high], even after it is rounded to `dtype`.

    None, like an infinity, leaves that side open.
    """
    if low is None and high is None:
        raise InvalidParameterError(
            f"there is nothing to clamp to. Give {option('min')}, {option('max')} or both."
        )
    low = -np.inf if low is None else low
    high = np.inf if high is None else high
    if low != -np.inf:
        require_range("min", low)
    if high != np.inf:
        require_range("max", high)
    if low > high:
        raise InvalidParameterError(
            f"{option('min', low)} is above {option('max', high)}. Swap them."
        )
    require_shape(vector, vector.ndim == 1, "a 1-D vector (`kfac regularize` clamps a matrix)")
    return np.clip(load_finite(vector), *representable(low, high, dtype))
