"""The two extreme eigenvalues of a wide factor, without the rest.

The largest comes from Lanczos on M, and is then proved to be so. The smallest comes from Lanczos
on (M - shift I)^-1. A factor's
small eigenvalues lie close together, so the second is quick only when the shift is just under the
smallest. A cheap float32 pass finds such a shift, and decides nothing else: the float64
factorisation proves it a lower bound, and the float64 iteration gives the value.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.precision import EPS, RESOLUTION
from kfac_cli.numerics.solvers.lanczos import Ritz, lanczos, random_start, worst_error
from kfac_cli.numerics.solvers.shifted import Shifted

# The residual to reach, relative to the eigenvalue. It is far under the promised 1e-6 because
# an extreme eigenvalue that the start vector barely touches shows only faintly in the residual.
TOLERANCE = 1e-10
# The same for a bound on the error itself.
ACCURACY = 7e-7
PLAIN_STEPS, INVERSE_STEPS, ROUGH_STEPS = 400, 44, 28
FACTORISATIONS = 6
# Past this width, the float32 copy costs more memory than its time is worth.
ROUGH_WIDTH = 16_384


class Guess(NamedTuple):
    """The smallest eigenvalue is probably within `margin` below `value`."""

    value: float
    margin: float
    vector: Floats


def extremes(
    matrix: Floats, norm: float, floor: float, damping: float, bracket: tuple[float, float] | None
) -> tuple[float, float] | None:
    """(smallest, largest) eigenvalue of `matrix` [n, n], whose Frobenius norm is `norm`.

    The smallest is accurate relative to itself plus `damping`. The result is None, and `matrix`
    as it was, when an eigenvalue lies below -floor or the iterations do not settle.
    """
    if not 1e-100 < norm < 1e100:
        return None
    # The start follows from the matrix, so that no matrix is blind to it by construction.
    shifted = Shifted(matrix)
    start = random_start(len(matrix), seed=zlib.crc32(shifted.diagonal.tobytes()))
    top = lanczos(shifted.multiply, start, PLAIN_STEPS, lambda v, r, _: r <= TOLERANCE * v)
    if top.enough and top.value > 0 and _is_largest(shifted, top.value, norm):
        if bracket:
            guess = Guess(bracket[1], bracket[1] - bracket[0], start)
        else:
            guess = _rough_guess(matrix, norm, start) or Guess(0.0, floor, start)
        if (low := _smallest(shifted, guess, norm, floor, damping)) is not None:
            return min(low, top.value), top.value
    shifted.restore()
    return None


def _is_largest(shifted: Shifted, value: float, norm: float) -> bool:
    """Lanczos finds an eigenvalue. This proves that none lies above it, within ACCURACY."""
    # The eigenvalues' squared distances from their mean add up to a known sum. If another were
    # as far from the mean as this one, the two alone would pass that.
    n, mean = len(shifted.diagonal), float(shifted.diagonal.mean())
    spread = norm * norm - n * mean * mean
    if value > mean and 2 * (value - mean) ** 2 > spread + n * RESOLUTION * norm * norm:
        return True
    below = shifted.bounded_by(value * (1 + ACCURACY))
    shifted.restore()
    return below


def _smallest(
    shifted: Shifted, guess: Guess, norm: float, floor: float, damping: float
) -> float | None:
    proved = shift = -floor  # the first is not proved yet, but nothing lower is of use
    refuted = math.inf  # a factorisation that fails shows an eigenvalue under its shift

    def settled(value: float, residual: float, steps: int) -> bool:
        low = shift + 1 / value
        # Beside a damping, the whole stretch from the shift up may be too short to matter.
        doubt = min(1, worst_error(len(guess.vector), steps)) / value
        if damping and doubt <= ACCURACY * (shift + damping):
            return True
        # Under float64's resolution the digits are rounding, and need not settle.
        noise = EPS["float64"] * norm * (1 if abs(low) <= RESOLUTION * norm else 1e-3)
        return residual <= value * value * max(TOLERANCE * abs(low + damping), noise)

    for _ in range(FACTORISATIONS):
        shift = max(proved, guess.value - guess.margin)
        if not shifted.factor(shift):
            if shift == proved:
                return None
            refuted, guess = shift, guess._replace(margin=8 * guess.margin)
            continue
        ritz = lanczos(shifted.solve, guess.vector, INVERSE_STEPS, settled)
        if not ritz.value > 0:
            return None
        if ritz.enough:
            low = shift + 1 / ritz.value
            return low if low <= refuted + RESOLUTION * norm + ACCURACY * damping else None
        proved, guess = shift, _guess(shift, ritz, EPS["float64"] * norm)
    return None


def _guess(shift: float, ritz: Ritz, noise: float) -> Guess:
    margin = 1 / ritz.value - 1 / (ritz.value + ritz.residual)
    return Guess(shift + 1 / ritz.value, margin + noise, ritz.vector)


def _rough_guess(matrix: Floats, norm: float, start: Floats) -> Guess | None:
    if len(matrix) > ROUGH_WIDTH or not 1e-15 < norm < 1e15:
        return None
    rough, shift = Shifted(matrix.astype(np.float32)), -EPS["float32"] * norm
    if not rough.factor(shift):
        return None
    ritz = lanczos(rough.solve, start, ROUGH_STEPS, lambda value, r, _: r <= 2e-3 * value)
    if not ritz.value > 0:
        return None
    value, margin, vector = _guess(shift, ritz, -4 * shift / math.sqrt(len(matrix)))
    if value < margin:
        # float32 cannot tell it from zero, so its vector may be of no real eigenvalue.
        return Guess(min(value, 0.0), margin / 2, start)
    # The random part keeps every eigenvector in the start, whatever float32 made of them.
    return Guess(value, margin, vector + start / math.sqrt(len(start)))
