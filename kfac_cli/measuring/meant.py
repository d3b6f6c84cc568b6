"""Tells the NaN and Inf that are faults from the infinities that are meant."""

from kfac_cli.model.infinite_settings import may_be_infinite
from kfac_cli.model.layer import Entry, Role
from kfac_cli.numerics.finite import BadValues, bad_values, is_mask


def unmeant_values(entry: Entry) -> BadValues:
    """Return its NaN and Inf, or none if they are a constant's, a limit's or a mask's Inf."""
    bad = bad_values(entry.array)
    if not bad.total or bad.nans:
        return bad
    return BadValues() if _is_infinity_meant(entry) else bad


def _is_infinity_meant(entry: Entry) -> bool:
    if entry.role is Role.SETTING:
        return may_be_infinite(entry.name)
    if entry.role is Role.UNKNOWN:
        return is_mask(entry.array)
    return entry.role is Role.CONSTANT
