"""The curvature of a norm layer y = scale * xhat + shift, channel by channel.

With t over the positions of example n, u[n, c] = sum_t g xhat is that example's gradient of the
scale, and w[n, c] = sum_t g that of the shift. The curvature is F[c] = mean_n [u, w]^T [u, w].
xhat is worked out from the input, since the output does not tell it where a scale is 0.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import DimensionMismatchError
from kfac_cli.model.arrays import Floats, LazyArray
from kfac_cli.numerics.accumulate import Moments, Range, Sums, merged
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.examples import Chunk, Examples
from kfac_cli.samples.geometry import Convolution
from kfac_cli.samples.rows import Samples, require_same_features
from kfac_cli.samples.statistics import Runner
from kfac_cli.text import dims

# The name that the stack is saved under.
CURVATURE = "F"


class ByChannel(NamedTuple):
    """BatchNorm: xhat = (x - mean) / sqrt(var). With 0 and 1, the input is xhat itself."""

    mean: Floats  # [C]
    var: Floats  # [C], with eps added


class ByPosition(NamedTuple):
    """LayerNorm, over the channels of each position. RMSNorm is this without the mean."""

    eps: float
    centred: bool = True


class ByGroup(NamedTuple):
    """GroupNorm, over all the positions of one example and the channels of one group."""

    groups: int
    eps: float


# How a layer makes xhat from its input.
Standardisation = ByChannel | ByPosition | ByGroup


def norm_batch(inputs: LazyArray, grads: LazyArray, channel_axis: int) -> Batch:
    """Return the batch of a norm layer's `inputs` and `grads`, which have one shape.

    The channels are on `channel_axis`, and the first of the other axes counts examples.
    """
    if inputs.shape != grads.shape:
        raise DimensionMismatchError(
            f"{inputs.label} is {dims(inputs.shape)} and {grads.label} is {dims(grads.shape)}, "
            "but a norm layer's input and the gradient of its output have one shape."
        )
    axis = channel_axis % inputs.ndim
    no_kernel = Convolution().over(2)
    return Batch(Samples(inputs, axis), Samples(grads, axis), no_kernel)


class NormSamples:
    """The batches of one norm layer. `examples` counts the real ones, and each row of a flat batch.

    In the shapes, k is 2 for a layer with a shift, and 1 for a layer with only a scale.
    """

    def __init__(
        self, batches: Sequence[Batch], standardisation: Standardisation, shift: bool = True
    ) -> None:
        require_same_features([batch.inputs for batch in batches])
        self.batches = batches
        self.standardisation = standardisation
        self.shift = shift
        self.channels = batches[0].inputs.features
        self.examples = sum(batch.examples or batch.samples for batch in batches)
        if isinstance(standardisation, ByGroup):
            groups = standardisation.groups
            if groups < 1 or self.channels % groups:
                raise DimensionMismatchError(
                    f"{batches[0].inputs.array.label} has {self.channels} channels, which "
                    f"{groups} groups do not divide."
                )

    def tasks(self) -> list[Range[Sums]]:
        """Return tasks that merge to sum_n [u, w]^T [u, w] [C, k, k], and sum_n [u, w] [C, k].

        The second is the gradient of the scale and the shift, which autograd also gives.
        """
        result_entries = self.channels * (2 * 2 + 2)
        tasks = []
        for batch in self.batches:
            examples = Examples(batch, groups=1, bias=False)
            measure = partial(_sums, examples, self.standardisation, self.shift)
            tasks += examples.tasks(measure, result_entries)
        return tasks

    def curvature(self, run: Runner, grad_scale: float = 1.0) -> Floats:
        """Return F [C, k, k], for the gradients times `grad_scale`."""
        products, _ = run(self.tasks()).terms
        with np.errstate(over="ignore"):
            return products * grad_scale * (grad_scale / self.examples)


def _sums(
    examples: Examples, standardisation: Standardisation, shift: bool, first: int, last: int
) -> Sums:
    """Return the terms of `NormSamples.tasks` for the examples [first, last)."""
    by_chunk = (
        Sums([np.einsum("ntc,ntc->nc", grads, xhat), grads.sum(axis=1)])
        for xhat, grads in _standardised(examples, standardisation, first, last)
    )
    u, w = merged(by_chunk).terms
    gradients = np.stack([u.T, w.T] if shift else [u.T], axis=1)  # [C, k, n]
    return Sums([gradients @ gradients.mT, gradients.sum(axis=2)])


def _standardised(
    examples: Examples, standardisation: Standardisation, first: int, last: int
) -> Iterator[tuple[Floats, Floats]]:
    """Yield xhat and g, each [n, t, C], for each chunk of the examples [first, last)."""
    if isinstance(standardisation, ByGroup):
        # A long example comes in several chunks, so its moments need a pass of their own.
        mean, var = _group_statistics(examples, standardisation, first, last)
    elif isinstance(standardisation, ByChannel):
        mean, var = standardisation
    for chunk in examples.chunks(first, last):
        (inputs,) = chunk.a
        (grads,) = chunk.g
        if isinstance(standardisation, ByPosition):
            mean, var = _position_statistics(inputs, standardisation)
        yield (inputs - mean) * _inverse_root(var), grads


def _inverse_root(var: Floats) -> Floats:
    """Return 1 / sqrt(var), or 0 where `var` is 0: a constant has xhat = 0 for any eps above 0."""
    return np.divide(1.0, np.sqrt(var), out=np.zeros(var.shape), where=var != 0)


def _position_statistics(inputs: Floats, layer: ByPosition) -> tuple[Floats, Floats]:
    """Return the mean and the variance plus eps, each [n, t, 1], of `inputs` [n, t, C]."""
    mean = inputs.mean(axis=2, keepdims=True)
    if not layer.centred:
        mean = np.zeros_like(mean)
    return mean, np.square(inputs - mean).mean(axis=2, keepdims=True) + layer.eps


def _group_statistics(
    examples: Examples, layer: ByGroup, first: int, last: int
) -> tuple[Floats, Floats]:
    """Return the mean and the variance plus eps of each channel's group, each as [n, 1, C]."""
    # The layer knows nothing of padding, so padding counts here.
    unmasked = examples._replace(batch=examples.batch.masked(None))
    moments = merged(_group_moments(chunk, layer.groups) for chunk in unmasked.chunks(first, last))
    var = moments.squares / moments.count + layer.eps
    group_size = examples.batch.inputs.features // layer.groups
    return moments.mean.repeat(group_size, axis=2), var.repeat(group_size, axis=2)


def _group_moments(chunk: Chunk, groups: int) -> Moments:
    """Return the moments of each example and group in `chunk`, as [n, 1, groups]."""
    (inputs,) = chunk.a
    examples, positions, channels = inputs.shape
    grouped = inputs.reshape(examples, positions, groups, -1)
    mean = grouped.mean(axis=(1, 3), keepdims=True)
    squares = np.square(grouped - mean).sum(axis=(1, 3), keepdims=True)
    return Moments(positions * channels // groups, mean[..., 0], squares[..., 0])
