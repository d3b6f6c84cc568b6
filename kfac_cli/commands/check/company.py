"""Sets each array that holds NaN or Inf beside the rest of its source, which may show a cause."""

import re
from collections import defaultdict
from collections.abc import Sequence

from kfac_cli.commands.check.subjects import (
    ArrayCase,
    Case,
    Company,
    DerivedCase,
    FactorCase,
    WeightCase,
)
from kfac_cli.model.experts import expert_family
from kfac_cli.numerics.finite import BadValues

Scanned = FactorCase | WeightCase | ArrayCase | DerivedCase
# What a quantiser's observer takes from the activations that it has seen.
SCALE = re.compile(r"(scale|amax|zero_point)[^/.]*$", re.I)


def bad_values_of(case: Scanned) -> BadValues:
    """Return the NaN and Inf entries that were found in the array of `case`."""
    if isinstance(case, DerivedCase):
        return case.verdict.bad or BadValues()
    if isinstance(case, ArrayCase):
        return case.bad
    return case.profile.bad


def mark_company(cases: Sequence[Case]) -> None:
    """Set the `company` of each of `cases` that holds NaN or Inf."""
    by_source: defaultdict[str, list[Scanned]] = defaultdict(list)
    for case in cases:
        if isinstance(case, Scanned):
            by_source[case.source].append(case)
    for scanned in by_source.values():
        spoilt = [case for case in scanned if bad_values_of(case).total]
        if not spoilt:
            continue
        finite = {expert_family(case.name) for case in scanned if not bad_values_of(case).total}
        finite.discard(None)
        company = Company.SPREAD if len(spoilt) > 1 else Company.ALONE
        if all(SCALE.search(case.name) and expert_family(case.name) in finite for case in spoilt):
            company = Company.IDLE_EXPERT
        for case in spoilt:
            case.company = company
