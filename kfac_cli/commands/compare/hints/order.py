"""Names the one way in which two arrays that failed `compare` differ.

A hint is a function of a ArrayPair. It gives None, or the cause: a sentence, which may be empty.
"""

from collections.abc import Callable

import numpy as np

from kfac_cli.commands.compare.hints import orders, plain, spectral
from kfac_cli.commands.compare.hints.pair import ArrayPair, Context, Hint
from kfac_cli.model.arrays import LazyArray
from kfac_cli.numerics.differences.comparison import Agreement, Comparison

# In the order in which they are tried.
HINTS: dict[str, Hint] = {
    "scaled": plain.scaled,
    "transposed": plain.transposed,
    "bias": plain.bias,
    "swapped": orders.swapped,
    "damped": spectral.damped,
    "permuted": orders.permuted,
    "power": spectral.power,
    "low-rank": spectral.low_rank,
    "extra-samples": spectral.extra_samples,
    "rotated": spectral.rotated,
    "rounding": plain.rounding,
}


@np.errstate(all="ignore")
def explain(
    actual: LazyArray,
    expected: LazyArray,
    comparison: Comparison,
    context: Callable[[], Context] = Context,
) -> Agreement:
    """The verdict on a pair and, if it failed, the first hint that fits."""
    verdict = comparison.judge(actual, expected)
    if verdict.status in ("different", "shape"):
        pair = ArrayPair(actual, expected, comparison, verdict, context())
        for name, hint in HINTS.items():
            if (cause := hint(pair)) is not None:
                return verdict._replace(hint=name, cause=cause or None)
    return verdict
