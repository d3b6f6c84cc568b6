"""Measures the error of a large product from its action on a few random directions.

This is Freivalds' test. The product's action can be worked out in float64 for a small part of the
product's own cost, and the gap between the two is the error's action, whatever its cause:
rounding, cancellation, overflow or underflow.
"""

import functools
import random

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.norms import frobenius

# One AVX-512 register of float64s, so fewer would cost no less.
DIRECTIONS = 8
# An estimate must be this many times under its limit. The estimate is poorest for an error of
# rank one, where its square goes as chi-squared with 8 degrees. Such an error passes once in 50
# times if it is just at the limit, and once in 7,000 if it is twice the limit.
MARGIN = 2


@functools.cache
def directions(width: int) -> Floats:
    """Return a seeded V [width, DIRECTIONS] for which ||E V||_F estimates ||E||_F.

    Its rows are random unit vectors, so an error that lies in one column of E is measured exactly.
    """
    # Importing NumPy's generators would take longer than drawing these one at a time.
    generator = random.Random(width)
    rows = np.array([generator.gauss() for _ in range(width * DIRECTIONS)]).reshape(width, -1)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows.flags.writeable = False
    return rows


def is_within(error: Floats, limit: float) -> bool:
    """Return whether `error`, which is E V or V^T E V, shows that ||E||_F is under `limit`."""
    return bool(np.isfinite(error).all()) and MARGIN * frobenius(error) <= limit
