"""The Fisher's norm, |F|^2 = mean_nm <D[n], D[m]>^2, in bounded memory.

Every example must meet every other. So the examples are cut into blocks, a few blocks are held,
and all the later ones are read past them. That is repeated until every block has been held.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.samples.examples import Examples
from kfac_cli.samples.statistics import LayerSamples

# Entries of all the blocks that are held (64 MiB), and of one block that goes past them (8 MiB).
HELD = 2**23
PASSING = 2**20
# The most by which a wide layer multiplies those two.
MOST_ALLOWANCE = 4
# The most rows on each side of one product of two blocks, so that it is no larger than a block.
ROWS = 1024

# A block's examples as arrays [groups, n, t, d], whose outer products summed over t give D[n].
# They are either a and g, or the flattened D[n] alone with t = 1.
Operands = tuple[Floats, ...]
# Passes items through, and may show how many of a total have gone by, under a label.
Tracker = Callable[[Iterable[float], int, str], Iterator[float]]


class ExampleBlock(NamedTuple):
    """The examples [first, last) of one batch."""

    examples: Examples
    first: int
    last: int

    def read(self, by_position: bool) -> Operands:
        """Read the block as its a and g if `by_position`, and else as its gradients."""
        if by_position:
            chunk = next(self.examples.chunks(self.first, self.last))
            return chunk.a, chunk.g
        gradients = self.examples.gradients(self.first, self.last)
        return (gradients.reshape(self.examples.groups, self.last - self.first, 1, -1),)


class Plan(NamedTuple):
    """How a layer's examples are paired."""

    blocks: list[ExampleBlock]
    blocks_held: int
    # Whether to take <D[n], D[m]> as sum_ts (a[n, t] . a[m, s]) (g[n, t] . g[m, s]), with no D.
    by_position: bool

    @property
    def sweeps(self) -> list[list[ExampleBlock]]:
        """Return the blocks that each sweep reads. It holds the first `blocks_held` of them."""
        return [self.blocks[start:] for start in range(0, len(self.blocks), self.blocks_held)]


def squared_fisher_norm(layer: LayerSamples, track: Tracker) -> float:
    """Return |F|^2 in Frobenius norm. The time grows with the square of the number of examples."""
    plan = _plan(layer)
    reads = sum(len(sweep) for sweep in plan.sweeps)
    total = math.fsum(track(_pair_blocks(plan), reads, "Pairing examples"))
    return total / layer.examples_or_rows**2


def _plan(layer: LayerSamples) -> Plan:
    """Choose the cheaper form of the inner product, and blocks that fit in memory."""
    batches = layer.by_example()
    ins = layer.group_in
    outs = layer.group_out
    locations = max(examples.locations for examples in batches)
    by_position = locations**2 * (ins + outs) < ins * outs
    if by_position:
        example_entries = layer.groups * locations * (ins + outs)
        rows_per_example = locations
    else:
        example_entries = layer.weights
        rows_per_example = 1

    # A wide layer's eigenvectors will take more memory than this anyway, so it may as well be used.
    eigensolver_entries = 4 * layer.groups * (ins**2 + outs**2)
    allowance = min(MOST_ALLOWANCE, max(1, eigensolver_entries // HELD))
    # While D[n] is made, the samples that it is made from are in memory too.
    sample_entries = locations * batches[0].width
    most_by_memory = allowance * PASSING // max(example_entries, sample_entries)
    most_by_product = ROWS // rows_per_example // math.isqrt(layer.groups)
    step = max(1, min(most_by_memory, most_by_product))

    blocks = []
    for examples in batches:
        for first in range(0, examples.number, step):
            blocks.append(ExampleBlock(examples, first, min(first + step, examples.number)))
    blocks_held = max(1, allowance * HELD // (step * example_entries))
    return Plan(blocks, blocks_held, by_position)


def _pair_blocks(plan: Plan) -> Iterator[float]:
    """Yield a number for each block that is read. They add up to sum_nm <D[n], D[m]>^2."""
    for sweep in plan.sweeps:
        held: list[Operands] = []
        for block in sweep:
            passing = block.read(plan.by_position)
            # Two different blocks meet once, which stands for both (n, m) and (m, n).
            total = 2 * sum(_squared_inner_products(earlier, passing) for earlier in held)
            if len(held) < plan.blocks_held:
                held.append(passing)
                total += _squared_inner_products(passing, passing)
            yield total


def _squared_inner_products(left: Operands, right: Operands) -> float:
    """Return the sum of <D[n], D[m]>^2 over each n of `left` and each m of `right`."""
    dots = np.ones(())
    for ours, theirs in zip(left, right, strict=True):
        dots = dots * (_as_rows(ours) @ _as_rows(theirs).mT)
    groups, n, t, _ = left[0].shape
    _, m, s, _ = right[0].shape
    inner = dots.reshape(groups, n, t, m, s).sum(axis=(0, 2, 4))
    return float(np.vdot(inner, inner))


def _as_rows(operand: Floats) -> Floats:
    """Return [groups, n, t, d] as [groups, n * t, d]."""
    return operand.reshape(len(operand), -1, operand.shape[-1])
