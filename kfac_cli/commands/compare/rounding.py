"""Withholds the hint `rounding` where the two sources show a likelier cause.

Any small fault passes at bfloat16's tolerance, so one pair of arrays cannot tell the two apart.
"""

import re
from collections.abc import Sequence

from kfac_cli.commands.compare.context import Contexts
from kfac_cli.commands.compare.hints.streaming import Rounding
from kfac_cli.commands.compare.judge import Outcome
from kfac_cli.commands.compare.settings import ATTRIBUTES, Mismatch
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.precision import RTOL

# Settings that change how numbers are rounded, and not what is computed.
ARITHMETIC = re.compile(r"dtype|precision|tf32|(^|_)amp($|_)|fused|foreach|capturable|partitions")
# Settings that reach G alone.
BACKWARD = re.compile(r"fisher|grad_scale|loss|mc_samples|seed")


def without_doubtful_rounding(
    outcomes: Sequence[Outcome], actual: Snapshot, found: Sequence[Mismatch], contexts: Contexts
) -> list[Outcome]:
    """Return `outcomes`, less each `rounding` that a setting or a fellow array speaks against."""
    doubted = _fellows_of_a_fault(outcomes, actual)
    suspects = [mismatch for mismatch in found if _changes_the_result(mismatch)]
    revised = []
    for outcome in outcomes:
        if outcome.agreement.hint == Rounding.name:
            reaching = [x for x in suspects if x.array in ("", outcome.name)]
            if contexts.side(outcome.actual, outcome.expected) == "A":
                reaching = [x for x in reaching if not BACKWARD.search(x.name)]
            if reaching or outcome.actual in doubted:
                outcome = outcome.without_hint()
        revised.append(outcome)
    return revised


def _changes_the_result(mismatch: Mismatch) -> bool:
    """Return whether a setting is evidence that the two sides compute different things."""
    if ARITHMETIC.search(mismatch.name):
        return False
    if not mismatch.one_sided:
        return True
    # A writer notes what attributes it likes, and an option that is switched off does nothing.
    return mismatch.keeper != ATTRIBUTES and bool(mismatch.actual or mismatch.expected)


def _fellows_of_a_fault(outcomes: Sequence[Outcome], actual: Snapshot) -> set[Entry]:
    """Return the arrays of each parameter that has a running sum beyond rounding, with no hint.

    All are made from the same gradients. A basis or a root is no witness: it magnifies rounding.
    """
    faulty = set()
    for outcome in outcomes:
        error = outcome.agreement.relative_error or 0.0
        if not (outcome.agreement.passed or outcome.agreement.hint) and error > RTOL["bfloat16"]:
            faulty.add(outcome.actual)
    fellows: set[Entry] = set()
    for parameter in actual.parameters:
        sums = [*parameter.covariances]
        if parameter.corrected:
            sums.append(parameter.corrected)
        if parameter.moments:
            sums += parameter.moments.judged
        if not faulty.isdisjoint(sums):
            fellows.update(sums, parameter.entries)
    return fellows
