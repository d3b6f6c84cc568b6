"""What examining a derived array can show."""

import math
from enum import Enum, auto
from typing import NamedTuple

from kfac_cli.numerics.finite import BadValues


class Flaw(Enum):
    """What is wrong with a derived array."""

    SHAPE = auto()  # it does not fit the rest of its layer
    ZERO = auto()  # every entry is zero
    SKEWED = auto()  # Q^T Q is not I
    UNFIT = auto()  # it is not what the factor gives
    TRANSPOSED = auto()  # the eigenvectors are in rows
    REVERSED = auto()  # the eigenvalues are in the opposite order to their vectors
    PERMUTED = auto()  # they are in some other order than their vectors
    SHIFTED = auto()  # one number was added to all the eigenvalues
    SCALED = auto()  # all the eigenvalues were multiplied by one number
    NEGATIVE = auto()  # it is, or has, a negative eigenvalue
    ASYMMETRIC = auto()  # a root is not symmetric
    POWER = auto()  # it is another power of the factor
    AHEAD = auto()  # it belongs to a larger factor than this one can have decayed from
    SINGULAR = auto()  # a triangle has a zero on its diagonal


class Partial(Enum):
    """Why an array that is sound by itself was not held against its factor."""

    NO_FACTOR = auto()  # the factor is absent, or is itself unsound
    NO_BASIS = auto()  # eigenvalues lack a sound basis or factor
    UNRECORDED = auto()  # the exponent, the decay or the damping is unknown
    RANGE_TOO_WIDE = auto()  # rounding has taken a root's smallest eigenvalues
    ILL_CONDITIONED = auto()  # Newton's iteration may be as far off as the root is
    PSEUDO_INVERSE = auto()  # a root is zero where its factor is
    NOT_TRIANGULAR = auto()  # PSGD's Q is a full matrix
    MISSED_REFRESH = auto()  # it is too old for the last refresh, and may be from an earlier one


class Skip(Enum):
    """Why an array was not judged at all."""

    NOT_YET_UPDATED = auto()  # it still has the value that the optimiser started it with


class Verdict(NamedTuple):
    """The outcome for one array. `Verdict()` says that it is sound.

    `size` is the measure that shows the flaw, and `limit` what would have been sound. Some flaws
    use them otherwise. NEGATIVE: the smallest and the largest eigenvalue. POWER: the exponent
    found and the one due. TRANSPOSED: the off-diagonal share with Q and with Q^T. The `size` of
    SHIFTED is what was added, and that of SCALED is the multiple.
    """

    flaw: Flaw | None = None
    size: float = math.nan
    limit: float = math.nan
    bad: BadValues | None = None  # set if it holds NaN or Inf
    skipped: Skip | None = None
    partial: Partial | None = None
