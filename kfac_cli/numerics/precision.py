"""What a stored type can resolve: noise floors, tolerances, and the type that results take."""

import math
from collections.abc import Iterable

import numpy as np

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.spelling import option

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
RTOL = {"float64": 1e-7, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
# The types of 16 bits or fewer, with their smallest numbers.
HALF = {"float16": 2.0**-24, "bfloat16": 2.0**-133}
for _name, _bits, _least in (
    ("float8_e4m3fn", 3, -9),
    ("float8_e4m3fnuz", 3, -10),
    ("float8_e5m2", 2, -16),
    ("float8_e5m2fnuz", 2, -17),
    ("float8_e8m0fnu", 0, -127),
):
    # One step of rounding, since more than that would let nearly any two arrays pass.
    EPS[_name], RTOL[_name], HALF[_name] = 2.0**-_bits, min(2.0**-_bits, 0.25), 2.0**_least
SMALLEST_NORMAL = {"float64": 2.0**-1022, "float32": 2.0**-126}
SMALLEST_NORMAL |= {name: smallest / EPS[name] for name, smallest in HALF.items()}
# An eigenvalue must pass this share of ||M||_F for float64 arithmetic to see it as positive.
RESOLUTION = 8 * EPS["float64"]


def float_type(dtype: str) -> str:
    """The float type whose rounding `dtype` has. Integers count as float64."""
    return dtype if dtype in EPS else "float64"


def coarsest(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=lambda dtype: EPS[float_type(dtype)])


def result_type(dtypes: Iterable[str]) -> str:
    """float32 when every input is a float of at most 32 bits, otherwise float64."""
    return "float64" if "float64" in map(float_type, dtypes) else "float32"


def noise_floor(matrix: Floats, norm: float, precision: str, unit: float = 1.0) -> float:
    """The size under which an eigenvalue of `matrix` [m, n] cannot be told from rounding.

    `norm` is its Frobenius norm, and `unit` what it was multiplied by after it was stored.
    """
    # Only the half types' floor needs the rows' norms.
    squares = np.einsum("ij,ij->i", matrix, matrix).max() if precision in HALF else math.nan
    return floor_from_norms(max(matrix.shape), norm, math.sqrt(squares), precision, unit)


def floor_from_norms(n: int, norm: float, row_norm: float, precision: str, unit: float) -> float:
    """Return the noise floor at width `n`, from the Frobenius norm and the largest row norm."""
    eps = EPS[precision]
    if precision in HALF:
        return 2 * eps * row_norm + math.sqrt(n) * HALF[precision] * unit
    return (8 if precision == "float32" else max(8, n)) * eps * norm


def symmetry_tolerance(n: int, precision: str) -> float:
    """The largest ||M - M^T||_F / ||M||_F that rounding explains."""
    steps = 1 if precision in HALF else 8 if precision == "float32" else max(8, n)
    return 2 * steps * EPS[precision]


@np.errstate(all="ignore")
def narrow(values: Floats, dtype: str, what: str = "the result") -> Array:
    """`values` rounded to `dtype`, or an error when they are out of its range."""
    peak = max(values.max(initial=0), -values.min(initial=0))
    if not math.isfinite(peak):
        raise InvalidParameterError(f"{what} overflows float64. Scale the inputs down.")
    if dtype == "float32" and peak and not 2.0**-126 <= peak <= float(np.finfo(dtype).max):
        raise InvalidParameterError(
            f"{what} {'overflows' if peak > 1 else 'underflows'} float32: its largest entry "
            f"is {peak:.3g}. Use {option('dtype', 'float64')}."
        )
    return values.astype(dtype, copy=False)
