"""What a stored type can resolve: noise floors, tolerances, and the type that results take.

docs/numerics.md gives the evidence for the floors.
"""

import math
from collections.abc import Iterable

import numpy as np

from kfac_cli import refusals
from kfac_cli.model.arrays import Array, Floats

# The gap between 1 and the next number of each float type.
EPS = {
    "float64": 2.0**-52,
    "float32": 2.0**-23,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "float8_e4m3fn": 2.0**-3,
    "float8_e4m3fnuz": 2.0**-3,
    "float8_e5m2": 2.0**-2,
    "float8_e5m2fnuz": 2.0**-2,
    "float8_e8m0fnu": 1.0,
}
# The half types, which have 16 bits or fewer, with the smallest positive number of each.
HALF = {
    "float16": 2.0**-24,
    "bfloat16": 2.0**-133,
    "float8_e4m3fn": 2.0**-9,
    "float8_e4m3fnuz": 2.0**-10,
    "float8_e5m2": 2.0**-16,
    "float8_e5m2fnuz": 2.0**-17,
    "float8_e8m0fnu": 2.0**-127,
}
# The relative difference within which two arrays of a type agree. A float8 type gets one step of
# rounding and at most a quarter, since more would let nearly any two arrays pass.
RTOL = {"float64": 1e-7, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
RTOL |= {name: min(eps, 0.25) for name, eps in EPS.items() if name.startswith("float8")}
# The smallest number of each type that has all its digits.
SMALLEST_NORMAL = {"float64": 2.0**-1022, "float32": 2.0**-126}
SMALLEST_NORMAL |= {name: smallest / EPS[name] for name, smallest in HALF.items()}

# The steps of rounding that a healthy factor gathers while it is summed.
ROUNDING_STEPS = 8
# An eigenvalue must pass this share of ||M||_F for float64 arithmetic to see it as positive.
RESOLUTION = ROUNDING_STEPS * EPS["float64"]


def float_type(dtype: str) -> str:
    """Return the float type whose rounding `dtype` has. Integers count as float64."""
    return dtype if dtype in EPS else "float64"


def coarsest(dtypes: Iterable[str]) -> str:
    """Return the one of `dtypes` that keeps the fewest digits."""
    return max(dtypes, key=lambda dtype: EPS[float_type(dtype)])


def result_type(dtypes: Iterable[str]) -> str:
    """Return float32 when every input is a float of at most 32 bits, and otherwise float64."""
    return "float64" if "float64" in map(float_type, dtypes) else "float32"


def noise_floor(matrix: Floats, norm: float, precision: str, unit: float = 1.0) -> float:
    """Return the size under which an eigenvalue of `matrix` [m, n] cannot be told from rounding.

    `norm` is its Frobenius norm, `precision` the float type whose rounding it carries, and `unit`
    what it was multiplied by after it was stored.
    """
    row_norm = math.nan  # only a half type's floor needs it
    if precision in HALF:
        row_norm = math.sqrt(np.einsum("ij,ij->i", matrix, matrix).max())
    return floor_from_norms(max(matrix.shape), norm, row_norm, precision, unit)


def floor_from_norms(n: int, norm: float, row_norm: float, precision: str, unit: float) -> float:
    """Return the noise floor at width `n`, from the Frobenius norm and the largest row norm.

    half types: 2 * eps * row_norm + sqrt(n) * smallest positive number * unit
    float32:    8 * eps * norm
    float64:    max(8, n) * eps * norm
    """
    eps = EPS[precision]
    if precision in HALF:
        return 2 * eps * row_norm + math.sqrt(n) * HALF[precision] * unit
    return _rounding_steps(n, precision) * eps * norm


def symmetry_tolerance(n: int, precision: str) -> float:
    """Return the largest ||M - M^T||_F / ||M||_F that rounding explains at width `n`."""
    return 2 * _rounding_steps(n, precision) * EPS[precision]


def _rounding_steps(n: int, precision: str) -> int:
    """Return how many times eps the entries of a sound matrix of width `n` may be off."""
    if precision in HALF:
        return 1
    if precision == "float32":
        return ROUNDING_STEPS
    # In float64 the solver's own error counts too, and that grows with the width.
    return max(ROUNDING_STEPS, n)


@np.errstate(all="ignore")
def narrow(values: Floats, dtype: str, label: str = refusals.RESULT) -> Array:
    """Return `values` rounded to `dtype`, or refuse them by `label` if they leave its range."""
    peak = max(values.max(initial=0), -values.min(initial=0))
    if not math.isfinite(peak):
        raise refusals.overflows_float64(label)
    if dtype == "float32" and peak:
        greatest = float(np.finfo(dtype).max)
        if not SMALLEST_NORMAL[dtype] <= peak <= greatest:
            raise refusals.outside_float32(label, peak)
    return values.astype(dtype, copy=False)


@np.errstate(all="ignore")
def representable(low: float, high: float, dtype: str) -> tuple[float, float]:
    """Return the least and the greatest number of `dtype` in [low, high]. There must be one."""
    least, most = np.array([low, high]).astype(dtype)
    if float(least) < low:
        least = np.nextafter(least, np.inf)
    if float(most) > high:
        most = np.nextafter(most, -np.inf)
    if least > most:
        raise refusals.no_number_between(low, high, dtype)
    return float(least), float(most)


def decomposition_error(n: int, precision: str) -> float:
    """Return the relative error of a sound decomposition of width `n`, stored in `precision`.

    A solver's error is 8 * max(32, n) * eps. Half types are worked out in float32, and rounded
    once, which adds 3 of their own eps: an entry moves by up to a whole step, as some libraries
    round at random, and Q enters a product twice.
    """
    solver_error = 8 * max(32, n) * min(EPS[precision], EPS["float32"])
    if precision in HALF:
        return solver_error + 3 * EPS[precision]
    return solver_error
