"""A fit's parameters as `precondition` takes them."""

from typing import NamedTuple

from kfac_cli.numerics.fitting.forms import Mode
from kfac_cli.numerics.fitting.problem import Curvature
from kfac_cli.numerics.fitting.search import Outcome


class Values(NamedTuple):
    """What a fit says. A number is None where it does not apply, or the data cannot tell it."""

    mode: Mode
    exponent: float | None
    scale: float | None
    damping: float | None = None
    damping_a: float | None = None
    damping_g: float | None = None
    relative_damping: float | None = None  # where each group of a stack has a damping of its own


def values_of(outcome: Outcome, curvature: Curvature) -> Values:
    """Return the values of an `outcome` that fits."""
    assert outcome.told is not None
    form = outcome.fit.form
    amounts = outcome.told.amounts
    values = Values(form.mode, outcome.told.exponent, outcome.told.scale)
    if form.mode is Mode.NONE:
        return values
    if form.mode is Mode.SEPARATE:
        return values._replace(damping_a=amounts[0], damping_g=amounts[1])
    (amount,) = amounts
    if amount is None:
        return values
    damping = amount * amount if form.mode is Mode.PI else amount
    if form.relative:
        return values._replace(relative_damping=damping)
    values = values._replace(damping=damping)
    if form.mode is Mode.FACTOR:
        return values._replace(damping_a=amount, damping_g=None if curvature.is_single else amount)
    (shifts,) = form.dampings
    # Under pi, each group of a stack shares the damping out in its own way.
    if form.mode is Mode.PI and len(shifts.a) == 1:
        on_a = float(amount * shifts.a[0] * curvature.a.unit)
        on_g = float(amount * shifts.g[0] * curvature.g.unit)
        return values._replace(damping_a=on_a, damping_g=on_g)
    return values


def in_words(values: Values) -> str:
    """Return a phrase such as "in mode pi, with damping 0.001 and exponent -1"."""
    numbers = {"damping": values.damping, "relative damping": values.relative_damping}
    if values.mode is Mode.SEPARATE:
        numbers = {"A's damping": values.damping_a, "G's damping": values.damping_g}
    numbers["exponent"] = values.exponent
    known = [f"{name} {number:.4g}" for name, number in numbers.items() if number is not None]
    names = {
        Mode.NONE: "a multiple of the gradient",
        Mode.ONLY_A: "by A alone",
        Mode.ONLY_G: "by G alone",
    }
    phrase = names.get(values.mode, f"in mode {values.mode}")
    if len(known) > 2:
        known = [", ".join(known[:-1]), known[-1]]
    return f"{phrase}, with {' and '.join(known)}" if known else phrase
