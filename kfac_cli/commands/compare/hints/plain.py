"""The hints that stream, and so are tried at any size."""

import math

from kfac_cli.commands.compare.hints.pair import ArrayPair
from kfac_cli.model import views
from kfac_cli.numerics.differences.comparison import is_one
from kfac_cli.numerics.precision import EPS, RTOL

# Loss scales are powers of two, and from here up a batch is the less likely of the two.
LOSS_SCALE = 1024


def scaled(pair: ArrayPair) -> str | None:
    scale = pair.verdict.scale
    if not scale or not math.isfinite(scale) or is_one(scale):
        return None
    if pair.integers and f"{scale:.6g}" == "1":
        return None
    rest = pair.comparison.unscaled(pair.actual, pair.expected, scale)
    if not rest.passed:
        return None
    blur = 4 * max(rest.relative_error or 0.0, EPS[pair.precision])
    return "" if pair.integers else meaning(scale, blur, pair.context.side)


def meaning(scale: float, blur: float, side: str | None) -> str:
    """What it usually means that actual = scale * expected, with `scale` known to `blur`."""
    if scale < 0:
        return "the sign is flipped." if abs(scale + 1) <= blur else ""
    ratio, over = max(scale, 1 / scale), "1/" * (scale < 1)
    larger, smaller = ("actual", "expected")[:: 1 if scale > 1 else -1]
    number, root = _whole(ratio, blur), _whole(math.sqrt(ratio), blur / 2)
    # A is made of inputs, which no scale of the loss reaches.
    if root and side != "A":
        loss = f"a loss scale of {root} left in {larger}'s gradients"
        mean = f"a mean loss over {root} in {smaller}, where {larger} has the summed loss"
        usual = [loss] if root >= LOSS_SCALE else [mean, loss]
        usual = usual[: 1 + (scale > 1)] if root.bit_count() == 1 else [mean]
        return f"the scale is {over}{root}^2: usually {', or '.join(usual)}."
    if number == 2:
        return f"the scale is {over}2: usually a hook that ran twice for {larger}."
    if number and side is None and number >= LOSS_SCALE and number.bit_count() == 1:
        return f"the scale is {over}{number}: usually a loss scale left in {larger}."
    if number:
        return (
            f"the scale is {over}{number}: usually a sum in {larger} where {smaller} has a mean, "
            f"over {number} examples, positions, batches or workers."
        )
    return ""


def _whole(value: float, blur: float) -> int | None:
    """The whole number above 1 that `value` is, unless chance could have put one so near."""
    if not 1.5 < value < 2**53:
        return None
    number, power = round(value), 2 ** round(math.log2(value))
    if blur * value <= 0.05:
        return number if abs(value - number) <= blur * value else None
    return int(power) if abs(value - power) <= min(blur, 0.02) * value else None


def transposed(pair: ArrayPair) -> str | None:
    if pair.actual.ndim < 2:
        return None
    if not pair.comparison.judge(views.transposed(pair.actual), pair.expected).passed:
        return None
    return "it would pass transposed: usually [in, out] against [out, in]."


def bias(pair: ArrayPair) -> str | None:
    mine, theirs = pair.actual.shape, pair.expected.shape
    if len(mine) != len(theirs) or mine[:-2] != theirs[:-2]:
        return None
    gaps = {a - e for a, e in zip(mine, theirs, strict=True)} - {0}
    if gaps not in ({1}, {-1}) or 0 in (common := tuple(map(min, mine, theirs))):
        return None
    if not pair.comparison.judge(
        *(views.Corner(x, common) for x in (pair.actual, pair.expected))
    ).passed:
        return None
    larger = "actual" if gaps == {1} else "expected"
    return f"it would pass without {larger}'s last row or column, which may be a bias."


def rounding(pair: ArrayPair) -> str | None:
    loose = pair.comparison.tolerance._replace(rtol=RTOL["bfloat16"])
    comparison = pair.comparison._replace(tolerance=loose)
    if pair.integers or not comparison.judge(pair.actual, pair.expected).passed:
        return None
    return f"it would pass at bfloat16's tolerance, a relative {loose.rtol:g}."
