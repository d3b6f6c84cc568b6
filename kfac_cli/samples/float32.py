"""Sums whose products are taken in float32, which is twice as fast, with their error measured.

No useful bound on that error holds for all data: samples that repeat round the same way each time,
and a sum may cancel. So every block measures its own error against float64, along a few
directions, and is done again in float64 if that is too large. The errors of the blocks that pass
are summed as the last term of the `Sums`, and are then held against the whole result.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kfac_cli.model.arrays import Array, Floats
from kfac_cli.numerics import probes
from kfac_cli.numerics.accumulate import Range, Sums, side_by_side
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import EPS, ROUNDING_STEPS, result_type
from kfac_cli.samples import lags, products
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.examples import by_group
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.rows import Samples

# The error that is allowed, as a share of the result's norm. Rounding the result to float32 may
# move it by eps / 2, which leaves the rest of a factor's 1e-7 to the products.
CROSS_ERROR = 5e-7
FACTOR_ERROR = 1e-7 - EPS["float32"] / 2
# A factor's rank is counted with its features on one scale, where the error must stay under half
# of the noise floor.
SCALED_ERROR = ROUNDING_STEPS * EPS["float32"] / 2

# Rows in one product. Rounding at random moves a sum of k terms by 0.15 * eps * sqrt(k) of its
# size, which is 2e-7 here: just what passes as CROSS_ERROR once the margin is taken.
ROWS = 128
# So many products are added in float32 before they join the float64 total. That adds a thirtieth
# to their error.
PRODUCTS = 8
# With fewer multiplications than this, float64 takes under a tenth of a second.
LEAST_WORK = 2**32
# With fewer features on a side, measuring the error costs what float32 saves.
LEAST_FEATURES = 64
# A factor's sums do not cancel, so the errors of its products average out. It takes about this
# many samples for them to fall safely under FACTOR_ERROR.
LEAST_SAMPLES = 2**17
# Independent features of mean zero leave only the diagonal in the norm, while every entry has an
# error. That comes to 3e-7 * sqrt(features / samples), which passes from about 200 a feature.
LEAST_SAMPLES_PER_FEATURE = 400


def suits_cross(batches: Sequence[Batch], groups: int) -> bool:
    """Return whether `cross_sums` is the quicker way to sum `batches`, and loses no input digit."""
    inputs, grads = batches[0].sides
    samples = sum(batch.samples for batch in batches)
    return (
        _fit_float32(batches)
        and min(inputs.features, grads.features) >= groups * LEAST_FEATURES
        and samples * inputs.features * grads.features >= groups * LEAST_WORK
    )


def suits_factors(batches: Sequence[Batch]) -> bool:
    """Return the same of `factor_sums_by_lag`, for batches that can all be summed by lags."""
    inputs = batches[0].inputs
    samples = sum(batch.samples for batch in batches)
    return (
        _fit_float32(batches)
        and isinstance(inputs, Patches)
        and inputs.channels >= LEAST_FEATURES
        and samples >= max(LEAST_SAMPLES, LEAST_SAMPLES_PER_FEATURE * inputs.features)
    )


def attempt(
    run: Callable[[Sequence[Range[Sums]]], Sums], tasks: Sequence[Range[Sums]], allowed: float
) -> list[Floats] | None:
    """Run `tasks` and return their terms without the error, or None if float64 must do the work.

    `allowed` is the share of its norm by which the first term may be off.
    """
    if side_by_side(tasks) == 1:
        # They would get every thread of BLAS, whose float32 digits depend on how many there are.
        return None
    *terms, error = run(tasks).terms
    return terms if probes.is_within(error, allowed * frobenius(terms[0])) else None


def cross_sums(batch: Batch, groups: int, bias: bool, start: int, stop: int) -> Sums:
    """Return sum(g a^T) [groups, out, in], and its error E as E V [groups, out, directions]."""
    inputs, grads, _ = batch.rows(start, stop, check_inputs=False)
    a = by_group(inputs, groups, np.float32)
    g = by_group(grads, groups, np.float32)
    directions = probes.directions(a.shape[-1])
    total, projected = _product(g, a, directions)
    error = total @ directions - g.astype(np.float64).mT @ projected
    if not probes.is_within(error, CROSS_ERROR * frobenius(total)):
        # NaN and Inf come this way too, and are refused there.
        del inputs, grads, a, g, total
        exact = products.cross_sums(batch, groups, bias, start, stop)
        return Sums([*exact.terms, np.zeros_like(error)])
    if bias:
        total = np.concatenate([total, g.sum(axis=1, dtype=np.float64)[..., None]], axis=-1)
    return Sums([total, error])


def factor_sums_by_lag(inputs: Patches, grads: Samples, bias: bool, start: int, stop: int) -> Sums:
    """Return the terms of `products.factor_sums_by_lag`, and then the error E of sum(a a^T).

    That is given as V^T E V [directions, taps, directions, taps], where V mixes the channels.
    """
    geometry = inputs.geometry
    images = lags.read_images(inputs, start, stop)
    sums = lags.lag_sums(images, geometry, np.float32, bias)

    # The patches of mixed channels are the same mixture of the patches. So the same sum, over a
    # few mixtures and in float64, is what V^T sum(a a^T) V should be.
    scales = _channel_scales(images)
    plain = probes.directions(inputs.channels)
    directions = np.hstack([plain, scales[:, None] * plain])
    mixtures = np.stack([_mixed(image, directions) for image in images])
    expected = lags.lag_sums(mixtures, geometry, np.float64, with_totals=False).gram
    actual = _on_both_sides(sums.gram, directions)
    errors = actual - expected.reshape(actual.shape)
    half = probes.DIRECTIONS
    error = errors[:half, :, :half]
    scaled_error = errors[half:, :, half:]

    scaled_norm = _scaled_norm(sums.gram, np.repeat(scales, geometry.taps))
    if not probes.is_within(scaled_error, SCALED_ERROR * scaled_norm):
        del sums
        sums = lags.lag_sums(images, geometry, np.float64, bias)
        error = np.zeros_like(error)
    del images, mixtures
    return Sums([*products.with_gradients(sums, grads, start, stop).terms, error])


def _fit_float32(batches: Sequence[Batch]) -> bool:
    """Return whether every array of `batches` is a float of at most 32 bits."""
    dtypes = [array.dtype for batch in batches for array in batch.source_arrays]
    return result_type(dtypes) == "float32"


def _product(g: Array, a: Array, directions: Floats) -> tuple[Floats, Floats]:
    """Return g^T a [groups, out, in] from float32 products, and a V [groups, n, k] in float64.

    g is [groups, n, out], a is [groups, n, in], and V is `directions` [in, k]. The two are made
    together, so that each run of a is still in the cache when it is used again.
    """
    groups, samples, features = a.shape
    total = np.zeros((groups, g.shape[-1], features))
    projected = np.empty((groups, samples, directions.shape[1]))
    for start in range(0, samples, ROWS * PRODUCTS):
        subtotal = np.zeros(total.shape, np.float32)
        for low in range(start, min(start + ROWS * PRODUCTS, samples), ROWS):
            rows = np.s_[:, low : low + ROWS]
            np.matmul(a[rows].astype(np.float64), directions, out=projected[rows])
            subtotal += g[rows].mT @ a[rows]
        total += subtotal
    return total, projected


def _channel_scales(images: Array) -> Floats:
    """Return 1 / the norm of each channel of `images` [n, H, W, C], or 0 for a dead channel."""
    norms = np.sqrt(np.einsum("nhwc,nhwc->c", images, images, dtype=np.float64))
    scales = np.zeros(len(norms))
    np.divide(1, norms, out=scales, where=norms > 0)
    return scales


def _mixed(image: Array, directions: Floats) -> Floats:
    """Return `image` [H, W, C] times `directions` [C, k], in float64."""
    return image.astype(np.float64) @ directions


def _on_both_sides(gram: Floats, directions: Floats) -> Floats:
    """Return V^T gram V [k, taps, k, taps], for `gram` [C taps, C taps] and V [C, k]."""
    channels, count = directions.shape
    taps = len(gram) // channels
    left = directions.T @ gram.reshape(channels, -1)
    return directions.T @ left.reshape(count, taps, channels, taps)


def _scaled_norm(gram: Floats, scales: Floats) -> float:
    """Return ||S gram S||_F, where S is the diagonal matrix of `scales`."""
    squares = scales**2
    return math.sqrt(squares @ np.einsum("ij,ij,j->i", gram, gram, squares))
