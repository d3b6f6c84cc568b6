"""What examining a derived array can show, and the probes that keep that cheap."""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array
from kfac_cli.numerics.precision import EPS, HALF
from kfac_cli.numerics.survey import BadValues

# Up to this width the whole test costs a few milliseconds. Past it, quicker tests clear what is
# plainly sound, and all else still gets the whole test.
NARROW = 256
# Random vectors that stand in for the identity. They estimate a norm to within a factor of
# MARGIN, but for one time in 100,000 at worst, which is for a matrix of rank 1.
PROBES = 32
MARGIN = 2


class Flaw(Enum):
    SHAPE = auto()
    ZERO = auto()
    SKEWED = auto()  # Q^T Q is not I
    UNFIT = auto()  # it is not what the factor gives
    TRANSPOSED = auto()
    REVERSED = auto()
    NEGATIVE = auto()
    ASYMMETRIC = auto()
    POWER = auto()  # it is another power of the factor
    AHEAD = auto()  # it belongs to a larger factor than this one can have decayed from
    SINGULAR = auto()


class Verdict(NamedTuple):
    """`size` is the measure that shows the flaw, and `limit` what would have been sound."""

    flaw: Flaw | None = None
    size: float = math.nan
    limit: float = math.nan
    bad: BadValues | None = None
    skipped: str = ""  # why it was not judged at all
    partial: str = ""  # why it was not held against its factor


ALONE = "there is no sound factor beside it"
UNRECORDED = "the dump does not record how it follows from its factor"
UNBORN = Verdict(skipped="it is still as the optimiser set it up, before its first update.")


def probes(n: int, dtype: np.dtype[np.floating]) -> Array:
    """V [n, PROBES], for which V V^T is the identity on average, and on its diagonal exactly."""
    signs = np.random.default_rng(n).choice([-1.0, 1.0], (n, PROBES))
    return np.asarray(signs / math.sqrt(PROBES), dtype)


def rounding(n: int, precision: str) -> float:
    """The relative error of a sound decomposition of width n that is stored in `precision`.

    A solver's grows with n. Half types are worked out in float32, and rounded once: by up to a
    whole step in an entry, as some libraries round at random, and Q enters a product twice.
    """
    solver = 8 * max(32, n) * min(EPS[precision], EPS["float32"])
    return solver + (3 * EPS[precision] if precision in HALF else 0.0)


def is_untouched(matrix: Array) -> bool:
    """Is it zero or a multiple of the identity, as optimisers start their bases and roots?"""
    diagonal = matrix.diagonal()
    even = bool((diagonal == diagonal[0]).all()) and not matrix[0, 1:].any()
    return even and np.count_nonzero(matrix) == np.count_nonzero(diagonal)
