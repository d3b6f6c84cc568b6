"""sum(a a^T) of a stride-1 convolution's patches, without making the patches.

The block of A for kernel taps p and q is the sum of x[u] x[u + q - p]^T over the pixels u that
tap p visits. Taps that are the same distance apart share all of that sum but its borders, so a
3x3 kernel needs 13 products of the image with itself where its patches would need 45. The image
is cut into regions that each tap visits wholly or not at all, so nothing is ever subtracted and
a dead row stays exactly zero.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kfac_cli.choices import PaddingMode
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.samples.geometry import Geometry, Sizes
from kfac_cli.samples.rows import Patches

# Entries in a block of whole examples, and the most that one example may have.
BLOCK, LARGEST_EXAMPLE = 2**20, 2**21
# Pixels in one call: few enough that it runs from the cache.
RUN = 1792
# Under this many multiplications OpenBLAS takes a product without first packing it, a fifth faster.
UNPACKED = 10**6
# With fewer channels the products are too small to be quick.
LEAST_CHANNELS = 16

Offset = tuple[int, int]
# The pixels [start, stop) along one axis, and the taps that visit them.
Stretch = tuple[int, int, list[int]]


def suits(patches: Patches) -> bool:
    geometry = patches.geometry
    return (
        geometry.stride == (1, 1)
        and (geometry.padding_mode, geometry.transposed) == (PaddingMode.ZEROS, False)
        and 1 < geometry.taps <= 49
        and patches.channels >= LEAST_CHANNELS
        and all(patches.image[axis] >= 2 * geometry.reach(axis) for axis in (0, 1))
        and patches.channels * math.prod(patches.image) <= LARGEST_EXAMPLE
    )


def block_examples(patches: Patches) -> int:
    """Enough that the products outweigh the work of adding them into A."""
    entries = max(BLOCK, min(LARGEST_EXAMPLE, 2 * patches.features**2))
    return max(1, round(entries / (patches.channels * math.prod(patches.image))))


def lag_sums(patches: Patches, first: int, last: int) -> tuple[Floats, Floats]:
    """sum(a a^T) [d, d] and sum(a) [d] over the examples [first, last)."""
    geometry, channels, (height, width) = patches.geometry, patches.channels, patches.image
    # Each row and each image is followed by zeros, so that a lag is one offset in a flat array.
    grid = last - first, height + geometry.reach(0) - 1, width + geometry.reach(1) - 1
    flat = np.zeros((math.prod(grid) + _piece(channels), channels))
    padded = flat[: math.prod(grid)].reshape(*grid, channels)
    padded[:, :height, :width] = patches.pixels(np.s_[first:last, :height, :width])
    index = np.arange(math.prod(grid)).reshape(grid)

    lags = _lags(geometry)
    blocks = np.zeros((*geometry.window, *geometry.window, channels, channels))
    totals = np.zeros((*geometry.window, channels))
    regions = itertools.product(*(_stretches(geometry, patches.image, axis) for axis in (0, 1)))
    for (top, bottom, row_taps), (left, right, column_taps) in regions:
        taps = set(itertools.product(row_taps, column_taps))
        wanted = {
            (down, across): kept
            for (down, across), pairs in lags.items()
            if (kept := [(p, q) for p, q in pairs if p in taps])
        }
        offsets = [down * grid[2] + across for down, across in wanted]
        products, total = _region_sums(flat, index[:, top:bottom, left:right].ravel(), offsets)
        totals[np.ix_(row_taps, column_taps)] += total
        for product, pairs in zip(products, wanted.values(), strict=True):
            for p, q in pairs:
                blocks[(*p, *q)] += product
    for pairs in lags.values():
        for p, q in pairs:
            block = blocks[(*p, *q)]
            blocks[(*q, *p)] = (block + block.T) / 2 if p == q else block.T
    gram = blocks.transpose(4, 0, 1, 5, 2, 3).reshape(patches.features, -1)
    return gram, totals.transpose(2, 0, 1).ravel()


def _region_sums(flat: Floats, places: Array, offsets: list[int]) -> tuple[Floats, Floats]:
    """Over the rows u of `flat` in `places`: sum x[u] x[u + offset]^T by offset, and sum x[u]."""
    channels = flat.shape[1]
    products, total = np.zeros((len(offsets), channels, channels)), np.zeros(channels)
    for start in range(0, len(places), RUN):
        run = places[start : start + RUN]
        low, high = run[0], run[-1] + 1
        own = flat[run]
        total += own.sum(axis=0)
        # A run with few gaps is multiplied where it lies, with zeros for the gaps.
        if high - low >= 1.5 * len(run):
            for product, offset in zip(products, offsets, strict=True):
                product += own.T @ flat[run + offset]
            continue
        pieces = -(-(high - low) // _piece(channels))
        length = pieces * -(-(high - low) // pieces)
        spread, shape = np.zeros((length, channels)), (pieces, -1, channels)
        spread[run - low] = own
        turned = spread.reshape(shape).mT
        parts = [turned @ flat[low + x : low + x + length].reshape(shape) for x in offsets]
        products += np.sum(parts, axis=1)
    return products, total


def _piece(channels: int) -> int:
    """The most pixels in one product."""
    unpacked = UNPACKED // channels**2
    return min(unpacked if unpacked >= 2 * channels else RUN, RUN // 2)


def _lags(geometry: Geometry) -> dict[Offset, list[tuple[Offset, Offset]]]:
    """The pairs of taps p <= q, by the distance in pixels from p to q."""
    taps = list(itertools.product(range(geometry.window[0]), range(geometry.window[1])))
    lags = defaultdict(list)
    for p, q in itertools.combinations_with_replacement(taps, 2):
        lags[(q[0] - p[0]) * geometry.dilation[0], (q[1] - p[1]) * geometry.dilation[1]].append(
            (p, q)
        )
    return lags


def _stretches(geometry: Geometry, image: Sizes, axis: int) -> Iterator[Stretch]:
    outputs, length = geometry.output_size(image)[axis], image[axis]
    starts = [
        tap * geometry.dilation[axis] - geometry.margins(axis)[0]
        for tap in range(geometry.window[axis])
    ]
    edges = {min(max(edge, 0), length) for start in starts for edge in (start, start + outputs)}
    for low, high in itertools.pairwise(sorted(edges)):
        if taps := [tap for tap, start in enumerate(starts) if start <= low < start + outputs]:
            yield low, high, taps
