"""All the samples of one layer, and the tasks that sum g a^T, a a^T and g g^T over them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import GroupLayout, Normalize
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.accumulate import Range, Sums, ranges
from kfac_cli.samples import float32, lags, products
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.examples import Basis, Examples
from kfac_cli.samples.geometry import Columns, Geometry
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.rows import Samples, require_same_features, sample_tasks
from kfac_cli.spelling import option

# Runs tasks, here or on workers, and returns their merged sums.
Runner = Callable[[Sequence[Range[Sums]]], Sums]

# How many times over a sum may be in memory while its parts are made and merged.
COPIES = 4


class Divisors(NamedTuple):
    """What sum(a a^T) and sum(g g^T) are divided by, to give A and G."""

    a: int
    g: int


class LayerSamples:
    """The batches of one layer, checked against one another, its geometry and its groups.

    `group_in` and `group_out` are the features of one group, which the shapes below call `in` and
    `out`. With `bias`, each input gains a last feature of 1, and `group_in` counts it. `samples`
    and `examples` count the real ones, and `examples` is None if nothing tells N from T.

    Where each true example is here once for each of several backward passes, `passes` says how
    many. The counts include those repeats.

    The `_tasks` methods read no data. They raise if the result would be too large.
    """

    passes = 1

    def __init__(self, batches: Sequence[Batch], groups: int = 1, bias: bool = False) -> None:
        if not isinstance(groups, int | np.integer) or groups < 1:
            raise InvalidParameterError(
                f"{option('groups')} must be at least 1 and whole, not {groups}."
            )
        require_same_features([batch.inputs for batch in batches])
        require_same_features([batch.grads for batch in batches])
        inputs, grads = batches[0].sides
        columns = _read_columns(inputs, batches[0].geometry, bias)
        _require_divisible(inputs, columns.in_channels or inputs.features, "input channels", groups)
        _require_divisible(inputs, inputs.features, "columns", groups)
        _require_divisible(grads, grads.features, "output channels", groups)

        self.batches = batches
        self.groups = int(groups)
        self.add_bias = bias
        self.in_channels = columns.in_channels
        self.has_bias = columns.has_bias
        self.group_in = inputs.features // self.groups
        if bias:
            self.group_in += 1
        self.group_out = grads.features // self.groups
        self.samples = sum(batch.samples for batch in batches)
        counts = [batch.examples for batch in batches if batch.examples is not None]
        self.examples = sum(counts) if len(counts) == len(batches) else None

    @property
    def examples_or_rows(self) -> int:
        """Return the number of examples, where each row of a flat batch counts as one."""
        return sum(batch.examples or batch.samples for batch in self.batches)

    @property
    def weights(self) -> int:
        """Return the number of the layer's weights, its bias included."""
        return self.groups * self.group_out * self.group_in

    def cross_sum(self, run: Runner, dtype: str) -> Floats:
        """Return sum(g a^T) [groups, out, in], as exactly as a result of `dtype` calls for."""
        if dtype == "float32" and float32.suits_cross(self.batches, self.groups):
            tasks = self._cross_tasks(float32.cross_sums)
            if terms := float32.attempt(run, tasks, float32.CROSS_ERROR):
                return terms[0]
        return run(self.cross_tasks()).terms[0]

    def factor_sums(self, run: Runner, dtype: str) -> list[Floats]:
        """Return the sums of `factor_tasks`, as exactly as a result of `dtype` calls for."""
        by_lag = all(self._suits_lags(batch) for batch in self.batches)
        if dtype == "float32" and by_lag and float32.suits_factors(self.batches):
            tasks = []
            for batch in self.batches:
                tasks += self._lag_tasks(float32.factor_sums_by_lag, batch)
            if terms := float32.attempt(run, tasks, float32.FACTOR_ERROR):
                return terms
        return run(self.factor_tasks()).terms

    def cross_tasks(self) -> list[Range[Sums]]:
        """Return tasks that merge to sum(g a^T) [groups, out, in]."""
        return self._cross_tasks(products.cross_sums)

    def factor_tasks(self) -> list[Range[Sums]]:
        """Return tasks that merge to sum(a a^T) [groups, in, in], sum(g g^T) [groups, out, out]."""
        entries = self._checked_factor_entries()
        tasks = []
        for batch in self.batches:
            if self._suits_lags(batch):
                tasks += self._lag_tasks(products.factor_sums_by_lag, batch)
            else:
                measure = partial(products.factor_sums, batch, self.groups, self.add_bias)
                tasks += sample_tasks(measure, batch.sides, batch.grid, entries)
        return tasks

    def reduced_tasks(self) -> list[Range[Sums]]:
        """Return tasks like `factor_tasks`, of each example's mean input and summed gradient."""
        return self._example_tasks(Examples.reduced, self._checked_factor_entries())

    def square_tasks(self, bases: Sequence[Basis]) -> list[Range[Sums]]:
        """Return tasks that merge to sum_n (QG^T D[n] QA)^2 [groups, q, p] in each of `bases`."""
        copies = (COPIES + 1) * len(bases)  # the one more is D[n] itself
        self._require_stack("the corrected eigenvalues", self.group_out, self.group_in, copies)
        measure = partial(Examples.squares, bases=bases)
        return self._example_tasks(measure, len(bases) * self.weights)

    def padding_tasks(self) -> list[Range[Sums]]:
        """Return tasks that merge to [sum |g|^2 over the padding, the same over real samples]."""
        tasks = []
        for batch in self.batches:
            measure = partial(products.padding_sums, batch)
            tasks += sample_tasks(measure, [batch.grads], batch.grid, result_entries=2)
        return tasks

    def by_example(self) -> list[Examples]:
        """Return each batch as examples. Raise for patches that do not tell their example."""
        for batch in self.batches:
            if batch.examples is None and batch.geometry.taps > 1:
                raise DimensionMismatchError(
                    f"{batch.inputs.array.label} and {batch.grads.array.label} are 2-D, so they do "
                    "not tell which patches belong to one example. Save them as [N, T, features]."
                )
        return [Examples(batch, self.groups, self.add_bias) for batch in self.batches]

    def divisors(self, normalize: Normalize, reduce: bool = False) -> Divisors:
        """Return what the factors' sums are divided by. With `reduce`, a sample is an example."""
        if normalize is Normalize.NONE:
            return Divisors(self.passes, self.passes)
        if reduce:
            return Divisors(self.examples_or_rows, self.examples_or_rows)
        if normalize is Normalize.SAMPLES:
            return Divisors(self.samples, self.samples)
        if self.examples is None:
            flat = next(batch for batch in self.batches if batch.examples is None)
            raise DimensionMismatchError(
                f"{option('normalize', 'examples')} needs the example axis, but "
                f"{flat.inputs.array.label} and {flat.grads.array.label} are 2-D. Save them as "
                "[N, T, features]; where T is 1, as in a linear layer, "
                f"{option('normalize', 'samples')} gives the same factors."
            )
        return Divisors(self.samples, self.examples)

    def _cross_tasks(self, block_sums: Callable[..., Sums]) -> list[Range[Sums]]:
        """Return tasks that call `block_sums`, which is like `products.cross_sums`."""
        self._require_stack("the statistic", self.group_out, self.group_in, COPIES)
        tasks = []
        for batch in self.batches:
            measure = partial(block_sums, batch, self.groups, self.add_bias)
            tasks += sample_tasks(measure, batch.sides, batch.grid, self.weights)
        return tasks

    def _suits_lags(self, batch: Batch) -> bool:
        is_plain = self.groups == 1 and batch.mask is None
        return is_plain and isinstance(batch.inputs, Patches) and lags.suits(batch.inputs)

    def _lag_tasks(self, block_sums: Callable[..., Sums], batch: Batch) -> list[Range[Sums]]:
        """Return tasks that call `block_sums`, which is like `products.factor_sums_by_lag`."""
        inputs, grads = batch.sides
        assert isinstance(inputs, Patches)
        entries = self._checked_factor_entries()
        step = lags.block_examples(inputs) * math.prod(inputs.grid[1:])
        working_entries = step * (3 * inputs.channels + 2 * grads.features) + COPIES * entries
        measure = partial(block_sums, inputs, grads, self.add_bias)
        return ranges(measure, inputs.count, step, [inputs.array, grads.array], working_entries)

    def _example_tasks(
        self, measure: Callable[[Examples, int, int], Sums], result_entries: int
    ) -> list[Range[Sums]]:
        """Return tasks that call `measure(examples, first, last)` on ranges of whole examples."""
        tasks = []
        for examples in self.by_example():
            tasks += examples.tasks(partial(measure, examples), result_entries)
        return tasks

    def _checked_factor_entries(self) -> int:
        """Return the number of entries in A and G together. Raise if either is too large."""
        self._require_stack("A", self.group_in, self.group_in, COPIES)
        self._require_stack("G", self.group_out, self.group_out, COPIES)
        return self.groups * (self.group_in**2 + self.group_out**2)

    def _require_stack(self, name: str, rows: int, columns: int, copies: int) -> None:
        """Raise unless a matrix [rows, columns] for each group can be held `copies` times."""
        shape = (rows, columns) if self.groups == 1 else (self.groups, rows, columns)
        require_result(name, shape, copies)


def _require_divisible(samples: Samples, number: int, noun: str, groups: int) -> None:
    if number % groups:
        raise DimensionMismatchError(
            f"{samples.array.label} has {number} {noun}, which {groups} groups do not "
            f"divide. Check {option('groups')}."
        )


def _read_columns(inputs: Samples, geometry: Geometry, add_bias: bool) -> Columns:
    """Return what the inputs' columns stand for, once a bias column is added if one is asked."""
    if isinstance(inputs, Patches):
        return Columns(inputs.channels, add_bias)
    stored = geometry.read_columns(inputs.features, inputs.array.label)
    if not add_bias:
        return stored
    if stored.has_bias:
        raise DimensionMismatchError(
            f"{inputs.array.label} has {inputs.features} columns, so it already ends in a bias "
            f"column. Leave out {option('bias')}."
        )
    in_channels = inputs.features // geometry.taps if geometry.kernel else None
    return Columns(in_channels, has_bias=True)


def arrange(blocks: Floats, layout: GroupLayout) -> Floats:
    """Return the groups' statistics [groups, out, in] as one matrix.

    `weight` stacks them as [groups * out, in], `dense` puts them on the diagonal of
    [groups * out, groups * in], and `in-out` is the transpose of that.
    """
    groups, outs, ins = blocks.shape
    if layout is GroupLayout.WEIGHT or groups == 1:
        matrix = blocks.reshape(groups * outs, ins)
    else:
        require_result("the block-diagonal statistic", (groups * outs, groups * ins))
        matrix = np.zeros((groups * outs, groups * ins))
        for group, block in enumerate(blocks):
            matrix[group * outs : (group + 1) * outs, group * ins : (group + 1) * ins] = block
    if layout is GroupLayout.IN_OUT:
        return np.ascontiguousarray(matrix.T)
    return matrix
