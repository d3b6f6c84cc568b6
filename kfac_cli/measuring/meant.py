"""Tells the NaN and Inf that are faults from the infinities that are meant."""

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Role
from kfac_cli.numerics.finite import BadValues, bad_values, is_mask


def unmeant_values(array: LazyArray, role: Role) -> BadValues:
    """Return its NaN and Inf, or none if they are a constant's or an attention mask's Inf."""
    bad = bad_values(array)
    if not bad.total or bad.nans:
        return bad
    if role in (Role.CONSTANT, Role.SETTING) or (role is Role.UNKNOWN and is_mask(array)):
        return BadValues()
    return bad
