"""Random vectors that stand in for the identity, so that a wide array is cleared cheaply."""

import math

import numpy as np

from kfac_cli.model.arrays import Array

# Up to this width the whole test costs a few milliseconds. Past it, quicker tests clear what is
# plainly sound, and all else still gets the whole test.
NARROW = 256
# So many vectors estimate a norm to within a factor of MARGIN, but for one time in 100,000 at
# worst, which is for a matrix of rank 1.
PROBES = 32
MARGIN = 2


def probes(n: int, dtype: np.dtype[np.floating]) -> Array:
    """Return V [n, PROBES] for which V V^T is I on average, and on its diagonal exactly.

    So ||M V||_F estimates ||M||_F. The same `n` always gives the same V.
    """
    signs = np.random.default_rng(n).choice([-1.0, 1.0], (n, PROBES))
    return np.asarray(signs / math.sqrt(PROBES), dtype)
