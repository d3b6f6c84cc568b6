"""Norms and ratios that stay right at the ends of float64's range."""

import math

import numpy as np

from kfac_cli.model.arrays import Array

# Under this sum of squares, some of the squares may have underflowed and lost their digits.
LEAST_EXACT_SQUARES = 1e-280


@np.errstate(all="ignore")
def frobenius(values: Array) -> float:
    """Return sqrt(sum of squares) in float64, even where the squares overflow or underflow."""
    flat = np.asarray(values, dtype=np.float64).ravel(order="K")
    squares = float(np.dot(flat, flat))  # unlike @, dot lets other threads run
    if LEAST_EXACT_SQUARES < squares < math.inf:
        return math.sqrt(squares)
    peak = float(max(flat.max(initial=0), -flat.min(initial=0)))
    if peak == 0 or not math.isfinite(peak):
        return abs(peak)
    scaled = flat / peak
    return peak * math.sqrt(scaled @ scaled)


def skew_norm(block: Array, mirror: Array) -> float:
    """Return ||block - mirror^T||_F, for `block` [..., m, n] and `mirror` [..., n, m]."""
    # Most factors are symmetric to the bit.
    if np.array_equal(block, mirror.mT):
        return 0.0
    return frobenius(np.subtract(block, mirror.mT, dtype=np.float64))


def ratio(part: float, whole: float) -> float:
    """Return part / whole, taken as 0 when both are zero and as inf when only `whole` is."""
    if whole:
        return part / whole
    return math.inf if part else 0.0


def is_moderate(norm: float) -> bool:
    """Return whether `norm` is far enough inside float64's range to be squared or inverted."""
    return 1e-100 < norm < 1e100
