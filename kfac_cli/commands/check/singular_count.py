"""Counts an optimiser's singular factors, which get no finding, for the summary of `check`."""

from collections.abc import Sequence

from kfac_cli.commands.check.subjects import Case, FactorCase
from kfac_cli.numerics.spectra.measurements import Status
from kfac_cli.text import count


def singular_lines(cases: Sequence[Case]) -> list[str]:
    """Return a line that counts the optimisers' singular factors, or no line if there are none.

    Factors that are all zeros, or that were judged under a damping, are left to the rules.
    """
    factors = [case for case in cases if isinstance(case, FactorCase) and case.in_optimiser]
    singular = [case for case in factors if _is_singular(case)]
    if not singular:
        return []
    return [
        f"The optimiser has {count(len(singular), 'singular factor')}, which its epsilon covers."
    ]


def _is_singular(case: FactorCase) -> bool:
    if case.settings.damping is not None or case.is_empty:
        return False
    return case.damped.status in (Status.SINGULAR, Status.NEAR_SINGULAR)
