"""The sums over a layer's samples: g a^T, a a^T and g g^T."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from kfac_cli.choices import GroupLayout, Normalize
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.accumulate import Range, Sums, ranges
from kfac_cli.numerics.finite import require_finite
from kfac_cli.numerics.norms import frobenius
from kfac_cli.samples import lags
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.examples import Basis, Examples, by_group
from kfac_cli.samples.geometry import Geometry
from kfac_cli.samples.rows import Patches, Samples, require_same_features, sample_tasks
from kfac_cli.spelling import option

CACHED = 2**17


class LayerSamples:
    """The batches of one layer, checked against one another, its geometry and its groups."""

    def __init__(self, batches: Sequence[Batch], groups: int = 1, bias: bool = False) -> None:
        if not isinstance(groups, int | np.integer) or groups < 1:
            raise InvalidParameterError(
                f"{option('groups')} must be at least 1 and whole, not {groups}."
            )
        self.batches, self.groups, self.add_bias = batches, int(groups), bias
        inputs, grads, geometry, _ = batches[0]
        for side in zip(*(batch.sides for batch in batches), strict=True):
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
        self.samples = sum(batch.samples for batch in batches)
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
        result, tasks = self._factor_entries(), []
        for batch in self.batches:
            inputs = batch.inputs
            whole = self.groups == 1 and not batch.mask
            if whole and isinstance(inputs, Patches) and lags.suits(inputs):
                examples = lags.block_examples(inputs)
                step = examples * math.prod(inputs.grid[1:])
                held = step * (3 * inputs.channels + 2 * batch.grads.features) + 4 * result
                measure = partial(_lag_grams, inputs, batch.grads, self.add_bias)
                tasks += ranges(measure, inputs.count, step, [s.array for s in batch.sides], held)
            else:
                tasks += self._plan(partial(_grams, batch, *self._options), batch, result)
        return tasks

    def reduced_tasks(self) -> list[Range[Sums]]:
        """As `factor_tasks`, with the mean input and the summed gradient of each example."""
        return self._over(Examples.reduced, self._factor_entries())

    def square_tasks(self, bases: Sequence[Basis]) -> list[Range[Sums]]:
        """Tasks whose merged terms are sum_n (QG^T D[n] QA)^2 in each of `bases`."""
        shape = self.groups, self.group_out, self.group_in
        require_result("the corrected eigenvalues", shape[self.groups == 1 :], 5 * len(bases))
        return self._over(partial(Examples.squares, bases=bases), len(bases) * math.prod(shape))

    def padding_tasks(self) -> list[Range[Sums]]:
        """Tasks whose merged term is sum |g|^2 over the padding, and over the real samples."""
        return [
            task
            for batch in self.batches
            for task in sample_tasks(partial(_padding, batch), [batch.grads], batch.grid, 2)
        ]

    def by_example(self) -> list[Examples]:
        for batch in self.batches:
            if batch.examples is None and batch.geometry.taps > 1:
                raise DimensionMismatchError(
                    f"{batch.inputs.array.label} and {batch.grads.array.label} are 2-D, so they do "
                    "not tell which patches belong to one example. Save them as [N, T, features]."
                )
        return [Examples(batch, *self._options) for batch in self.batches]

    @property
    def terms(self) -> int:
        """How many examples there are, taking each row for one where nothing says otherwise."""
        return sum(batch.examples or batch.samples for batch in self.batches)

    def divisors(self, normalize: Normalize, reduce: bool = False) -> tuple[int, int]:
        """What the sums of A and of G are divided by."""
        if normalize is Normalize.NONE:
            return 1, 1
        if reduce:
            return self.terms, self.terms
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
        return sample_tasks(measure, batch.sides, batch.grid, result)

    def _over(
        self, measure: Callable[[Examples, int, int], Sums], result: int
    ) -> list[Range[Sums]]:
        """Tasks that each measure a range of whole examples."""
        return [task for x in self.by_example() for task in x.tasks(partial(measure, x), result)]

    def _factor_entries(self) -> int:
        for name, size in (("A", self.group_in), ("G", self.group_out)):
            require_result(name, (self.groups, size, size)[self.groups == 1 :], copies=4)
        return self.groups * (self.group_in**2 + self.group_out**2)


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


def _cross(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    inputs, grads, _ = batch.rows(start, stop, checked=False)
    g = by_group(grads, groups)
    # Each run is widened just before it is used, so that it is still in the cache.
    run = max(CACHED // inputs.shape[1], 3 * g.shape[-1])
    total = g[:, :run].mT @ by_group(inputs[:run], groups)
    for i in range(run, len(inputs), run):
        total += g[:, i : i + run].mT @ by_group(inputs[i : i + run], groups)
    # NaN and Inf spread to the product, which is much smaller to search than the block.
    if not np.isfinite(total).all():
        require_finite(inputs, batch.inputs.array)
    if bias:
        total = np.concatenate([total, g.sum(axis=1)[..., None]], axis=-1)
    return Sums([total])


def _grams(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    a, g = (by_group(rows, groups) for rows in batch.rows(start, stop)[:2])
    gram = a.mT @ a
    return Sums([_bordered(gram, a.sum(axis=1), a.shape[1]) if bias else gram, g.mT @ g])


def _lag_grams(inputs: Patches, grads: Samples, bias: bool, start: int, stop: int) -> Sums:
    """As `_grams` for one group, on a range of whole examples."""
    locations = math.prod(inputs.grid[1:])
    gram, sums = (x[None] for x in lags.lag_sums(inputs, start // locations, stop // locations))
    g = by_group(grads.rows(start, stop), 1)
    return Sums([_bordered(gram, sums, stop - start) if bias else gram, g.mT @ g])


def _padding(batch: Batch, start: int, stop: int) -> Sums:
    g = batch.grads.rows(start, stop, checked=False)
    kept = batch.mask.kept(start, stop) if batch.mask else np.ones(len(g), bool)
    return Sums([np.array([frobenius(g[~kept]), frobenius(g[kept])]) ** 2])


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
