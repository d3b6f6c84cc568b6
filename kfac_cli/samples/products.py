"""The sums over one range [start, stop) of a batch's samples, each a stack with a matrix a group.

`in` and `out` are the features of one group. With `bias`, each input gains a last feature of 1.
"""

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.accumulate import Sums
from kfac_cli.numerics.finite import require_finite
from kfac_cli.numerics.norms import frobenius
from kfac_cli.samples import lags
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.examples import by_group
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.rows import Samples

# Entries that are widened to float64 at once: 1 MiB, which stays in the cache until it is used.
CACHED = 2**17


def cross_sums(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    """Return sum(g a^T) [groups, out, in]."""
    inputs, grads, _ = batch.rows(start, stop, check_inputs=False)
    g = by_group(grads, groups)
    # A run is also several times the size of its product, or adding those would cost the most.
    run = max(CACHED // inputs.shape[1], 3 * g.shape[-1])
    total = g[:, :run].mT @ by_group(inputs[:run], groups)
    for low in range(run, len(inputs), run):
        total += g[:, low : low + run].mT @ by_group(inputs[low : low + run], groups)
    # NaN and Inf spread to the product, which is much smaller to search than the inputs.
    if not np.isfinite(total).all():
        require_finite(inputs, batch.inputs.array)
    if bias:
        total = np.concatenate([total, g.sum(axis=1)[..., None]], axis=-1)
    return Sums([total])


def factor_sums(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    """Return sum(a a^T) [groups, in, in] and sum(g g^T) [groups, out, out]."""
    rows = batch.rows(start, stop)
    a = by_group(rows.inputs, groups)
    g = by_group(rows.grads, groups)
    del rows  # the stored values need not take up memory beside the products
    gram = a.mT @ a
    if bias:
        gram = _with_bias(gram, a.sum(axis=1), samples=a.shape[1])
    return Sums([gram, g.mT @ g])


def factor_sums_by_lag(inputs: Patches, grads: Samples, bias: bool, start: int, stop: int) -> Sums:
    """Return what `factor_sums` does, faster, for one group and a range of whole examples."""
    sums = lags.lag_sums(lags.read_images(inputs, start, stop), inputs.geometry, np.float64, bias)
    return with_gradients(sums, grads, start, stop)


def with_gradients(sums: lags.PatchSums, grads: Samples, start: int, stop: int) -> Sums:
    """Return the terms of `factor_sums`, given the inputs' `sums`. Their totals make a bias."""
    gram = sums.gram[None]
    if sums.totals is not None:
        gram = _with_bias(gram, sums.totals[None], samples=stop - start)
    g = by_group(grads.rows(start, stop), groups=1)
    return Sums([gram, g.mT @ g])


def padding_sums(batch: Batch, start: int, stop: int) -> Sums:
    """Return one term of two numbers: sum |g|^2 over the padding, and over the real samples."""
    g = batch.grads.rows(start, stop, checked=False)
    kept = batch.mask.kept(start, stop) if batch.mask else np.ones(len(g), bool)
    norms = np.array([frobenius(g[~kept]), frobenius(g[kept])])
    return Sums([norms**2])


def _with_bias(gram: Floats, totals: Floats, samples: int) -> Floats:
    """Return sum(a a^T) as it would be with a 1 appended to each a: [groups, d + 1, d + 1].

    `gram` [groups, d, d] and `totals` [groups, d] are sum(a a^T) and sum(a) over `samples`.
    """
    full = np.pad(gram, [(0, 0), (0, 1), (0, 1)], constant_values=samples)
    full[:, -1, :-1] = totals
    full[:, :-1, -1] = totals
    return full
