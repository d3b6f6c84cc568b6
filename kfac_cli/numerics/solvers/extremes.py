"""The two extreme eigenvalues of a wide factor, without the rest.

The largest comes from Lanczos on M, and is then proved to be so. The smallest comes from Lanczos
on (M - shift I)^-1. A factor's small eigenvalues lie close together, so that is quick only when
the shift is just under the smallest. A cheap float32 pass finds such a shift, and decides nothing
else: the float64 factorisation proves it a lower bound, and the float64 iteration gives the value.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import is_moderate
from kfac_cli.numerics.precision import EPS, RESOLUTION
from kfac_cli.numerics.solvers.lanczos import (
    Ritz,
    StoppingTest,
    lanczos,
    random_start,
    worst_error,
)
from kfac_cli.numerics.solvers.shifted import Shifted

# The residual to reach, relative to the eigenvalue. It is far under the promised 1e-6 because
# an extreme eigenvalue that the start vector barely touches shows only faintly in the residual.
TOLERANCE = 1e-10
# The same for a bound on the error itself.
ACCURACY = 7e-7
# An eigenvalue above float64's resolution has true digits, so it settles to this share of the
# rounding noise.
NOISE_SHARE = 1e-3
# The residual for the float32 pass, which has only to place a shift.
ROUGH_TOLERANCE = 2e-3
# The most steps of Lanczos on M, on each float64 inverse, and on the float32 inverse.
PLAIN_STEPS = 400
INVERSE_STEPS = 44
ROUGH_STEPS = 28
# The most shifts that are tried before the dense solver takes over.
FACTORISATIONS = 6
# After a shift that was too high, the next lies this many times as far under the guess.
RETREAT = 8
# Past this width, the float32 copy costs more memory than its time is worth.
ROUGH_WIDTH = 16_384


class Guess(NamedTuple):
    """The smallest eigenvalue is probably within `margin` below `value`."""

    value: float
    margin: float
    vector: Floats  # [n], where the next iteration starts


def extremes(
    matrix: Floats, norm: float, floor: float, damping: float, bracket: tuple[float, float] | None
) -> tuple[float, float] | None:
    """Return the smallest and the largest eigenvalue of the symmetric `matrix` [n, n].

    `norm` is its Frobenius norm, `floor` its noise floor, and `bracket` where the smallest is
    expected. That one is accurate relative to itself plus `damping`. `matrix` is overwritten.

    The result is None, and `matrix` as it was, when an eigenvalue lies below -floor or the
    iterations do not settle.
    """
    if not is_moderate(norm):
        return None
    shifted = Shifted(matrix)
    # The start follows from the matrix, so that no matrix is blind to it by construction.
    start = random_start(len(matrix), seed=zlib.crc32(shifted.diagonal.tobytes()))
    top = lanczos(shifted.multiply, start, PLAIN_STEPS, _within(TOLERANCE))
    if not (top.converged and top.value > 0 and _is_largest(shifted, top.value, norm)):
        return None
    if bracket:
        low, high = bracket
        guess = Guess(high, high - low, start)
    else:
        guess = _rough_guess(matrix, norm, start) or Guess(0.0, floor, start)
    smallest = _smallest(shifted, guess, norm, floor, damping)
    if smallest is None:
        shifted.restore()
        return None
    return min(smallest, top.value), top.value


def _within(tolerance: float) -> StoppingTest:
    """Return the test that a residual is at most `tolerance` times its estimate."""
    return lambda value, residual, _steps: residual <= tolerance * value


def _is_largest(shifted: Shifted, value: float, norm: float) -> bool:
    """Return whether no eigenvalue lies above `value`, within ACCURACY. M is left whole."""
    # The eigenvalues' squared distances from their mean add up to a known sum. If another were
    # as far from the mean as this one, the two alone would pass that.
    n = len(shifted.diagonal)
    mean = float(shifted.diagonal.mean())
    squared_distances = norm * norm - n * mean * mean
    rounding = n * RESOLUTION * norm * norm
    if value > mean and 2 * (value - mean) ** 2 > squared_distances + rounding:
        return True
    is_bounded = shifted.bounded_by(value * (1 + ACCURACY))
    shifted.restore()
    return is_bounded


def _smallest(
    shifted: Shifted, guess: Guess, norm: float, floor: float, damping: float
) -> float | None:
    """Return the smallest eigenvalue, or None if it is under -floor or does not settle.

    Each round factorises just under the guess. If that works, Lanczos on the inverse gives the
    answer or a better guess. If it fails, the next round tries lower.
    """
    lower_bound = -floor  # not proved yet, but nothing lower is of use
    upper_bound = math.inf  # a factorisation that fails shows an eigenvalue under its shift
    for _ in range(FACTORISATIONS):
        shift = max(lower_bound, guess.value - guess.margin)
        if not shifted.factor(shift):
            if shift == lower_bound:
                return None
            upper_bound = shift
            guess = guess._replace(margin=RETREAT * guess.margin)
            continue
        is_settled = _settled_test(len(guess.vector), shift, norm, damping)
        ritz = lanczos(shifted.solve, guess.vector, INVERSE_STEPS, is_settled)
        if not ritz.value > 0:
            return None
        if ritz.converged:
            smallest = shift + 1 / ritz.value
            if smallest <= upper_bound + RESOLUTION * norm + ACCURACY * damping:
                return smallest
            return None  # the iteration missed the eigenvalue that a failure showed
        lower_bound = shift
        guess = _guess(shift, ritz, EPS["float64"] * norm)
    return None


def _settled_test(n: int, shift: float, norm: float, damping: float) -> StoppingTest:
    """Return the test for when Lanczos on (M - shift I)^-1 may stop.

    M is [n, n], with the Frobenius norm `norm`. The test passes once M's smallest eigenvalue is
    known accurately relative to itself plus `damping`, or as well as float64's rounding allows.
    """

    def is_settled(value: float, residual: float, steps: int) -> bool:
        smallest = shift + 1 / value
        # Beside a damping, the whole stretch from the shift up may be too short to matter.
        doubt = min(1, worst_error(n, steps)) / value
        if damping and doubt <= ACCURACY * (shift + damping):
            return True
        # Under float64's resolution the digits are rounding, and need not settle.
        noise = EPS["float64"] * norm
        if abs(smallest) > RESOLUTION * norm:
            noise *= NOISE_SHARE
        allowed_error = max(TOLERANCE * abs(smallest + damping), noise)
        # An error r in the inverse's eigenvalue is one of r / value^2 in M's.
        return residual <= value * value * allowed_error

    return is_settled


def _guess(shift: float, ritz: Ritz, noise: float) -> Guess:
    """Return the guess for M that `ritz`, of (M - shift I)^-1, gives, with `noise` to spare."""
    margin = 1 / ritz.value - 1 / (ritz.value + ritz.residual)
    return Guess(shift + 1 / ritz.value, margin + noise, ritz.vector)


def _rough_guess(matrix: Floats, norm: float, start: Floats) -> Guess | None:
    """Return a guess from a float32 copy of `matrix` [n, n], or None if that cannot give one."""
    n = len(matrix)
    fits_float32 = 1e-15 < norm < 1e15  # with room to square it
    if n > ROUGH_WIDTH or not fits_float32:
        return None
    rough = Shifted(matrix.astype(np.float32))
    rounding = EPS["float32"] * norm
    if not rough.factor(-rounding):
        return None
    ritz = lanczos(rough.solve, start, ROUGH_STEPS, _within(ROUGH_TOLERANCE))
    if not ritz.value > 0:
        return None
    guess = _guess(-rounding, ritz, noise=4 * rounding / math.sqrt(n))
    if guess.value < guess.margin:
        # float32 cannot tell it from zero, so its vector may be of no real eigenvalue.
        return Guess(min(guess.value, 0.0), guess.margin / 2, start)
    # The random part keeps every eigenvector in the start, whatever float32 made of them.
    return guess._replace(vector=guess.vector + start / math.sqrt(n))
