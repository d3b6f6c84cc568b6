"""An Embedding: a linear layer over one-hot rows, which are never made. V is its number of ids."""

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
from kfac_cli.samples.statistics import COPIES, LayerSamples


class Tokens(NamedTuple):
    """The real samples of some examples."""

    example: Array  # [samples]
    id: Array  # [samples]
    gradient: Floats  # [samples, out]


class Uses(NamedTuple):
    """The columns of D[n] that are not zero: one for each id that an example has.

    They are sorted by example, and then by id.
    """

    example: Array  # [uses]
    id: Array  # [uses]
    share: Floats  # [uses] the fraction of the example's real positions that have this id
    gradient: Floats  # [uses, out] summed over those positions


class EmbeddingSamples(LayerSamples):
    """The samples of an Embedding, whose one stored input feature is the id.

    The tasks give what those of `LayerSamples` would for one-hot inputs, except that a sum of
    a a^T comes as its diagonal alone, [1, V].
    """

    def __init__(self, batches: Sequence[Batch], vocabulary: int) -> None:
        super().__init__(batches)
        self.group_in = vocabulary

    def cross_tasks(self) -> list[Range[Sums]]:
        """Return tasks that merge to sum(g a^T) [1, out, V]."""
        require_result("the weight's gradient", (self.group_in, self.group_out), COPIES)
        return self._example_tasks(partial(_cross_sums, self.group_in), self.weights)

    def factor_tasks(self) -> list[Range[Sums]]:
        """Return tasks that merge to each id's count [1, V], and sum(g g^T) [1, out, out]."""
        measure = partial(_factor_sums, self.group_in)
        return self._example_tasks(measure, self._checked_factor_entries())

    def reduced_tasks(self) -> list[Range[Sums]]:
        """Return tasks like `factor_tasks`, of each example's mean input and summed gradient."""
        measure = partial(_reduced_sums, self.group_in)
        return self._example_tasks(measure, self._checked_factor_entries())

    def square_tasks(self, bases: Sequence[Basis]) -> list[Range[Sums]]:
        """Return tasks that merge to sum_n (QG^T D[n])^2 [1, q, V] in each of `bases`."""
        shape = self.group_out, self.group_in
        require_result("the corrected eigenvalues", shape, COPIES * len(bases))
        measure = partial(_square_sums, self.group_in, bases)
        return self._example_tasks(measure, len(bases) * self.weights)

    def _checked_factor_entries(self) -> int:
        require_result("A_diagonal", (self.group_in,), COPIES)
        require_result("G", (self.group_out, self.group_out), COPIES)
        return self.group_in + self.group_out**2


def sum_by_index(index: Array, rows: Floats, length: int) -> Floats:
    """Return [length, d], whose row i is the sum of those `rows` [n, d] whose `index` [n] is i."""
    from scipy.sparse import coo_array

    count = len(index)
    one_hot = coo_array((np.ones(count), (index, np.arange(count))), shape=(length, count))
    return np.asarray(one_hot @ rows)


def read_uses(vocabulary: int, examples: Examples, first: int, last: int) -> Uses:
    """Read the examples [first, last), and merge the positions at which one has the same id."""
    tokens = _read_tokens(vocabulary, examples, first, last)
    keys, use_of_token, counts = np.unique(
        tokens.example * vocabulary + tokens.id, return_inverse=True, return_counts=True
    )
    example, ids = np.divmod(keys, vocabulary)
    lengths = np.bincount(tokens.example - first)
    share = counts / lengths[example - first]
    return Uses(example, ids, share, sum_by_index(use_of_token, tokens.gradient, len(keys)))


def _read_tokens(vocabulary: int, examples: Examples, first: int, last: int) -> Tokens:
    """Read the real samples of the examples [first, last). Raise on an id that is not valid."""
    start = first * examples.locations
    stop = last * examples.locations
    ids, grads, kept = examples.batch.rows(start, stop)
    invalid = ids[(ids < 0) | (ids >= vocabulary) | (ids != ids // 1)]
    if invalid.size:
        raise InvalidParameterError(
            f"{examples.batch.inputs.array.label} holds {invalid[0]}, which is no id of an "
            f"Embedding with num_embeddings {vocabulary}."
        )
    places = np.arange(start, stop) if kept is None else start + np.flatnonzero(kept)
    return Tokens(
        example=places // examples.locations,
        id=ids.ravel().astype(np.int64),
        gradient=grads.astype(np.float64),
    )


def _cross_sums(vocabulary: int, examples: Examples, first: int, last: int) -> Sums:
    """Return the term of `cross_tasks` for the examples [first, last)."""
    tokens = _read_tokens(vocabulary, examples, first, last)
    return Sums([sum_by_index(tokens.id, tokens.gradient, vocabulary).T[None]])


def _factor_sums(vocabulary: int, examples: Examples, first: int, last: int) -> Sums:
    """Return the terms of `factor_tasks` for the examples [first, last)."""
    tokens = _read_tokens(vocabulary, examples, first, last)
    counts = np.bincount(tokens.id, minlength=vocabulary).astype(np.float64)
    gram = tokens.gradient.T @ tokens.gradient
    return Sums([counts[None], gram[None]])


def _reduced_sums(vocabulary: int, examples: Examples, first: int, last: int) -> Sums:
    """Return the terms of `reduced_tasks`. An example's mean input is the shares of its ids."""
    uses = read_uses(vocabulary, examples, first, last)
    diagonal = sum_by_index(uses.id, uses.share[:, None] ** 2, vocabulary).T
    g = sum_by_index(uses.example - first, uses.gradient, last - first)
    return Sums([diagonal, (g.T @ g)[None]])


def _square_sums(
    vocabulary: int, bases: Sequence[Basis], examples: Examples, first: int, last: int
) -> Sums:
    """Return the terms of `square_tasks`. A is diagonal, so only the gradients are rotated."""
    uses = read_uses(vocabulary, examples, first, last)
    terms = []
    for basis in bases:
        g = uses.gradient if basis.g is None else uses.gradient @ basis.g[0]
        terms.append(sum_by_index(uses.id, g * g, vocabulary).T[None])
    return Sums(terms)
