"""Finds the examples among the axes of a module's input, and puts them first."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Shape
from kfac_cli.model.recording import SPATIAL_AXES
from kfac_cli.torch.modules import Unrecordable
from kfac_cli.torch.recording_file import Positions


@dataclass(eq=False)
class Pass:
    """One batch's way forward and back through the model, and what it has shown of its shape."""

    grad_scale: float
    mask: Array | None
    # Whether the user gave these two for this very batch, or they are carried over from the last.
    announced: bool = True
    input_shape: Shape = ()  # of the model's first tensor
    # N as a module with batch_first=False saw it, if one has run.
    sequence_first_examples: int | None = None
    # Whether a module has had a sample for each entry of the input's first two axes.
    is_sequence: bool = False
    seen: set[str] = field(default_factory=set)  # the modules whose gradient has come

    @cached_property
    def examples(self) -> int:
        """Return N, from the best evidence that the forward pass gave."""
        if self.mask is not None:
            return len(self.mask)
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


class Arranged(NamedTuple):
    """A module's batch with the examples on the first axis."""

    inputs: Array
    grads: Array
    positions: Positions
    notes: list[str]  # what was assumed on the way


def arrange(kind: str, inputs: Array, grads: Array, batch: Pass, sequence_first: bool) -> Arranged:
    """Put the examples first in the arrays of a module of type `kind`, and fit the mask to them.

    `sequence_first` says that the module's input is known to be [T, N, ...]. Raise Unrecordable
    if the examples cannot be told apart.
    """
    inputs, grads, note = _examples_first(kind, inputs, grads, batch, sequence_first)
    notes = [note] if note else []
    is_convolution = kind in SPATIAL_AXES
    grid = (len(grads), *grads.shape[2:]) if is_convolution else grads.shape[:-1]
    mask = None
    if batch.mask is not None:
        mask = _fit_mask(batch.mask, grid, is_convolution)
        if mask is None and math.prod(grid[1:]) > 1:
            notes.append("the mask does not fit its output's positions, so all of them count.")
    return Arranged(inputs, grads, Positions(grid, mask), notes)


def _examples_first(
    kind: str, inputs: Array, grads: Array, batch: Pass, sequence_first: bool
) -> tuple[Array, Array, str | None]:
    """Return the inputs and the gradients as [N, ...], and a note if that took a guess."""
    examples = batch.examples
    # The axes that may count examples. A convolution allows only its first.
    leading = grads.shape[:1] if kind in SPATIAL_AXES else grads.shape[:-1]
    if not leading:
        return inputs[None], grads[None], None
    if sequence_first and len(leading) > 1:
        return inputs.swapaxes(0, 1), grads.swapaxes(0, 1), None

    is_shared = leading[0] == 1 or (kind == "Embedding" and _counts_positions(inputs, batch))
    if examples > 1 and is_shared:
        raise Unrecordable("its output is shared by all examples, so their gradients come summed.")

    second_axis_fits = len(leading) > 1 and leading[1] == examples
    if leading[0] == examples:
        if examples > 1 and second_axis_fits and batch.sequence_first_examples:
            raise Unrecordable(
                "its input may be [N, T, ...] or [T, N, ...]. Use a batch whose size is not T."
            )
        return inputs, grads, None
    if second_axis_fits:
        note = f"its input was taken as [T, N, ...], since the batch has {examples} examples."
        return inputs.swapaxes(0, 1), grads.swapaxes(0, 1), note

    if kind not in SPATIAL_AXES and _has_row_per_token(leading, batch):
        inputs = inputs.reshape(*batch.tokens, *inputs.shape[1:])
        grads = grads.reshape(*batch.tokens, *grads.shape[1:])
        return inputs, grads, "its input was taken as [N * T, ...], an example after an example."
    note = (
        "its input's first axis is not the batch's, and yet is taken for the examples. What "
        "goes by example is not to be trusted: normalising by them, reduce, EK-FAC and fisher."
    )
    return inputs, grads, note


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


def _fit_mask(mask: Array, grid: Shape, is_convolution: bool) -> Array | None:
    """Return `mask` repeated along any further axes of `grid`, or None if it does not fit."""
    if mask.shape != grid[: mask.ndim]:
        return None
    # A mask [N, T] that matches an image's height does so by chance.
    if is_convolution and mask.ndim not in (1, len(grid)):
        return None
    further_axes = (1,) * (len(grid) - mask.ndim)
    return np.broadcast_to(mask.reshape(mask.shape + further_axes), grid)
