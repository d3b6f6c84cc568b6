"""The facts that one pass over an array gives."""

import math
from dataclasses import dataclass

from kfac_cli.model.arrays import Shape
from kfac_cli.numerics.finite import BadValues


@dataclass(frozen=True, slots=True, kw_only=True)
class ArrayStats:
    """What one pass over an array M tells of it.

    Three passes extend it, each with a loop that is tuned for its use: `Survey` streams an array
    of any shape, `Profile` is of a matrix that is held whole for a solver, and `Fingerprint`
    keeps enough to tell later how the array has changed.

    `trace` and `asymmetry` are NaN where the shape has none, or the pass did not take them.
    """

    shape: Shape
    dtype: str  # the stored type
    bad: BadValues  # its NaN and Inf entries
    frobenius: float  # ||M||_F, the root of the sum of squares
    trace: float = math.nan
    asymmetry: float = math.nan  # ||M - M^T||_F / ||M||_F
