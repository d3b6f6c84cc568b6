"""A batch taken example by example. D[n] = sum_t g[n, t] a[n, t]^T is example n's gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kfac_cli.model import arrays
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.accumulate import Range, Sums, block_rows, merged, ranges
from kfac_cli.samples.batch import Batch


class Basis(NamedTuple):
    """Vectors in columns, [groups, in, p] and [groups, out, q]. None stands for the identity."""

    a: Floats | None = None
    g: Floats | None = None


class Chunk(NamedTuple):
    """n examples at t of their positions, with zeros for padding."""

    a: Floats  # [groups, n, t, in]
    g: Floats  # [groups, n, t, out]
    counts: Array  # [n] real positions


def by_group(rows: Array, groups: int) -> Floats:
    """[groups, samples, features / groups] in float64."""
    shape = len(rows), groups, rows.shape[1] // groups
    return rows.astype(np.float64, copy=False).reshape(shape).swapaxes(0, 1)


def rotated(rows: Floats, basis: Floats | None) -> Floats:
    """`rows` [groups, n, t, d] times `basis` [groups, d, p], as one product for each group."""
    if basis is None:
        return rows
    return (rows.reshape(len(rows), -1, rows.shape[-1]) @ basis).reshape(*rows.shape[:-1], -1)


class Examples(NamedTuple):
    """The methods take a range [first, last) of examples."""

    batch: Batch
    groups: int
    bias: bool

    @property
    def number(self) -> int:
        return self.batch.grid[0]

    @property
    def locations(self) -> int:
        return math.prod(self.batch.grid[1:])

    @property
    def width(self) -> int:
        return sum(side.features for side in self.batch.sides)

    def tasks(self, measure: Callable[[int, int], Sums], result: int) -> list[Range[Sums]]:
        rows = block_rows(self.batch.grid, self.width, result)
        sources, held = [side.array for side in self.batch.sides], 4 * (rows * self.width + result)
        return ranges(measure, self.number, max(1, rows // self.locations), sources, held)

    def chunks(self, first: int, last: int) -> Iterator[Chunk]:
        """One chunk, or several for one example that is too large to hold."""
        start, stop, n = first * self.locations, last * self.locations, last - first
        step = stop - start if n > 1 else max(1, 8 * arrays.BLOCK // self.width)
        for low in range(start, stop, step):
            high = min(low + step, stop)
            *sides, kept = self.batch.rows(low, high)
            a, g = (by_group(rows, self.groups) for rows in sides)
            a = np.pad(a, [(0, 0), (0, 0), (0, 1)], constant_values=1) if self.bias else a
            if kept is None:
                kept = np.ones(high - low, bool)
            else:
                a, g = _spread(a, kept), _spread(g, kept)
            a, g = (x.reshape(self.groups, n, -1, x.shape[-1]) for x in (a, g))
            yield Chunk(a, g, kept.reshape(n, -1).sum(axis=1))

    def gradients(self, first: int, last: int) -> Floats:
        """D, as [groups, n, out, in]."""
        return merged(Sums([g.mT @ a]) for a, g, _ in self.chunks(first, last)).terms[0]

    def reduced(self, first: int, last: int) -> Sums:
        """sum_n abar abar^T and sum_n gsum gsum^T, with abar = mean_t a and gsum = sum_t g."""
        parts = (Sums([a.sum(axis=2), g.sum(axis=2), n]) for a, g, n in self.chunks(first, last))
        a, g, counts = merged(parts).terms
        a /= np.maximum(counts, 1)[:, None]
        return Sums([a.mT @ a, g.mT @ g])

    def squares(self, first: int, last: int, bases: Sequence[Basis]) -> Sums:
        """sum_n (QG^T D[n] QA)^2 in each of `bases`, as [groups, q, p]."""
        ins, outs = (side.features // self.groups for side in self.batch.sides)
        # With many positions it is cheaper to rotate D than each of its terms.
        if self.locations * (ins**2 + outs**2) > ins * outs * (ins + outs) or (
            self.locations * self.width > 8 * arrays.BLOCK
        ):
            d = self.gradients(first, last)
            turned = (rotated(rotated(d, basis.a).mT, basis.g) for basis in bases)
            return Sums([np.square(x).sum(axis=1).mT for x in turned])
        ((a, g, _),) = self.chunks(first, last)
        return Sums([_squares(rotated(a, basis.a), rotated(g, basis.g)) for basis in bases])


def _spread(rows: Floats, kept: Array) -> Floats:
    full = np.zeros((len(rows), len(kept), rows.shape[-1]))
    full[:, kept] = rows
    return full


def _squares(a: Floats, g: Floats) -> Floats:
    groups, n, locations, ins = a.shape
    if locations == 1:
        return np.asarray(np.square(g[:, :, 0]).mT @ np.square(a[:, :, 0]))
    total = np.zeros((groups, g.shape[-1], ins))
    step = max(1, arrays.BLOCK // max(1, total.size))
    for i in range(0, n, step):
        d = g[:, i : i + step].mT @ a[:, i : i + step]
        total += np.einsum("knoi,knoi->koi", d, d)
    return total
