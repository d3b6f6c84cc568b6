"""Finds the examples among the axes of a module's input, and puts them first."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Shape
from kfac_cli.model.recording import AXES
from kfac_cli.torch.modules import Unrecordable
from kfac_cli.torch.recording_file import Appended


@dataclass(eq=False)
class Pass:
    """One batch's way forward and back."""

    grad_scale: float
    mask: Array | None
    announced: bool = True  # the user gave these settings for this very batch
    shape: Shape = ()  # of the model's input
    turned: int | None = None  # the examples that a module with batch_first=False was given
    sequential: bool = False  # a module has taken the first two axes of `shape` for its samples
    seen: set[str] = field(default_factory=set)  # the modules whose gradient has come

    @cached_property
    def examples(self) -> int:
        if self.mask is not None:
            return len(self.mask)
        if self.turned in self.shape[:2]:
            return self.turned or 1
        # A mean over the second axis alone is a mean over the examples of [T, N, ...].
        if len(self.shape) in (2, 3) and self.grad_scale == self.shape[1] > 1 and self.sequential:
            return self.shape[1]
        return self.shape[0] if self.shape else 1


class Arranged(NamedTuple):
    inputs: Array
    grads: Array
    batch: Appended
    notes: list[str]


def arrange(kind: str, inputs: Array, grads: Array, step: Pass, sequence_first: bool) -> Arranged:
    """The two arrays with the examples on their first axis, and the mask that fits them."""
    n, lead, notes = step.examples, grads.shape[: 1 if kind in AXES else -1], []
    if not lead:
        inputs, grads = inputs[None], grads[None]
    elif sequence_first and lead[1:]:
        inputs, grads = inputs.swapaxes(0, 1), grads.swapaxes(0, 1)
    elif n > 1 and (lead[0] == 1 or (kind == "Embedding" and _counts_positions(inputs, step))):
        raise Unrecordable("its output is shared by all examples, so their gradients come summed.")
    elif lead[0] == n:
        if n > 1 and lead[1:2] == (n,) and step.turned:
            raise Unrecordable(
                "its input may be [N, T, ...] or [T, N, ...]. Use a batch whose size is not T."
            )
    elif lead[1:2] == (n,):
        inputs, grads = inputs.swapaxes(0, 1), grads.swapaxes(0, 1)
        notes.append(f"its input was taken as [T, N, ...], since the batch has {n} examples.")
    elif (
        kind not in AXES
        and not step.turned
        and lead == (math.prod(tokens := _tokens(step)),)
        and tokens[0] == n
    ):
        inputs, grads = (x.reshape(*tokens, *x.shape[1:]) for x in (inputs, grads))
        notes.append("its input was taken as [N * T, ...], an example after an example.")
    else:
        notes.append(
            "its input's first axis is not the batch's, and yet is taken for the examples. What "
            "goes by example is not to be trusted: normalising by them, reduce, EK-FAC and fisher."
        )
    grid = (len(grads), *grads.shape[2:]) if kind in AXES else grads.shape[:-1]
    mask = step.mask
    if (
        mask is not None
        and mask.shape == grid[: mask.ndim]
        and (kind not in AXES or mask.ndim in (1, len(grid)))
    ):
        mask = np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(grid) - mask.ndim)), grid)
    elif mask is not None:
        if math.prod(grid[1:]) > 1:
            notes.append("the mask does not fit its output's positions, so all of them count.")
        mask = None
    return Arranged(inputs, grads, Appended(grid, mask), notes)


def _tokens(step: Pass) -> Shape:
    """[N, T] of the batch."""
    return (step.shape if step.mask is None else step.mask.shape)[:2]


def _counts_positions(ids: Array, step: Pass) -> bool:
    """Are these ids 0, 1, ..., T - 1, as a table of positions is given?"""
    return (
        ids.shape in (_tokens(step)[1:], step.shape[:1] * bool(step.turned))
        and ids.ndim == 1
        and bool((np.diff(ids) == 1).all())
    )
