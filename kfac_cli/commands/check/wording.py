"""Phrases that several rules of `check` share."""

import math

from kfac_cli.commands.check.subjects import Case, DampedCase, DerivedCase, FactorCase
from kfac_cli.model.experts import expert_family
from kfac_cli.numerics.precision import coarsest
from kfac_cli.spelling import option
from kfac_cli.text import count

FOREIGN = "It comes from another layer or step, or the factor was changed after it was derived."
WIDENED = "It may have been summed in a narrower type and widened before saving."


def name_the_type(otherwise: str = "") -> str:
    """Return the remedy for an array that was widened, and then the one for if it was not."""
    return f"If so, name that type with {option('precision')}. {otherwise}".strip()


def rank_clause(case: DampedCase) -> str:
    """Return `; rank r of n` for the end of some evidence, or nothing at full or unknown rank."""
    size = math.prod(side.profile.size for side in case.sides)
    if case.rank is None or case.rank == size:
        return ""
    return f"; rank {case.rank} of {size}"


def samples_clause(case: FactorCase) -> str:
    """Return the saved count of samples against the width, for the end of some evidence."""
    if case.samples is None:
        return ""
    return f"; it saw {count(case.samples, 'sample')} for a width of {case.profile.size}"


def more_samples(case: Case) -> str:
    """Return the remedy for a statistic that has seen too few samples."""
    if expert_family(case.name):
        return "Calibrate on more data, or send every token to every expert while calibrating."
    return "Collect it over more data."


def precision_of(case: DampedCase) -> str:
    """Return the coarsest float type that its matrices were rounded to."""
    return coarsest(side.profile.precision for side in case.sides)


def since_refresh(case: DerivedCase) -> str:
    """Return the start of some evidence, which says when an optimiser last derived the array."""
    schedule = case.layer.schedule if case.layer else None
    if schedule is None or not schedule.lags or schedule.step is None:
        return ""
    if schedule.refreshed_at is None:
        return f"at step {schedule.step}, "
    if schedule.fresh:
        return f"on step {schedule.step}, which is a refresh, "
    return f"since the refresh due at step {schedule.refreshed_at}, "
