"""How far each approximation K is from the empirical Fisher F = mean_n vec(D[n]) vec(D[n])^T.

F is never formed: |K - F|^2 = |F|^2 - 2 <F, K> + |K|^2, with |F|^2 = mean_nm <D[n], D[m]>^2. In a
basis where K is diagonal, <F, K> needs only F's own diagonal there, mean_n (QG^T D[n] QA)^2.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kfac_cli.limits import require_result
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.precision import narrow
from kfac_cli.runtime.progress import track
from kfac_cli.samples.embedding import Lookups, added, uses
from kfac_cli.samples.examples import Basis, Examples
from kfac_cli.samples.factors import Runner, decomposed
from kfac_cli.samples.statistics import LayerSamples

# Entries of the examples that are held while the rest go by, and of those that go by.
HELD, PASSING = 2**23, 2**20
# The most rows on each side of one product of two blocks.
ROWS = 1024


class Errors(NamedTuple):
    """Each is |K - F|_F / |F|_F."""

    expand: float
    reduce: float
    ekfac: float
    diagonal: float


class Fit(NamedTuple):
    inner: float  # <F, K>
    square: float  # |K|^2

    @classmethod
    def of(cls, diagonal: Floats, eigenvalues: Floats) -> "Fit":
        return cls(float(np.vdot(diagonal, eigenvalues)), float(np.vdot(eigenvalues, eigenvalues)))


@np.errstate(all="ignore")
def fisher_errors(layer: LayerSamples, run: Runner) -> Errors | None:
    """None if every example's gradient is zero."""
    n, plans = layer.terms, (layer.factor_tasks(), layer.reduced_tasks())
    layer.square_tasks([Basis(), Basis()])  # so that a layer past a limit is refused at once
    square, reduce = _sparse(layer) if isinstance(layer, Lookups) else (_square(layer), None)
    if not narrow(np.array(square), "float64", "the Fisher's norm"):
        return None

    def fits(sums: list[Floats], samples: int, *more: Basis) -> list[Fit]:
        """Of G (x) A, of EK-FAC in its basis, and of F's diagonal in `more` bases."""
        (a, qa), (g, qg) = _spanning(sums.pop(0), samples), _spanning(sums.pop(), samples)
        # A pass for each basis, since two at once take half as much memory again.
        bases = [Basis(qa, qg), *more]
        diagonals = [run(layer.square_tasks([basis])).terms[0] / n for basis in bases]
        products = g[:, :, None] * a[:, None, :] / (samples * n)
        return [Fit.of(diagonals[0], products), *(Fit.of(x, x) for x in diagonals)]

    expand, ekfac, diagonal = fits(run(plans[0]).terms, layer.samples, Basis())
    reduce = reduce or (expand if layer.samples == n else fits(run(plans[1]).terms, n)[0])
    gaps = (square - 2 * fit.inner + fit.square for fit in (expand, reduce, ekfac, diagonal))
    return Errors(*(math.sqrt(max(gap, 0) / square) for gap in gaps))


def _spanning(sums: Floats, samples: int) -> tuple[Floats, Floats | None]:
    """The eigenpairs of a sum of so many outer products, less those that must be zero."""
    values, vectors = decomposed(sums)
    if vectors is None:
        return values, None
    return values[:, -samples:], np.ascontiguousarray(vectors[..., -samples:])


def _square(layer: LayerSamples) -> float:
    """|F|^2. <D[n], D[m]> is also sum_ts (a[n, t] . a[m, s]) (g[n, t] . g[m, s])."""
    batches, ins, outs = layer.by_example(), layer.group_in, layer.group_out
    longest = max(x.locations for x in batches)
    by_position = longest**2 * (ins + outs) < ins * outs
    each = layer.groups * (longest * (ins + outs) if by_position else ins * outs)
    # A block's products with another are held too, and the samples that its D is made from.
    most = ROWS // (longest if by_position else 1) // math.isqrt(layer.groups)
    # A wide layer's eigenvectors will take more memory than this anyway, so it may as well be used.
    allowance = min(4, max(1, 4 * layer.groups * (ins**2 + outs**2) // HELD))
    step = max(1, min(allowance * PASSING // max(each, longest * batches[0].width), most))
    blocks = [(x, i, min(i + step, x.number)) for x in batches for i in range(0, x.number, step)]
    room = max(1, allowance * HELD // (step * each))

    def read(examples: Examples, first: int, last: int) -> tuple[Floats, ...]:
        if by_position:
            return next(examples.chunks(first, last))[:2]
        return (examples.gradients(first, last).reshape(layer.groups, last - first, 1, -1),)

    def terms() -> Iterator[float]:
        for start in range(0, len(blocks), room):
            held: list[tuple[Floats, ...]] = []
            for block in blocks[start:]:
                other = read(*block)
                total = 2 * sum(_products(mine, other) for mine in held)
                if len(held) < room:
                    held.append(other)
                    total += _products(other, other)
                yield total

    count = sum(len(blocks) - start for start in range(0, len(blocks), room))
    return math.fsum(track(terms(), count, "Pairing examples")) / layer.terms**2


def _products(left: tuple[Floats, ...], right: tuple[Floats, ...]) -> float:
    """sum_nm <D[n], D[m]>^2, from arrays [groups, n, t, d] whose outer products sum to D."""
    kernel = np.ones(())
    for x, y in zip(left, right, strict=True):
        kernel = kernel * (
            x.reshape(len(x), -1, x.shape[-1]) @ y.reshape(len(y), -1, y.shape[-1]).mT
        )
    inner = kernel.reshape(*left[0].shape[:3], *right[0].shape[1:3]).sum(axis=(0, 2, 4))
    return float(np.vdot(inner, inner))


def _sparse(layer: Lookups) -> tuple[float, Fit]:
    """|F|^2 and the fit of reduce, whose A is dense, from the ids that each example has."""
    from scipy.sparse import csr_array

    (examples,), n = layer.by_example(), layer.terms
    require_result("the examples' gradients", (layer.samples, layer.group_out), copies=4)
    owner, ids, share, d = uses(layer.group_in, examples, 0, examples.number)
    # Row u of `spread` is D[owner[u]]'s column ids[u], and a row of `bags` is an example's abar.
    spread = csr_array((np.ones(len(ids)), (np.arange(len(ids)), ids)), (len(ids), layer.group_in))
    bags = csr_array((share, (owner, ids)), (examples.number, layer.group_in))
    by_id, bags_by_id = spread.T.tocsr(), bags.T.tocsr()
    sums = added(owner, d, examples.number)
    g = sums.T @ sums / n
    square = inner = overlap = 0.0
    for mine in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(owner)) + 1):
        alike = by_id[ids[mine]].tocoo()
        dots = np.einsum("ud,ud->u", d[mine][alike.row], d[alike.col])
        square += float(np.square(np.bincount(owner[alike.col], dots)).sum())
        seen = bags_by_id[ids[mine]].T
        applied = np.asarray(seen @ d[mine])
        inner += float(np.vdot(applied @ g, applied))
        overlap += float(np.square(np.asarray(seen @ share[mine])).sum())
    return square / n**2, Fit(inner / n**2, overlap / n**2 * float(np.vdot(g, g)))
