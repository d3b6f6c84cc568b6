"""The small operations of the `matrix` group, in float64."""

import numpy as np

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, require_range
from kfac_cli.limits import require_matrix, require_result
from kfac_cli.model.arrays import Floats, LazyArray, is_square
from kfac_cli.numerics.spectra.profile import symmetrize_in_place
from kfac_cli.numerics.survey import require_finite
from kfac_cli.spelling import option
from kfac_cli.text import dims


def load_finite(array: LazyArray, copies: float = 2) -> Floats:
    require_matrix(array.label, array.shape, copies)
    values = array.load()
    require_finite(values, array)
    return values


def require_shape(array: LazyArray, fits: bool, wanted: str) -> None:
    if not fits:
        raise DimensionMismatchError(
            f"{array.label} has shape {dims(array.shape)}, but must be {wanted}."
        )


@np.errstate(all="ignore")
def kron(a: LazyArray, b: LazyArray) -> Floats:
    """a [m, n] (x) b [p, q], shaped [m p, n q]."""
    for array in (a, b):
        require_shape(array, array.ndim == 2, "a 2-D matrix")
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    require_result(f"the Kronecker product of {a.label} and {b.label}", shape)
    return np.asarray(np.kron(load_finite(a), load_finite(b)), dtype=np.float64)


@np.errstate(all="ignore")
def moving_average(current: LazyArray, new: LazyArray, decay: float) -> Floats:
    """decay * current + (1 - decay) * new."""
    require_range("decay", decay, 0, 1)
    require_shape(new, new.shape == current.shape, f"{dims(current.shape)} like {current.label}")
    average, update = load_finite(current, copies=3), load_finite(new)
    average *= decay
    update *= 1 - decay
    average += update
    return average


def swapped(weight: Floats, groups: int) -> Floats:
    """A weight [in, out / groups, ...] as [out, in / groups, ...], or back."""
    split = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return split.reshape(-1, *split.shape[2:])


def diagonal(vector: LazyArray) -> Floats:
    """The [n, n] matrix with `vector` [n] on its diagonal."""
    require_shape(vector, vector.ndim == 1, "a 1-D vector")
    require_result(f"the diagonal matrix of {vector.label}", vector.shape * 2)
    return np.diag(load_finite(vector))


def symmetric_part(matrix: LazyArray) -> Floats:
    """(M + M^T) / 2, of a matrix [d, d] or of each in a stack [k, d, d]."""
    require_shape(matrix, is_square(matrix.shape) or matrix.shape == (0, 0), "a square matrix")
    values = load_finite(matrix)
    symmetrize_in_place(values)
    return values


def clamp(vector: LazyArray, low: float | None, high: float | None, dtype: str) -> Floats:
    """`vector` [n] held within [low, high], even after it is rounded to `dtype`."""
    if low is None and high is None:
        raise InvalidParameterError(
            f"there is nothing to clamp to. Give {option('min')}, {option('max')} or both."
        )
    require_range("min", None if low == -np.inf else low)
    require_range("max", None if high == np.inf else high)
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    if low > high:
        raise InvalidParameterError(
            f"{option('min', low)} is above {option('max', high)}. Swap them."
        )
    require_shape(vector, vector.ndim == 1, "a 1-D vector (`kfac regularize` clamps a matrix)")
    return np.clip(load_finite(vector), *representable(low, high, dtype))


@np.errstate(all="ignore")
def representable(low: float, high: float, dtype: str) -> tuple[float, float]:
    """The least and the greatest number of `dtype` in [low, high]."""
    least, most = np.array([low, high]).astype(dtype)
    if float(least) < low:
        least = np.nextafter(least, np.inf)
    if float(most) > high:
        most = np.nextafter(most, -np.inf)
    if least > most:
        raise InvalidParameterError(
            f"no {dtype} number lies between {low!r} and {high!r}. Use "
            f"{option('dtype', 'float64')}."
        )
    return float(least), float(most)
