"""How large attention's logits are, from its weights alone."""

import math

import numpy as np

from kfac_cli.model.arrays import Floats


@np.errstate(all="ignore")
def logit_spread(query: Floats, key: Floats, gain: Floats | None) -> float:
    """Return ||(W_q gamma)^T (W_k gamma)||_F / sqrt(d_head) for one head.

    `query` and `key` are its weights [d_head, width], and `gain` [width] is that of the norm before
    them. For independent inputs of unit variance, this is the standard deviation of a logit.
    """
    if gain is not None:
        query = query * gain
        key = key * gain
    # The trace of a product of two small Gram matrices, in place of the [width, width] product.
    square = float(np.vdot(query @ query.T, key @ key.T))
    return math.sqrt(max(square, 0.0) / len(query))
