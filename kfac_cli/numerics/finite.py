"""Finds the NaN and Inf entries of an array."""

from dataclasses import dataclass

import numpy as np

from kfac_cli import refusals
from kfac_cli.limits import require_matrix
from kfac_cli.model.arrays import Array, Box, Floats, LazyArray, Shape, boxes


@dataclass
class BadValues:
    """The NaN and Inf entries seen so far."""

    total: int = 0
    nans: int = 0  # the rest of `total` are Inf
    first: Shape | None = None  # the index of the first one, in C order

    def add(self, block: Array, box: Box) -> None:
        """Count the NaN and Inf entries of `block`, which was read from `box` of its array."""
        finite = np.isfinite(block)
        if finite.all():
            return
        self.total += block.size - int(np.count_nonzero(finite))
        self.nans += int(np.count_nonzero(np.isnan(block)))
        in_block = np.unravel_index(np.argmin(finite), block.shape)
        in_array = tuple(int(i + cut.start) for i, cut in zip(in_block, box, strict=True))
        if self.first is None or in_array < self.first:
            self.first = in_array


def bad_values(array: LazyArray) -> BadValues:
    """Return the NaN and Inf entries of `array`, which is read a block at a time."""
    bad = BadValues()
    for box, block in array.scan(boxes(array)):
        bad.add(block, box)
    return bad


def require_finite(block: Array, array: LazyArray) -> None:
    """Refuse `array` if `block`, which was read from it, holds NaN or Inf."""
    if not np.isfinite(block).all():
        raise refusals.not_finite(array.label, bad_values(array))


def load_finite(array: LazyArray, copies: float = 2) -> Floats:
    """Return a fresh float64 copy of `array`, or refuse it if it holds NaN or Inf.

    `copies` is how many times its size the caller's work will take. That much must be free.
    """
    require_matrix(array.label, array.shape, copies)
    values = array.load()
    require_finite(values, array)
    return values


def is_mask(array: LazyArray) -> bool:
    """Return whether `array` [..., m, n] is an additive attention mask, whose -inf is meant.

    A causal mask has -inf exactly above the diagonal. Any other has -inf amid zeros.
    """
    if array.ndim < 2:
        return False
    is_causal = True
    rest_is_zero = True
    masked_count = 0
    for box in boxes(array):
        block = array.read(box)
        masked = block == -np.inf
        rows = np.arange(box[-2].start, box[-2].stop)
        columns = np.arange(box[-1].start, box[-1].stop)
        above_diagonal = columns > rows[:, None]
        if is_causal:
            fills_triangle = (masked == above_diagonal).all()
            is_causal = bool(fills_triangle and (masked | np.isfinite(block)).all())
        if rest_is_zero:
            rest_is_zero = bool((masked | (block == 0)).all())
        masked_count += int(masked.sum())
    if is_causal and rest_is_zero:
        return True
    # One sign alone is not enough for a lone -inf, or for an array that is nothing else.
    return (is_causal or rest_is_zero) and 1 < masked_count < array.size
