"""How far each approximation K is from the Fisher F = mean_n vec(D[n]) vec(D[n])^T.

F is never formed: |K - F|^2 = |F|^2 - 2 <F, K> + |K|^2, with |F|^2 = mean_nm <D[n], D[m]>^2. In a
basis where K is diagonal, <F, K> needs only F's own diagonal there, mean_n (QG^T D[n] QA)^2.
"""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.precision import narrow
from kfac_cli.samples.embedding import EmbeddingSamples, read_uses, sum_by_index
from kfac_cli.samples.examples import Basis
from kfac_cli.samples.factors import Eigenpairs, decompose
from kfac_cli.samples.fisher_norm import Tracker, squared_fisher_norm
from kfac_cli.samples.statistics import COPIES, LayerSamples, Runner


class Errors(NamedTuple):
    """|K - F| / |F| in Frobenius norm, for each approximation K."""

    expand: float  # K-FAC with a sample for each position
    reduce: float  # K-FAC with a sample for each example
    ekfac: float  # F's own diagonal in the eigenbasis of `expand`
    diagonal: float  # F's own diagonal


class Fit(NamedTuple):
    """The two numbers that an approximation K contributes to |K - F|^2."""

    inner: float  # <F, K>
    squared_norm: float  # |K|^2

    @classmethod
    def of(cls, fisher_diagonal: Floats, eigenvalues: Floats) -> "Fit":
        """Return the fit of a K with `eigenvalues`, given F's diagonal in K's eigenbasis."""
        inner = float(np.vdot(fisher_diagonal, eigenvalues))
        return cls(inner, float(np.vdot(eigenvalues, eigenvalues)))

    def error(self, fisher_squared_norm: float) -> float:
        """Return |K - F| / |F|, given |F|^2."""
        squared_distance = fisher_squared_norm - 2 * self.inner + self.squared_norm
        return math.sqrt(max(squared_distance, 0) / fisher_squared_norm)


@np.errstate(all="ignore")
def fisher_errors(layer: LayerSamples, run: Runner, track: Tracker) -> Errors | None:
    """Return the error of each approximation, or None if every example's gradient is zero."""
    # Planning comes first, so that a layer past a limit is refused before the slow work.
    expand_tasks = layer.factor_tasks()
    reduce_tasks = layer.reduced_tasks()
    layer.square_tasks([Basis(), Basis()])

    reduce = None
    if isinstance(layer, EmbeddingSamples):
        squared_norm, reduce = _embedding_norm_and_reduce(layer)
    else:
        squared_norm = squared_fisher_norm(layer, track)
    narrow(np.array(squared_norm), "float64", "the Fisher's norm")  # raises if it overflowed
    if squared_norm == 0:
        return None

    examples = layer.examples_or_rows
    expand, ekfac = _kronecker_fits(layer, run(expand_tasks).terms, layer.samples, run)
    if reduce is None and layer.samples == examples:
        reduce = expand  # each example has one position
    elif reduce is None:
        reduce, _ = _kronecker_fits(layer, run(reduce_tasks).terms, examples, run)
    fisher_diagonal = _fisher_diagonal(layer, Basis(), run)
    diagonal = Fit.of(fisher_diagonal, fisher_diagonal)
    return Errors(*(fit.error(squared_norm) for fit in (expand, reduce, ekfac, diagonal)))


def _kronecker_fits(
    layer: LayerSamples, sums: list[Floats], samples: int, run: Runner
) -> tuple[Fit, Fit]:
    """Return the fit of G (x) A, and that of EK-FAC in the same eigenbasis.

    `sums` is [sum(a a^T), sum(g g^T)] over so many `samples`. It is emptied, so that each sum is
    freed once it has been decomposed.
    """
    a = _nonzero_eigenpairs(sums.pop(0), samples)
    g = _nonzero_eigenpairs(sums.pop(0), samples)
    fisher_diagonal = _fisher_diagonal(layer, Basis(a.vectors, g.vectors), run)
    eigenvalues = g.values[:, :, None] * a.values[:, None, :] / (samples * layer.examples_or_rows)
    return Fit.of(fisher_diagonal, eigenvalues), Fit.of(fisher_diagonal, fisher_diagonal)


def _fisher_diagonal(layer: LayerSamples, basis: Basis, run: Runner) -> Floats:
    """Return F's diagonal in `basis`, as [groups, q, p].

    Each basis has a pass of its own, since two at once take half as much memory again.
    """
    return run(layer.square_tasks([basis])).terms[0] / layer.examples_or_rows


def _nonzero_eigenpairs(sums: Floats, samples: int) -> Eigenpairs:
    """Return the top `samples` eigenpairs of a sum of so many outer products: the rest are 0."""
    values, vectors = decompose(sums)
    if vectors is None:
        return Eigenpairs(values, None)
    return Eigenpairs(values[:, -samples:], np.ascontiguousarray(vectors[..., -samples:]))


def _embedding_norm_and_reduce(layer: EmbeddingSamples) -> tuple[float, Fit]:
    """Return an Embedding's |F|^2, and the fit of K-FAC-reduce.

    Under reduce, A = mean_m abar[m] abar[m]^T is dense [V, V], so it is not formed. Two examples
    meet only in the ids that both have, so each is paired with the rest through sparse matrices.
    """
    from scipy.sparse import csr_array

    (examples,) = layer.by_example()
    n = layer.examples_or_rows
    vocabulary = layer.group_in
    require_result("the examples' gradients", (layer.samples, layer.group_out), COPIES)
    uses = read_uses(vocabulary, examples, 0, examples.number)
    count = len(uses.id)
    every_use = np.arange(count)
    # Row v of the first marks the uses of id v. Column m of the second is abar[m].
    uses_by_id = csr_array((np.ones(count), (uses.id, every_use)), (vocabulary, count))
    mean_inputs = csr_array((uses.share, (uses.id, uses.example)), (vocabulary, examples.number))
    summed_gradients = sum_by_index(uses.example, uses.gradient, examples.number)
    g = summed_gradients.T @ summed_gradients / n

    gradient_products = 0.0  # sum_nm <D[n], D[m]>^2
    inner = 0.0  # sum_nm (D[n] abar[m])^T G (D[n] abar[m])
    input_products = 0.0  # sum_nm (abar[n] . abar[m])^2
    for own_uses in np.split(every_use, np.flatnonzero(np.diff(uses.example)) + 1):
        ids = uses.id[own_uses]
        columns = uses.gradient[own_uses]

        same_id = uses_by_id[ids].tocoo()
        dots = np.einsum("ud,ud->u", columns[same_id.row], uses.gradient[same_id.col])
        gradient_products += float(np.square(np.bincount(uses.example[same_id.col], dots)).sum())

        shares = mean_inputs[ids].T  # [examples, this example's ids]
        applied = np.asarray(shares @ columns)
        inner += float(np.vdot(applied @ g, applied))
        input_products += float(np.square(np.asarray(shares @ uses.share[own_uses])).sum())
    reduce = Fit(inner / n**2, input_products / n**2 * float(np.vdot(g, g)))
    return gradient_products / n**2, reduce
