"""Finds the examples among the axes of a module's input, and puts them first."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Shape
from kfac_cli.model.recording import CHANNELS_FIRST
from kfac_cli.torch.modules import Unrecordable
from kfac_cli.torch.recording_file import Positions


class Order(enum.Enum):
    """How N examples lie along an axis."""

    ALONE = enum.auto()  # its length is N
    OUTER = enum.auto()  # it is [N * T], an example after an example
    INNER = enum.auto()  # it is [T * N], a position after a position


class Layout(NamedTuple):
    """Where the examples lie in an array."""

    examples: int
    axis: int = 0
    order: Order = Order.ALONE

    def owners(self, shape: Shape) -> Array:
        """Return, for each entry of an array of `shape`, the example that it belongs to."""
        index = np.indices(shape, sparse=True)[self.axis]
        if self.order is Order.OUTER:
            index = index // (shape[self.axis] // self.examples)
        return np.broadcast_to(index % self.examples, shape)

    def examples_first(self, values: Array) -> Array:
        """Return `values` as [N, ...]."""
        if self.order is Order.OUTER:
            return values.reshape(self.examples, -1, *values.shape[1:])
        if self.order is Order.INNER:
            return values.reshape(-1, self.examples, *values.shape[1:]).swapaxes(0, 1)
        return np.moveaxis(values, self.axis, 0)


def layouts(shape: Shape, examples: int) -> Iterator[Layout]:
    """Yield each way in which so many `examples` fit an array of `shape`, the usual first."""
    for axis, length in enumerate(shape):
        if length == examples:
            yield Layout(examples, axis)
    if shape and shape[0] > examples and shape[0] % examples == 0:
        yield Layout(examples, order=Order.OUTER)
        yield Layout(examples, order=Order.INNER)


@dataclass(eq=False)
class Pass:
    """One batch's way forward and back through the model, and what it has shown of its shape."""

    grad_scale: float | None
    masks: dict[str, Array | None]  # the user's, by glob
    # Whether the user gave these two for this very batch, or they are carried over from the last.
    announced: bool = True
    input_shape: Shape = ()  # of the model's first tensor
    # N as a module with batch_first=False saw it, if one has run.
    sequence_first_examples: int | None = None
    # Whether a module has had a sample for each entry of the input's first two axes.
    is_sequence: bool = False
    seen: set[str] = field(default_factory=set)  # the modules whose gradient has come
    attention_mask: Array | None = None  # that the model was called with
    probed_examples: int | None = None  # N, if `Recorder.backward` has found it
    driven: bool = False  # whether `Recorder.backward` runs its backward passes

    @property
    def mask(self) -> Array | None:
        """Return one of the batch's masks, if it has any."""
        masks = [*self.masks.values(), self.attention_mask]
        return next((mask for mask in masks if mask is not None), None)

    @property
    def masked_examples(self) -> int | None:
        """Return N as a mask has it, or None if there is no mask."""
        return None if self.mask is None else len(self.mask)

    @property
    def examples(self) -> int:
        """Return N, from the best evidence that there is."""
        known = self.masked_examples or self.probed_examples
        if known:
            return known
        shape = self.input_shape
        if self.sequence_first_examples in shape[:2]:
            return self.sequence_first_examples or 1
        # A mean over the second axis alone is a mean over the examples of [T, N, ...].
        if self.is_sequence and len(shape) in (2, 3) and self.grad_scale == shape[1] > 1:
            return shape[1]
        return shape[0] if shape else 1

    @property
    def tokens(self) -> Shape:
        """Return the first two axes of the mask, or else of the input: usually [N, T]."""
        shape = self.input_shape if self.mask is None else self.mask.shape
        return shape[:2]


class Arrangement(NamedTuple):
    """How to put the examples first in one call's arrays, and the samples that result."""

    layout: Layout | None  # None for a call on one example, with no axis for it
    positions: Positions
    notes: list[str]  # what was assumed on the way

    def apply(self, values: Array) -> Array:
        """Return the call's inputs, or a gradient of its output, as [N, ...]."""
        return values[None] if self.layout is None else self.layout.examples_first(values)


def arrange(
    kind: str, output: Shape, layout: Layout | None, mask: Array | None, notes: list[str]
) -> Arrangement:
    """Fit `mask` to the `output` of a module of type `kind`, with its examples in `layout`."""
    empty = np.broadcast_to(False, output)
    shape = (1, *output) if layout is None else layout.examples_first(empty).shape
    channels_first = kind in CHANNELS_FIRST
    grid = (shape[0], *shape[2:]) if channels_first else shape[:-1]
    fitted = None if mask is None else _fit_mask(mask, grid, channels_first)
    if mask is not None and fitted is None and math.prod(grid[1:]) > 1:
        notes = [*notes, "the mask does not fit its output's positions, so all of them count."]
    return Arrangement(layout, Positions(grid, fitted), notes)


def layout_by_shape(
    kind: str, inputs: Array, output: Shape, batch: Pass, sequence_first: bool, is_mixed: bool
) -> tuple[Layout | None, list[str]]:
    """Return where the shapes suggest that a call's examples lie, with a note on any guess.

    `sequence_first` says that the input is known to be [T, N, ...], and `is_mixed` that several
    examples reach one of its samples. Raise Unrecordable if the examples cannot be told apart.
    """
    examples = batch.examples
    # The axes that may count examples. A convolution allows only its first.
    leading = output[:1] if kind in CHANNELS_FIRST else output[:-1]
    if not leading:
        return None, []
    if sequence_first and len(leading) > 1:
        return Layout(leading[1], axis=1), []

    is_shared = leading[0] == 1
    if kind == "Embedding" and (_counts_positions(inputs, batch) or _are_distances(inputs)):
        is_shared = True
    if is_mixed and examples not in leading:
        is_shared = True
    if examples > 1 and is_shared:
        raise Unrecordable("its output is shared by all examples, so their gradients come summed.")

    notes = []
    if is_mixed:
        notes.append("one example's gradient reaches the samples of another.")
        if any(mask is not None for mask in batch.masks.values()):
            notes.append("the mask must be [N, T], even where the input is [T, N, ...].")
    second_axis_fits = len(leading) > 1 and leading[1] == examples
    if leading[0] == examples:
        if examples > 1 and second_axis_fits and batch.sequence_first_examples:
            raise Unrecordable(
                "its input may be [N, T, ...] or [T, N, ...]. Use a batch whose size is not T."
            )
        return Layout(examples), notes
    if second_axis_fits:
        notes.append(
            f"its input was taken as [T, N, ...], since the batch has {examples} examples."
        )
        return Layout(examples, axis=1), notes

    if kind not in CHANNELS_FIRST and _has_row_per_token(leading, batch):
        notes.append("its input was taken as [N * T, ...], an example after an example.")
        return Layout(examples, order=Order.OUTER), notes
    notes.append(
        "its input's first axis is not the batch's, and yet is taken for the examples. What "
        "goes by example is not to be trusted: normalising by them, reduce, EK-FAC and fisher."
    )
    return Layout(leading[0]), notes


def _has_row_per_token(leading: Shape, batch: Pass) -> bool:
    """Return whether the `leading` axes of an output are the batch's [N, T], flattened."""
    if batch.sequence_first_examples:
        return False  # the rows may be in either order
    return leading == (math.prod(batch.tokens),) and batch.tokens[0] == batch.examples


def _counts_positions(ids: Array, batch: Pass) -> bool:
    """Return whether `ids` are T numbers in a row, as a table of positions is given."""
    sequence_shapes = [batch.tokens[1:]]
    if batch.sequence_first_examples:
        sequence_shapes.append(batch.input_shape[:1])
    return ids.ndim == 1 and ids.shape in sequence_shapes and bool((np.diff(ids) == 1).all())


def _are_distances(ids: Array) -> bool:
    """Return whether `ids` [T, T] depend on i - j alone, as T5's relative positions do.

    Constant ids do too, and are no distances. Of two tokens by two, one pair may agree by chance.
    """
    if ids.ndim != 2 or len(ids) != ids.shape[1] or len(ids) <= 2:
        return False
    return bool(ids.min() < ids.max() and (ids[1:, 1:] == ids[:-1, :-1]).all())


def _fit_mask(mask: Array, grid: Shape, is_convolution: bool) -> Array | None:
    """Return `mask` repeated along any further axes of `grid`, or None if it does not fit."""
    if mask.shape != grid[: mask.ndim]:
        return None
    # A mask [N, T] that matches an image's height does so by chance.
    if is_convolution and mask.ndim not in (1, len(grid)):
        return None
    further_axes = (1,) * (len(grid) - mask.ndim)
    return np.broadcast_to(mask.reshape(mask.shape + further_axes), grid)
