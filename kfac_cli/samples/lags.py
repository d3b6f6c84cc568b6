"""sum(a a^T) of a stride-1 convolution's patches, without making the patches.

The block of A for kernel taps p and q is the sum of x[u] x[u + q - p]^T over the pixels u that
tap p visits. Pairs of taps with the same lag q - p share all of that sum but its borders, so a
3x3 kernel needs 13 products of the image with itself where its patches would need 45. The image
is cut into regions that each tap visits wholly or not at all, so nothing is ever subtracted and
a dead row stays exactly zero.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kfac_cli.choices import PaddingMode
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.samples.geometry import Geometry, Sizes
from kfac_cli.samples.patches import Patches

# Entries in a block of whole examples, and the most that one example may have.
BLOCK = 2**20
LARGEST_EXAMPLE = 2**21
# Pixels in one call: few enough that it runs from the cache.
RUN = 1792
# Pixels of at most this many bytes go twice as many to a call, in the same room.
SMALL_PIXEL = 256
# A run that is spread over less than this many times its pixels is multiplied where it lies.
MOST_SPREAD = 1.5
# Under this many multiplications OpenBLAS takes a product without first packing it, a fifth faster.
UNPACKED = 10**6
# The most pixels in a float32 product, whose error grows with their number.
FLOAT32_ROWS = 256
# With fewer channels the products are too small to be quick.
LEAST_CHANNELS = 16
# A 7x7 kernel. The number of regions grows with the kernel, and each costs a call.
MOST_TAPS = 49

# A place in the kernel, or a distance in the image: (down, across).
Offset = tuple[int, int]
TapPair = tuple[Offset, Offset]


class Stretch(NamedTuple):
    """Along one axis: some pixels, and the taps that visit all of them."""

    pixels: slice
    taps: list[int]


class PatchSums(NamedTuple):
    """Sums over some patches a [in]."""

    gram: Floats  # sum(a a^T) [in, in]
    totals: Floats | None  # sum(a) [in], if it was asked for


def suits(patches: Patches) -> bool:
    """Return whether `lag_sums` can do this convolution, and is the quicker way."""
    geometry = patches.geometry
    return (
        geometry.stride == (1, 1)
        and geometry.padding_mode is PaddingMode.ZEROS
        and not geometry.transposed
        and 1 < geometry.taps <= MOST_TAPS
        and patches.channels >= LEAST_CHANNELS
        and all(patches.image[axis] >= 2 * geometry.reach(axis) for axis in (0, 1))
        and patches.channels * math.prod(patches.image) <= LARGEST_EXAMPLE
    )


def block_examples(patches: Patches) -> int:
    """Return how many examples to take at once, for the products to outweigh adding them to A."""
    entries = max(BLOCK, min(LARGEST_EXAMPLE, 2 * patches.features**2))
    example_entries = patches.channels * math.prod(patches.image)
    return max(1, round(entries / example_entries))


def read_images(patches: Patches, start: int, stop: int) -> Array:
    """Read the whole examples that give the samples [start, stop), as [n, H, W, channels]."""
    locations = math.prod(patches.grid[1:])
    height, width = patches.image
    return patches.pixels(np.s_[start // locations : stop // locations, :height, :width])


def lag_sums(images: Array, geometry: Geometry, dtype: DTypeLike, with_totals: bool) -> PatchSums:
    """Return the sums over the patches of `images` [n, H, W, channels].

    The products are taken in `dtype`, and added in float64.
    """
    image = images.shape[1:3]
    channels = images.shape[3]
    pixels, index = _flat_pixels(images, geometry, dtype)
    row_length = index.shape[2]
    lags = _tap_pairs_by_lag(geometry)

    blocks = np.zeros((*geometry.window, *geometry.window, channels, channels))
    totals = np.zeros((*geometry.window, channels))
    regions = itertools.product(_stretches(geometry, image, 0), _stretches(geometry, image, 1))
    for rows, columns in regions:
        visiting = _starting_at(set(itertools.product(rows.taps, columns.taps)), lags)
        offsets = [down * row_length + across for down, across in visiting]
        places = index[:, rows.pixels, columns.pixels].ravel()
        products = _region_sums(pixels, places, offsets)
        if with_totals:
            region = images[:, rows.pixels, columns.pixels]
            totals[np.ix_(rows.taps, columns.taps)] += region.sum(axis=(0, 1, 2), dtype=np.float64)
        for product, pairs in zip(products, visiting.values(), strict=True):
            for p, q in pairs:
                blocks[(*p, *q)] += product

    # Only the pairs p <= q were summed. The rest of A follows by symmetry.
    for p, q in itertools.chain.from_iterable(lags.values()):
        block = blocks[(*p, *q)]
        blocks[(*q, *p)] = (block + block.T) / 2 if p == q else block.T
    # A patch's features are in the order (channel, down, across).
    gram = blocks.transpose(4, 0, 1, 5, 2, 3).reshape(channels * geometry.taps, -1)
    return PatchSums(gram, totals.transpose(2, 0, 1).ravel() if with_totals else None)


def _flat_pixels(images: Array, geometry: Geometry, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return `images` as rows [pixels, channels] of `dtype`, and each pixel's row [n, H, W].

    Each line and each image is followed by zeros, which H and W include. So a lag is the same
    number of rows from every pixel, and a lag that leaves the image meets a zero.
    """
    examples, height, width, channels = images.shape
    grid = examples, height + geometry.reach(0) - 1, width + geometry.reach(1) - 1
    count = math.prod(grid)
    # The spare rows let the last product run past the end.
    pixels = np.zeros((count + _product_rows(channels, dtype), channels), dtype)
    pixels[:count].reshape(*grid, channels)[:, :height, :width] = images
    return pixels, np.arange(count).reshape(grid)


def _region_sums(pixels: Array, places: Array, offsets: list[int]) -> Floats:
    """Return sum x[u] x[u + offset]^T [offsets, C, C], over u in `places`.

    x is `pixels` [rows, C], and `places` ascends.
    """
    channels = pixels.shape[1]
    most_rows = _product_rows(channels, pixels.dtype)
    products = np.zeros((len(offsets), channels, channels))
    step = 2 * RUN if channels * pixels.itemsize <= SMALL_PIXEL else RUN
    for start in range(0, len(places), step):
        run = places[start : start + step]
        low = run[0]
        span = run[-1] + 1 - low
        if span >= MOST_SPREAD * len(run):
            for first in range(0, len(run), most_rows):
                piece = run[first : first + most_rows]
                left = pixels.take(piece, axis=0).T
                for product, offset in zip(products, offsets, strict=True):
                    product += left @ pixels.take(piece + offset, axis=0)
            continue
        # With zeros put in the run's few gaps, its partners are slices and need not be gathered.
        pieces = math.ceil(span / most_rows)
        length = pieces * math.ceil(span / pieces)
        shape = pieces, -1, channels
        is_gap = np.ones(length, bool)
        is_gap[run - low] = False
        spread = pixels[low : low + length].copy()
        spread[is_gap] = 0
        left = spread.reshape(shape).mT
        for product, offset in zip(products, offsets, strict=True):
            partners = pixels[low + offset : low + offset + length].reshape(shape)
            product += (left @ partners).sum(axis=0)
    return products


def _product_rows(channels: int, dtype: DTypeLike) -> int:
    """Return the most pixels to put in one matrix product of `dtype`."""
    most = FLOAT32_ROWS if np.dtype(dtype) == np.float32 else RUN // 2
    unpacked = UNPACKED // channels**2
    if unpacked < 2 * channels:
        return most  # so thin a product would lose more than it gains from not being packed
    return min(unpacked, most)


def _tap_pairs_by_lag(geometry: Geometry) -> dict[Offset, list[TapPair]]:
    """Return the pairs of taps p <= q, by the distance in pixels from p to q."""
    taps = list(itertools.product(range(geometry.window[0]), range(geometry.window[1])))
    lags = defaultdict(list)
    for p, q in itertools.combinations_with_replacement(taps, 2):
        down = (q[0] - p[0]) * geometry.dilation[0]
        across = (q[1] - p[1]) * geometry.dilation[1]
        lags[down, across].append((p, q))
    return lags


def _starting_at(
    taps: set[Offset], lags: dict[Offset, list[TapPair]]
) -> dict[Offset, list[TapPair]]:
    """Return the pairs (p, q) of `lags` whose p is in `taps`. A lag with none is left out."""
    chosen = {}
    for lag, pairs in lags.items():
        if kept := [(p, q) for p, q in pairs if p in taps]:
            chosen[lag] = kept
    return chosen


def _stretches(geometry: Geometry, image: Sizes, axis: int) -> Iterator[Stretch]:
    """Yield the stretches of the image along `axis` that each tap visits wholly or not at all."""
    length = image[axis]
    outputs = geometry.outputs(length, axis)
    before, _ = geometry.margins(axis)
    # With stride 1, a tap visits `outputs` pixels in a row. Some of them may be padding.
    starts = [tap * geometry.dilation[axis] - before for tap in range(geometry.window[axis])]
    stops = [start + outputs for start in starts]
    edges = {min(max(edge, 0), length) for edge in starts + stops}
    for low, high in itertools.pairwise(sorted(edges)):
        if taps := [tap for tap, start in enumerate(starts) if start <= low < start + outputs]:
            yield Stretch(slice(low, high), taps)
