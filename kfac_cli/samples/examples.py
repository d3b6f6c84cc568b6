"""A batch taken example by example. D[n] = sum_t g[n, t] a[n, t]^T is example n's gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.model import arrays
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.accumulate import Range, Sums, block_rows, merged, ranges
from kfac_cli.samples.batch import Batch

# An example is read in one piece up to this many blocks, and in several beyond that.
BLOCKS_PER_CHUNK = 8


class Basis(NamedTuple):
    """QA and QG, with their vectors in columns. None stands for the identity."""

    a: Floats | None = None  # [groups, in, p]
    g: Floats | None = None  # [groups, out, q]


class Chunk(NamedTuple):
    """n examples at t of their positions, with zeros for padding."""

    a: Floats  # [groups, n, t, in]
    g: Floats  # [groups, n, t, out]
    counts: Array  # [n] real positions


class Examples(NamedTuple):
    """A batch whose first axis counts examples. The methods take a range [first, last) of them.

    In the shapes, `in` and `out` are the features of one group. With `bias`, each input gains a 1.
    """

    batch: Batch
    groups: int
    bias: bool

    @property
    def number(self) -> int:
        """Return N, counting the examples that are all padding too."""
        return self.batch.grid[0]

    @property
    def locations(self) -> int:
        """Return T, counting padding too."""
        return math.prod(self.batch.grid[1:])

    @property
    def width(self) -> int:
        """Return the number of entries in one sample: its input's and its gradient's."""
        return self.batch.inputs.features + self.batch.grads.features

    def tasks(self, measure: Callable[[int, int], Sums], result_entries: int) -> list[Range[Sums]]:
        """Return tasks that between them call `measure(first, last)` on every example.

        `result_entries` is the size of what `measure` returns.
        """
        rows = block_rows(self.batch.grid, self.width, result_entries)
        step = max(1, rows // self.locations)
        working_entries = 4 * (rows * self.width + result_entries)
        return ranges(measure, self.number, step, self.batch.source_arrays, working_entries)

    def chunks(self, first: int, last: int) -> Iterator[Chunk]:
        """Yield the examples as one chunk, or a single very long example as several."""
        examples = last - first
        start = first * self.locations
        stop = last * self.locations
        step = stop - start
        if examples == 1:
            step = max(1, BLOCKS_PER_CHUNK * arrays.BLOCK // self.width)
        for low in range(start, stop, step):
            yield self._chunk(low, min(low + step, stop), examples)

    def _chunk(self, start: int, stop: int, examples: int) -> Chunk:
        """Read the samples [start, stop), which belong in equal parts to so many `examples`."""
        inputs, grads, kept = self.batch.rows(start, stop)
        a = by_group(inputs, self.groups)
        g = by_group(grads, self.groups)
        if self.bias:
            a = np.pad(a, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        if kept is None:
            kept = np.ones(stop - start, bool)
        else:
            a = _with_zeros_for_padding(a, kept)
            g = _with_zeros_for_padding(g, kept)
        return Chunk(
            a=a.reshape(self.groups, examples, -1, a.shape[-1]),
            g=g.reshape(self.groups, examples, -1, g.shape[-1]),
            counts=kept.reshape(examples, -1).sum(axis=1),
        )

    def gradients(self, first: int, last: int) -> Floats:
        """Return each example's gradient D[n], as [groups, n, out, in]."""
        by_chunk = (Sums([chunk.g.mT @ chunk.a]) for chunk in self.chunks(first, last))
        return merged(by_chunk).terms[0]

    def reduced(self, first: int, last: int) -> Sums:
        """Return the sums of K-FAC-reduce: [groups, in, in] and [groups, out, out].

        They are sum_n abar abar^T and sum_n gsum gsum^T, with abar = mean_t a and gsum = sum_t g.
        """
        by_chunk = (
            Sums([chunk.a.sum(axis=2), chunk.g.sum(axis=2), chunk.counts])
            for chunk in self.chunks(first, last)
        )
        a, g, counts = merged(by_chunk).terms
        a /= np.maximum(counts, 1)[:, None]
        return Sums([a.mT @ a, g.mT @ g])

    def squares(self, first: int, last: int, bases: Sequence[Basis]) -> Sums:
        """Return sum_n (QG^T D[n] QA)^2, entry by entry, as [groups, q, p] for each of `bases`."""
        if self._rotates_gradients():
            gradients = self.gradients(first, last)
            terms = []
            for basis in bases:
                transposed = _rotated(_rotated(gradients, basis.a).mT, basis.g)
                terms.append(np.square(transposed).sum(axis=1).mT)
            return Sums(terms)
        (chunk,) = self.chunks(first, last)
        return Sums(
            [
                _squared_gradients(_rotated(chunk.a, basis.a), _rotated(chunk.g, basis.g))
                for basis in bases
            ]
        )

    def _rotates_gradients(self) -> bool:
        """Return whether to rotate D[n] itself, rather than each a and g that it is made from."""
        ins = self.batch.inputs.features // self.groups
        outs = self.batch.grads.features // self.groups
        cost_by_sample = self.locations * (ins**2 + outs**2)
        cost_by_gradient = ins * outs * (ins + outs)
        needs_several_chunks = self.locations * self.width > BLOCKS_PER_CHUNK * arrays.BLOCK
        return cost_by_sample > cost_by_gradient or needs_several_chunks


def by_group(rows: Array, groups: int, dtype: type = np.float64) -> Array:
    """Return `rows` [samples, features] as [groups, samples, features / groups], in `dtype`."""
    shape = len(rows), groups, rows.shape[1] // groups
    return rows.astype(dtype, copy=False).reshape(shape).swapaxes(0, 1)


def _rotated(rows: Floats, basis: Floats | None) -> Floats:
    """Return `rows` [groups, n, t, d] times `basis` [groups, d, p], in one product a group."""
    if basis is None:
        return rows
    flat = rows.reshape(len(rows), -1, rows.shape[-1])
    return (flat @ basis).reshape(*rows.shape[:-1], -1)


def _with_zeros_for_padding(rows: Floats, kept: Array) -> Floats:
    """Return `rows` [groups, real, d] as [groups, len(kept), d], with zeros where not `kept`."""
    full = np.zeros((len(rows), len(kept), rows.shape[-1]))
    full[:, kept] = rows
    return full


def _squared_gradients(a: Floats, g: Floats) -> Floats:
    """Return sum_n D[n]^2 [groups, out, in], from a and g as a Chunk has them."""
    groups, examples, locations, ins = a.shape
    if locations == 1:
        # D[n] is one outer product, so its square is the outer product of the squares.
        return np.asarray(np.square(g[:, :, 0]).mT @ np.square(a[:, :, 0]))
    total = np.zeros((groups, g.shape[-1], ins))
    step = max(1, arrays.BLOCK // max(1, total.size))
    for start in range(0, examples, step):
        gradients = g[:, start : start + step].mT @ a[:, start : start + step]
        total += np.einsum("knoi,knoi->koi", gradients, gradients)
    return total
