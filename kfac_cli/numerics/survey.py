"""Facts about an array that take one pass over it and no eigenvalues."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, boxes, is_square
from kfac_cli.text import count

# Not a power of two, whose columns would all fall on the same few lines of the cache.
TILE = 776


@np.errstate(all="ignore")
def frobenius(values: Array) -> float:
    """sqrt(sum of squares) in float64, even where the squares overflow or underflow."""
    flat = np.asarray(values, dtype=np.float64).ravel(order="K")
    squares = float(np.dot(flat, flat))  # unlike @, dot lets other threads run
    if 1e-280 < squares < math.inf:
        return math.sqrt(squares)
    peak = float(max(flat.max(initial=0), -flat.min(initial=0)))
    if peak == 0 or not math.isfinite(peak):
        return abs(peak)
    flat = flat / peak
    return peak * math.sqrt(flat @ flat)


def skew_norm(block: Array, mirror: Array) -> float:
    """||block - mirror^T||_F, over the last two axes."""
    # Most factors are symmetric to the bit.
    if np.array_equal(block, mirror.mT):
        return 0.0
    return frobenius(np.subtract(block, mirror.mT, dtype=np.float64))


def ratio(part: float, whole: float) -> float:
    """part / whole, taken as 0 when both are zero and as inf when only `whole` is."""
    return part / whole if whole else math.inf if part else 0.0


@dataclass
class BadValues:
    """The NaN and Inf entries seen so far."""

    total: int = 0
    nans: int = 0
    first: Shape | None = None

    def add(self, block: Array, box: Box) -> None:
        finite = np.isfinite(block)
        if finite.all():
            return
        self.total += block.size - int(np.count_nonzero(finite))
        self.nans += int(np.count_nonzero(np.isnan(block)))
        inner = np.unravel_index(np.argmin(finite), block.shape)
        index = tuple(int(i + s.start) for i, s in zip(inner, box, strict=True))
        self.first = index if self.first is None else min(index, self.first)

    def __str__(self) -> str:
        kinds = (("NaN", self.nans), ("Inf", self.total - self.nans))
        parts = ", ".join(f"{number} {kind}" for kind, number in kinds if number)
        where = list(self.first or ())
        return f"{count(self.total, 'non-finite value')} ({parts}), the first at index {where}"


def bad_values(array: LazyArray) -> BadValues:
    bad = BadValues()
    for box, block in array.scan(boxes(array)):
        bad.add(block, box)
    return bad


def is_mask(array: LazyArray) -> bool:
    """Is it an additive attention mask: -inf on the whole upper triangle, or else amid zeros?"""
    causal, zeros, hidden = array.ndim >= 2, array.ndim >= 2, 0
    for box in boxes(array) if causal else ():
        block = array.read(box)
        masked, (rows, columns) = block == -np.inf, (np.arange(s.start, s.stop) for s in box[-2:])
        above = columns > rows[:, None]
        causal = causal and bool((masked == above).all() and (masked | np.isfinite(block)).all())
        zeros, hidden = zeros and bool((masked | (block == 0)).all()), hidden + int(masked.sum())
    # A lone -inf is a pattern only if the rest is zeros too.
    return (causal and zeros) or ((causal or zeros) and 1 < hidden < array.size)


def require_finite(block: Array, array: LazyArray) -> None:
    """If `block`, which was read from `array`, holds NaN or Inf, say where the first one is."""
    if not np.isfinite(block).all():
        raise InvalidParameterError(
            f"{array.label} holds {bad_values(array)}. Any result from it would be NaN; "
            "use a dump from before the values went bad."
        )


@dataclass
class Survey:
    """A field is None where it does not apply to the array's shape."""

    bad: BadValues
    frobenius: float = 0.0
    min: float | None = None
    max: float | None = None
    trace: float | None = None
    zero_rows: int | None = None
    asymmetry: float | None = None  # ||M - M^T||_F / ||M||_F, over a whole stack


@np.errstate(all="ignore")
def survey(array: LazyArray) -> Survey:
    """Read each entry of `array` once, a block at a time."""
    facts, square = Survey(BadValues()), is_square(array.shape)
    low, high, trace, skew = np.inf, -np.inf, 0.0, 0.0
    rows = _ZeroRows(array) if array.ndim == 2 or square else None

    def take(box: Box, block: Array) -> Array:
        nonlocal low, high
        norm = frobenius(block)
        if not math.isfinite(norm):
            facts.bad.add(block, box)
        facts.frobenius = math.hypot(facts.frobenius, norm)
        low, high = np.minimum(low, float(block.min())), np.maximum(high, float(block.max()))
        if rows:
            rows.add(block, box)
        return block

    for box, block in array.scan(_upper_tiles(array.shape) if square else boxes(array)):
        take(box, block)
        if square:
            diagonal = box[-1] == box[-2]
            mirrored = *box[:-2], box[-1], box[-2]
            mirror = block if diagonal else take(mirrored, array.read(mirrored))
            gap = skew_norm(block, mirror)
            skew = math.hypot(skew, gap, 0 if diagonal else gap)
            if diagonal:
                trace += float(np.trace(block, axis1=-2, axis2=-1, dtype=np.float64).sum())
    if facts.bad.nans:
        facts.frobenius = math.nan
    if array.size:
        facts.min, facts.max = float(low), float(high)
    if square:
        facts.asymmetry = math.nan if facts.bad.total else ratio(skew, facts.frobenius)
        facts.trace = trace if array.ndim == 2 else None
    if rows:
        facts.zero_rows = math.prod(array.shape[:-1]) - rows.alive
    return facts


class _ZeroRows:
    """Counts the rows that hold something, with one bit of state a row."""

    def __init__(self, array: LazyArray) -> None:
        self.width, self.alive = array.shape[-1], 0
        self.partial: dict[Shape, Array] = {}

    def add(self, block: Array, box: Box) -> None:
        key = tuple(s.start for s in box[:-1])
        seen = np.asarray(block.any(axis=-1)) | self.partial.pop(key, False)
        # Both walks reach a row's last columns last.
        if box[-1].stop == self.width:
            self.alive += int(np.count_nonzero(seen))
        else:
            self.partial[key] = seen


def _upper_tiles(shape: Shape) -> Iterator[Box]:
    """The tiles on and above the diagonal of a matrix, or of several of a stack at once."""
    width = shape[-1]
    cuts = [slice(i, min(i + TILE, width)) for i in range(0, width, TILE)]
    depth = max(1, TILE**2 // width**2)
    stack = [(slice(k, min(k + depth, shape[0])),) for k in range(0, shape[0], depth)]
    for lead in stack if len(shape) == 3 else [()]:
        for i, rows in enumerate(cuts):
            for columns in cuts[i:]:
                yield (*lead, rows, columns)
