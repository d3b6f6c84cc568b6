"""Finds the hints, and tries them on a pair of arrays that failed."""

from collections.abc import Callable

import numpy as np

from kfac_cli.commands.compare import hints
from kfac_cli.commands.compare.hint import Hint
from kfac_cli.commands.compare.pair import ArrayPair, Context
from kfac_cli.model.arrays import LazyArray
from kfac_cli.numerics.differences.comparison import Agreement, Comparison
from kfac_cli.numerics.differences.where import locate
from kfac_cli.rules.explained import defined_in

# In the order in which they are tried.
HINTS: list[Hint] = defined_in(hints, Hint)


@np.errstate(all="ignore")
def diagnose(
    actual: LazyArray,
    expected: LazyArray,
    comparison: Comparison,
    context: Callable[[], Context] = Context,
) -> Agreement:
    """Return the verdict on a pair with, if it failed, where it differs and the first hint to fit.

    `context` may read a file, so it is called only for a pair that failed.
    """
    verdict = comparison.judge(actual, expected)
    if verdict.status not in ("different", "shape"):
        return verdict
    if verdict.status == "different":
        verdict = verdict._replace(where=locate(actual, expected, comparison, verdict))
    pair = ArrayPair(actual, expected, comparison, verdict, context())
    for hint in HINTS:
        cause = hint.cause(pair)
        if cause is not None:
            return verdict._replace(hint=hint.name, cause=cause or None)
    return verdict
