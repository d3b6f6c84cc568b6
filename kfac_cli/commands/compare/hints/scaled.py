"""The hint for a constant factor, and what each factor usually means. It streams."""

import math

from kfac_cli.commands.compare.hint import Hint
from kfac_cli.commands.compare.pair import ArrayPair, Context
from kfac_cli.numerics.differences.comparison import is_one
from kfac_cli.numerics.precision import EPS
from kfac_cli.spelling import option

# Loss scales are powers of two, and from here up a batch is the less likely of the two.
LOSS_SCALE = 1024
# A fitted scale is trusted to this many times the error that is left once it is divided out.
MARGIN = 4
# One number in ten lies this near a whole number by chance, and no wider window is evidence.
NEAR_WHOLE = 0.05
# Powers of two are far apart, so one still shows in a blurred scale that is within this share.
NEAR_POWER = 0.02


class Scaled(Hint):
    """One array is a multiple of the other.

    The scale c in actual = c * expected is fitted by least squares. The hint is given if
    actual / c passes at the comparison's own tolerance. A cause is named only if c or 1 / c is a
    whole number, more nearly than chance would make it, or a recorded count, or if c is -1.

    Why it matters: The scale of a factor changes the size of the step, and how much a damping
    weighs against the curvature.

    Example: G from a mean loss over 32 examples is 1/32^2 of G from the summed loss.

    What to do: Look for a sum against a mean, over examples or positions. A square in G comes
    from a mean loss or a loss scale, and 2 from a hook that ran twice. If the scale is only a
    convention, give --up-to-scale.
    """

    name = "scaled"
    order = 10

    def cause(self, pair: ArrayPair) -> str | None:
        scale = pair.verdict.scale
        if not scale or not math.isfinite(scale) or is_one(scale):
            return None
        # Large integers that are off by one fit a scale that would be printed as 1.
        if pair.integers and f"{scale:.6g}" == "1":
            return None
        unscaled = pair.comparison.unscaled(pair.actual, pair.expected, scale)
        if not unscaled.passed:
            return None
        if pair.integers:
            return ""
        blur = MARGIN * max(unscaled.relative_error or 0.0, EPS[pair.precision])
        return _usual_cause(scale, blur, pair.context)


def _usual_cause(scale: float, blur: float, context: Context) -> str:
    """Return what actual = scale * expected usually means, or "". `blur` is a relative error."""
    if scale < 0:
        return "the sign is flipped." if abs(scale + 1) <= blur else ""
    ratio = max(scale, 1 / scale)
    over = "1/" if scale < 1 else ""
    larger, smaller = ("actual", "expected") if scale > 1 else ("expected", "actual")

    side = context.side
    if divisor := _recorded_divisor(ratio, blur, context):
        return (
            f"the scale is {over}{ratio:.4g}, the number of the layer's {divisor}: {smaller} is "
            f"divided by them, and {larger} is not. See {option('normalize')} of `kfac factors`."
        )

    root = _whole_number(math.sqrt(ratio), blur / 2)
    # A is made of inputs, which no scale of the loss reaches.
    if root and side != "A":
        loss_scale = f"a loss scale of {root} left in {larger}'s gradients"
        mean_loss = f"a mean loss over {root} in {smaller}, where {larger} has the summed loss"
        if _is_loss_scale(root):
            usual = loss_scale
        elif _is_power_of_two(root) and scale > 1:
            usual = f"{mean_loss}, or {loss_scale}"
        else:
            usual = mean_loss
        return f"the scale is {over}{root}^2: usually {usual}."

    number = _whole_number(ratio, blur)
    if number is None:
        return ""
    if number == 2:
        usual = f"a hook that ran twice for {larger}"
    elif side is None and _is_loss_scale(number):
        usual = f"a loss scale left in {larger}"
    else:
        usual = (
            f"a sum in {larger} where {smaller} has a mean, "
            f"over {number} examples, positions, batches or workers"
        )
    return f"the scale is {over}{number}: usually {usual}."


def _recorded_divisor(ratio: float, blur: float, context: Context) -> str | None:
    """Return the name of the recorded count that `ratio` is, if it is one.

    Such a count is often a square, as an image's positions are, and would pass for a mean loss.
    """
    if context.batch is None or blur * ratio > NEAR_WHOLE:
        return None
    examples, samples = context.batch

    def is_near(number: float) -> bool:
        return abs(ratio - number) <= blur * ratio

    may_be_mean_loss = context.side != "A" and (is_near(examples**2) or is_near(samples**2))
    # A scale of 2 has a usual cause of its own.
    if may_be_mean_loss or is_near(2):
        return None
    counts = {"examples": examples}
    if samples != examples:
        counts |= {"positions in an example": samples / examples, "samples": samples}
    return ", or its ".join(name for name, number in counts.items() if is_near(number)) or None


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _is_loss_scale(number: int) -> bool:
    return number >= LOSS_SCALE and _is_power_of_two(number)


def _whole_number(value: float, blur: float) -> int | None:
    """Return the whole number above 1 that `value` is, unless chance could have put one so near."""
    # From 2^53 on, every float is whole.
    if not 1.5 < value < 2**53:
        return None
    if blur * value <= NEAR_WHOLE:
        number = round(value)
        return number if abs(value - number) <= blur * value else None
    power = 2 ** round(math.log2(value))
    return int(power) if abs(value - power) <= min(blur, NEAR_POWER) * value else None
