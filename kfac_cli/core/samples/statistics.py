"""The statistics of a layer's samples: g^T a, the Kronecker factors, and channel moments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import GroupLayout, Normalize
from kfac_cli.core.accumulate import Moments, Range, Sums, Total, block_rows, ranges
from kfac_cli.core.samples import lags
from kfac_cli.core.samples.batch import Batch
from kfac_cli.core.samples.geometry import Geometry
from kfac_cli.core.samples.rows import Patches, Samples
from kfac_cli.core.survey import require_finite
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, require_range
from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Array, Floats, Shape
from kfac_cli.spelling import option

CACHED = 2**17


class LayerSamples:
    """The batches of one layer, checked against one another, its geometry and its groups."""

    def __init__(
        self, batches: Sequence[Batch], geometry: Geometry, groups: int = 1, bias: bool = False
    ) -> None:
        if not isinstance(groups, int | np.integer) or groups < 1:
            raise InvalidParameterError(
                f"{option('groups')} must be at least 1 and whole, not {groups}."
            )
        self.batches, self.groups, self.add_bias = batches, int(groups), bias
        inputs, grads = batches[0]
        for side in zip(*batches, strict=True):
            require_same_features(side)
        self.in_channels, self.has_bias = _read_columns(inputs, geometry, bias)
        for samples, number, noun in (
            (inputs, self.in_channels or inputs.features, "input channels"),
            (inputs, inputs.features, "columns"),
            (grads, grads.features, "output channels"),
        ):
            if number % groups:
                raise DimensionMismatchError(
                    f"{samples.array.label} has {number} {noun}, which {groups} groups do not "
                    f"divide. Check {option('groups')}."
                )
        self.group_in = inputs.features // self.groups + bias
        self.group_out = grads.features // self.groups
        self.samples = sum(batch.grads.count for batch in batches)
        counts = [batch.examples for batch in batches]
        self.examples = None if None in counts else sum(n or 0 for n in counts)

    def cross_tasks(self) -> list[Range[Sums]]:
        """Tasks whose merged term is sum(g a^T), shaped [groups, out / groups, in / groups]."""
        shape = self.groups, self.group_out, self.group_in
        require_result("the statistic", shape[self.groups == 1 :], copies=4)
        return [
            task
            for batch in self.batches
            for task in self._plan(partial(_cross, batch, *self._options), batch, math.prod(shape))
        ]

    def factor_tasks(self) -> list[Range[Sums]]:
        """Tasks whose merged terms are sum(a a^T) and sum(g g^T), each a stack by group."""
        for name, size in (("A", self.group_in), ("G", self.group_out)):
            require_result(name, (self.groups, size, size)[self.groups == 1 :], copies=4)
        result = self.groups * (self.group_in**2 + self.group_out**2)
        tasks = []
        for batch in self.batches:
            inputs = batch.inputs
            if self.groups == 1 and isinstance(inputs, Patches) and lags.suits(inputs):
                examples = lags.block_examples(inputs)
                step = examples * math.prod(inputs.grid[1:])
                held = step * (3 * inputs.channels + 2 * batch.grads.features) + 4 * result
                measure = partial(_lag_grams, inputs, batch.grads, self.add_bias)
                tasks += ranges(measure, inputs.count, step, [s.array for s in batch], held)
            else:
                tasks += self._plan(partial(_grams, batch, *self._options), batch, result)
        return tasks

    def divisors(self, normalize: Normalize) -> tuple[int, int]:
        """What the sums of A and of G are divided by."""
        if normalize is Normalize.NONE:
            return 1, 1
        if normalize is Normalize.SAMPLES:
            return self.samples, self.samples
        if self.examples is None:
            flat = next(batch for batch in self.batches if batch.examples is None)
            raise DimensionMismatchError(
                f"{option('normalize', 'examples')} needs the example axis, but "
                f"{flat.inputs.array.label} and {flat.grads.array.label} are 2-D. Save them as "
                "[N, T, features]; where T is 1, as in a linear layer, "
                f"{option('normalize', 'samples')} gives the same factors."
            )
        return self.samples, self.examples

    @property
    def _options(self) -> tuple[int, bool]:
        return self.groups, self.add_bias

    def _plan(self, measure: "partial[Sums]", batch: Batch, result: int) -> list[Range[Sums]]:
        grid = max(batch.inputs.grid, batch.grads.grid, key=len)
        return _tasks(measure, batch, grid, result)


def _tasks(
    measure: Callable[[int, int], Total], sides: Sequence[Samples], grid: Shape, result: int
) -> list[Range[Total]]:
    width = sum(side.features for side in sides)
    step = block_rows(grid, width, result)
    arrays = [side.array for side in sides]
    return ranges(measure, sides[0].count, step, arrays, 2 * step * width + 4 * result)


def require_same_features(batches: Sequence[Samples]) -> None:
    for samples in batches:
        if not samples.features:
            raise DimensionMismatchError(f"{samples.array.label} has no features: it is empty.")
        if samples.features != batches[0].features:
            raise DimensionMismatchError(
                f"{samples.array.label} has {samples.features} features but "
                f"{batches[0].array.label} has {batches[0].features}. "
                "The batches must all come from one layer."
            )


def _read_columns(
    inputs: Samples, geometry: Geometry, bias: bool
) -> tuple[int | None, bool | None]:
    if isinstance(inputs, Patches):
        return inputs.channels, bias
    channels, has_bias = geometry.read_columns(inputs.features, inputs.array.label)
    if not bias:
        return channels, has_bias
    if has_bias:
        raise DimensionMismatchError(
            f"{inputs.array.label} has {inputs.features} columns, so it already ends in a bias "
            f"column. Leave out {option('bias')}."
        )
    return (inputs.features // geometry.taps if geometry.kernel else None), True


def _by_group(rows: Array, groups: int) -> Floats:
    """[groups, samples, features / groups] in float64."""
    return rows.astype(np.float64, copy=False).reshape(len(rows), groups, -1).swapaxes(0, 1)


def _cross(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    inputs = batch.inputs.rows(start, stop, checked=False)
    g = _by_group(batch.grads.rows(start, stop), groups)
    # Each run is widened just before it is used, so that it is still in the cache.
    run = max(CACHED // inputs.shape[1], 3 * g.shape[-1])
    total = g[:, :run].mT @ _by_group(inputs[:run], groups)
    for i in range(run, len(inputs), run):
        total += g[:, i : i + run].mT @ _by_group(inputs[i : i + run], groups)
    # NaN and Inf spread to the product, which is much smaller to search than the block.
    if not np.isfinite(total).all():
        require_finite(inputs, batch.inputs.array)
    if bias:
        total = np.concatenate([total, g.sum(axis=1)[..., None]], axis=-1)
    return Sums([total])


def _grams(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    a, g = (_by_group(side.rows(start, stop), groups) for side in batch)
    gram = a.mT @ a
    return Sums([_bordered(gram, a.sum(axis=1), stop - start) if bias else gram, g.mT @ g])


def _lag_grams(inputs: Patches, grads: Samples, bias: bool, start: int, stop: int) -> Sums:
    """As `_grams` for one group, on a range of whole examples."""
    locations = math.prod(inputs.grid[1:])
    gram, sums = (x[None] for x in lags.lag_sums(inputs, start // locations, stop // locations))
    g = _by_group(grads.rows(start, stop), 1)
    return Sums([_bordered(gram, sums, stop - start) if bias else gram, g.mT @ g])


def _bordered(gram: Floats, sums: Floats, samples: int) -> Floats:
    """The Gram matrices [groups, d + 1, d + 1] of samples with a 1 appended."""
    full = np.pad(gram, [(0, 0), (0, 1), (0, 1)], constant_values=samples)
    full[:, -1, :-1] = full[:, :-1, -1] = sums
    return full


def arrange(blocks: Floats, layout: GroupLayout) -> Floats:
    """The groups' statistics [groups, o, i] as one matrix."""
    groups, outputs, inputs = blocks.shape
    if layout is GroupLayout.WEIGHT or groups == 1:
        dense = blocks.reshape(groups * outputs, inputs)
    else:
        require_result("the block-diagonal statistic", (groups * outputs, groups * inputs))
        dense = np.zeros((groups * outputs, groups * inputs))
        for k, block in enumerate(blocks):
            dense[k * outputs : (k + 1) * outputs, k * inputs : (k + 1) * inputs] = block
    return np.ascontiguousarray(dense.T) if layout is GroupLayout.IN_OUT else dense


class Factors(NamedTuple):
    a: Floats
    g: Floats


@np.errstate(all="ignore")
def normalized(sums: Sums, divisors: tuple[int, int], grad_scale: float) -> Factors:
    """A and G from their sums: matrices for one group, stacks for several."""
    a, g = sums.terms
    a /= divisors[0]
    g *= grad_scale * grad_scale
    g /= divisors[1]
    return Factors(a, g) if len(a) > 1 else Factors(a[0], g[0])


def require_grad_scale(scale: float) -> None:
    require_range("grad_scale", scale)
    if not scale:
        raise InvalidParameterError(
            f"{option('grad_scale', 0)} would make G zero. Use N for a mean loss."
        )


def moment_tasks(batches: Sequence[Samples]) -> list[Range[Moments]]:
    require_same_features(batches)
    return [
        task
        for samples in batches
        for task in _tasks(partial(_moments, samples), [samples], samples.grid, samples.features)
    ]


def _moments(samples: Samples, start: int, stop: int) -> Moments:
    rows, count = samples.rows(start, stop, checked=False).astype(np.float64), stop - start
    mean, raw = np.dot(np.ones(count), rows) / count, np.einsum("ij,ij->j", rows, rows)
    squares = raw - count * mean * mean
    # The short formula saves a pass, and stands only where it has lost under three digits.
    if not (np.isfinite(raw).all() and (1e3 * squares >= raw).all()):
        require_finite(rows, samples.array)
        origin = rows[0].copy()  # so that a constant channel has a variance of exactly 0
        rows -= origin
        rows -= (offset := rows.mean(axis=0))
        mean, squares = origin + offset, np.einsum("ij,ij->j", rows, rows)
    return Moments(count, mean, squares)
