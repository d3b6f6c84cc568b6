"""Finds a negative eigenvalue under the noise floor, however many large features raise that floor.

An eigensolver's rounding is of one size throughout a matrix, so a factor that was rebuilt from its
eigenvalues may be negative along a dead or a tiny feature. But such noise has no preferred sign: it
makes about half of all that it swamps negative. So a negative eigenvalue is no noise if many
features of about its size are sound. Those features are its witnesses.
"""

from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import SMALLEST_NORMAL, noise_floor
from kfac_cli.numerics.solvers import dense
from kfac_cli.numerics.spectra.features import divide_features

# The witnesses that each negative eigenvalue needs. Of 11 signs that fall at random, at most one
# is negative 12 times in 2,048.
WITNESSES = 10
# A witness's diagonal entry is at most this many times the eigenvalue's size. Noise that has gone
# that far one way could have gone a few times as far the other, and a larger feature outlasts it.
REACH = 4


class Hidden(NamedTuple):
    """A negative eigenvalue that lies within the noise floor, and is no rounding."""

    at_most: float  # the smallest eigenvalue is no higher than this
    floor: float  # how far below zero rounding explains, on the scale of the small features


def witness_level(diagonal: Floats, precision: str, unit: float) -> float:
    """Return the least size that WITNESSES entries of `diagonal` [n] do not exceed, or else 0.

    `precision` and `unit` are as for `noise_floor`.
    """
    sound = _with_all_digits(diagonal, precision, unit)
    if len(sound) < WITNESSES:
        return 0.0
    return float(np.partition(sound, WITNESSES - 1)[WITNESSES - 1])


@np.errstate(all="ignore")
def least_depths(diagonal: Floats, level: float) -> Floats:
    """Return d [n], such that `find_hidden` finds nothing if M + diag(d) is positive definite."""
    return np.asarray(np.maximum(np.abs(diagonal), level) / REACH)


@np.errstate(all="ignore")
def find_hidden(matrix: Floats, level: float, precision: str, unit: float) -> Hidden | None:
    """Return the negative eigenvalue of the symmetric `matrix` [n, n] that has its witnesses.

    Every feature above `level`, which is `witness_level`, is scaled down to it. That keeps the
    eigenvalues' signs and brings a negative one nearer to zero, while the large features no longer
    drown it in the solver. `matrix` is overwritten.
    """
    sound = _with_all_digits(matrix.diagonal(), precision, unit)
    divide_features(matrix, np.sqrt(np.maximum(np.abs(matrix.diagonal()), level) / level))
    rounding = noise_floor(matrix, frobenius(matrix), precision, unit)
    floor = max(rounding, level / REACH)
    if _is_cleared(matrix, floor):
        return None
    return _if_witnessed(dense.all_eigenvalues(matrix), sound, rounding, floor)


def find_hidden_entry(values: Floats, precision: str, unit: float) -> Hidden | None:
    """Return what `find_hidden` does, for the diagonal matrix of the ascending `values` [n]."""
    floor = witness_level(values, precision, unit) / REACH
    return _if_witnessed(values, _with_all_digits(values, precision, unit), 0.0, floor)


def _if_witnessed(values: Floats, sound: Floats, rounding: float, floor: float) -> Hidden | None:
    """Return the first of the ascending `values` [n], if it is under -`floor` and has witnesses.

    They are among the diagonal entries `sound`. Values under -`rounding` count as negative.
    """
    smallest = float(values[0])
    witnesses = int((sound <= REACH * -smallest).sum())
    negative = int((values < -rounding).sum())
    if smallest < -floor and witnesses >= WITNESSES * negative:
        return Hidden(smallest, floor)
    return None


def _with_all_digits(diagonal: Floats, precision: str, unit: float) -> Floats:
    """Return the entries of `diagonal` [n] that are positive, and in their type's normal range."""
    return diagonal[diagonal > SMALLEST_NORMAL[precision] * unit]


def _is_cleared(matrix: Floats, floor: float) -> bool:
    """Return whether Cholesky shows a wide `matrix` [n, n] to have no eigenvalue under -`floor`.

    That is much quicker than finding them. If it does not, `matrix` is as it was.
    """
    if len(matrix) < dense.WIDE:
        return False
    from kfac_cli.numerics.solvers.shifted import Shifted

    shifted = Shifted(matrix)
    if shifted.factor(-floor):
        return True
    shifted.restore()
    return False
