"""An Embedding: a linear layer over one-hot rows, which are never made."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import InvalidParameterError
from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics.accumulate import Range, Sums
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.examples import Basis, Examples
from kfac_cli.samples.statistics import LayerSamples


class Uses(NamedTuple):
    """The columns of D[n] that are not zero: one for each id that an example has."""

    example: Array  # [u]
    id: Array  # [u]
    share: Floats  # [u] of the example's real positions
    gradient: Floats  # [u, out]


class Lookups(LayerSamples):
    """Its one input feature is the id. Its sums of a a^T are only the diagonal, [1, V]."""

    def __init__(self, batches: Sequence[Batch], vocabulary: int) -> None:
        super().__init__(batches)
        self.group_in = vocabulary

    def cross_tasks(self) -> list[Range[Sums]]:
        require_result("the weight's gradient", (self.group_in, self.group_out), copies=4)
        size = self.group_in * self.group_out
        return self._over(partial(_cross, self.group_in), size)

    def factor_tasks(self) -> list[Range[Sums]]:
        return self._over(partial(_factors, self.group_in), self._factor_entries())

    def reduced_tasks(self) -> list[Range[Sums]]:
        return self._over(partial(_reduced, self.group_in), self._factor_entries())

    def square_tasks(self, bases: Sequence[Basis]) -> list[Range[Sums]]:
        shape = self.group_out, self.group_in
        require_result("the corrected eigenvalues", shape, 4 * len(bases))
        return self._over(partial(_squares, self.group_in, bases), len(bases) * shape[0] * shape[1])

    def _factor_entries(self) -> int:
        require_result("A_diagonal", (self.group_in,), copies=4)
        require_result("G", (self.group_out, self.group_out), copies=4)
        return self.group_in + self.group_out**2


def _rows(
    vocabulary: int, examples: Examples, first: int, last: int
) -> tuple[Array, Array, Floats]:
    """The example, the id and the gradient of each real sample."""
    batch, span = examples.batch, (first * examples.locations, last * examples.locations)
    ids, g, kept = batch.rows(*span)
    if (odd := ids[(ids < 0) | (ids >= vocabulary) | (ids != ids // 1)]).size:
        raise InvalidParameterError(
            f"{batch.inputs.array.label} holds {odd[0]}, which is no id of an Embedding with "
            f"num_embeddings {vocabulary}."
        )
    places = np.arange(*span) if kept is None else span[0] + np.flatnonzero(kept)
    return places // examples.locations, ids.ravel().astype(np.int64), g.astype(np.float64)


def added(index: Array, rows: Floats, length: int) -> Floats:
    """[length, d]: `rows` [n, d], each added in at its `index`."""
    from scipy.sparse import coo_array

    places = index, np.arange(len(index))
    return np.asarray(coo_array((np.ones(len(index)), places), (length, len(index))) @ rows)


def uses(vocabulary: int, examples: Examples, first: int, last: int) -> Uses:
    example, ids, g = _rows(vocabulary, examples, first, last)
    keys, index, counts = np.unique(
        example * vocabulary + ids, return_inverse=True, return_counts=True
    )
    owner, ids = np.divmod(keys, vocabulary)
    share = counts / np.bincount(example - first)[owner - first]
    return Uses(owner, ids, share, added(index, g, len(keys)))


def _cross(vocabulary: int, examples: Examples, first: int, last: int) -> Sums:
    _, ids, g = _rows(vocabulary, examples, first, last)
    return Sums([added(ids, g, vocabulary).T[None]])


def _factors(vocabulary: int, examples: Examples, first: int, last: int) -> Sums:
    _, ids, g = _rows(vocabulary, examples, first, last)
    return Sums([np.bincount(ids, minlength=vocabulary).astype(np.float64)[None], (g.T @ g)[None]])


def _reduced(vocabulary: int, examples: Examples, first: int, last: int) -> Sums:
    found = uses(vocabulary, examples, first, last)
    g = added(found.example - first, found.gradient, last - first)
    return Sums([added(found.id, found.share[:, None] ** 2, vocabulary).T, (g.T @ g)[None]])


def _squares(
    vocabulary: int, bases: Sequence[Basis], examples: Examples, first: int, last: int
) -> Sums:
    found = uses(vocabulary, examples, first, last)
    turned = (found.gradient if q is None else found.gradient @ q[0] for _, q in bases)
    return Sums([added(found.id, g * g, vocabulary).T[None] for g in turned])
