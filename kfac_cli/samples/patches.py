"""A convolution's activations seen as patches, without padding or unfolding the whole array."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kfac_cli.choices import PaddingMode
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, extent, relative
from kfac_cli.samples.geometry import Geometry
from kfac_cli.samples.rows import Samples


class Piece(NamedTuple):
    """Along one axis: a stretch of the input, and where it goes in the padded input."""

    target: slice
    source: slice  # of length 1 if it is repeated
    step: int = 1  # -1 if it is mirrored


class PaddedAxis(NamedTuple):
    """Along one axis: the stretch of the padded input that some outputs see."""

    length: int
    pieces: list[Piece]  # whatever they do not cover is zeros

    @property
    def source(self) -> slice:
        """Return the shortest stretch of the input that holds every piece."""
        start = min(piece.source.start for piece in self.pieces)
        stop = max(piece.source.stop for piece in self.pieces)
        return slice(start, stop)


class Patches(Samples):
    """The patches of activations [N, *image], whose channels are on `axis`.

    There is a sample for each position of the convolution's output. Its features are in the order
    (channel, k1, k2, ...), as in a flattened PyTorch weight. They are made as they are asked for.
    """

    def __init__(self, array: LazyArray, axis: int, geometry: Geometry) -> None:
        super().__init__(array, axis)
        self.geometry = geometry
        self.channels = self.features
        self.image = self.grid[1:]
        self.grid = (self.grid[0], *geometry.output_size(self.image))
        self.features = self.channels * geometry.taps

    def pixels(self, box: Box, checked: bool = True) -> Array:
        """Read the activations in a box of [N, *image], as [n, *spatial, channels]."""
        return super()._values(box, checked)

    def _values(self, box: Box, checked: bool) -> Array:
        """Return the patches in a box of [N, *outputs], as a view [*box, channels, *kernel]."""
        geometry = self.geometry
        axes = range(geometry.axes)
        windows = sliding_window_view(
            self._padded(box, checked),
            window_shape=tuple(geometry.reach(axis) for axis in axes),
            axis=tuple(axis + 1 for axis in axes),
        )
        strided = [slice(None, None, geometry.step(axis)) for axis in axes]
        direction = -1 if geometry.transposed else 1
        taps = [slice(None, None, direction * dilation) for dilation in geometry.dilation]
        return np.asarray(windows[:, *strided, :, *taps])

    def _padded(self, box: Box, checked: bool) -> Array:
        """Return all the padded input that the outputs in `box` see: [n, *spatial, channels]."""
        examples = box[0]
        axes = [
            _padded_axis(self.geometry, axis, self.image[axis], outputs)
            for axis, outputs in enumerate(box[1:])
        ]
        shape = examples.stop - examples.start, *(axis.length for axis in axes)
        if not all(axis.pieces for axis in axes):
            return np.zeros((*shape, self.channels))

        # One read serves all the pieces, unless most of it would be wasted: a wrapped margin lies
        # at the far end of the image, and what is between is not needed.
        bounds = tuple(axis.source for axis in axes)
        origin = [bound.start for bound in bounds]
        surroundings = None
        if math.prod(extent(bounds)) <= 2 * math.prod(shape[1:]):
            surroundings = self.pixels((examples, *bounds), checked)

        padded = None
        for pieces in itertools.product(*(axis.pieces for axis in axes)):
            sources = [piece.source for piece in pieces]
            if surroundings is None:
                values = self.pixels((examples, *sources), checked)
            else:
                values = surroundings[:, *relative(origin, sources)]
            if padded is None:
                padded = self._zeros(shape, values)
            targets = [piece.target for piece in pieces]
            directions = [slice(None, None, piece.step) for piece in pieces]
            padded[:, *targets] = values[:, *directions]
        assert padded is not None
        return padded

    def _zeros(self, shape: Shape, like: Array) -> Array:
        """Return zeros [*shape, channels] of `like`'s type, laid out to make copying in quick."""
        if self.axis == 1:
            return np.moveaxis(np.zeros((self.channels, *shape), like.dtype), 0, -1)
        return np.zeros((*shape, self.channels), like.dtype)


def _padded_axis(geometry: Geometry, axis: int, length: int, outputs: slice) -> PaddedAxis:
    """Return the padded input that `outputs` see along `axis`, where the input has `length`."""
    # Positions are counted from the input's first entry, so the margin before it is negative.
    before, _ = geometry.margins(axis)
    start = outputs.start * geometry.step(axis) - before
    stop = (outputs.stop - 1) * geometry.step(axis) - before + geometry.reach(axis)
    pieces = []

    spacing = geometry.spacing(axis)
    low = max(0, math.ceil(start / spacing))
    high = min(length, math.ceil(stop / spacing))
    if low < high:
        target = slice(low * spacing - start, (high - 1) * spacing - start + 1, spacing)
        pieces.append(Piece(target, slice(low, high)))

    if geometry.padding_mode is not PaddingMode.ZEROS:
        for margin in (range(start, min(stop, 0)), range(max(start, length), stop)):
            if margin:
                pieces.append(_margin_piece(geometry.padding_mode, margin, length, start))
    return PaddedAxis(stop - start, pieces)


def _margin_piece(mode: PaddingMode, margin: range, length: int, origin: int) -> Piece:
    """Return what fills `margin`, which lies wholly before or after an input of `length`.

    The piece's target is counted from the position `origin`.
    """
    target = slice(margin.start - origin, margin.stop - origin)
    edge = 0 if margin.start < 0 else length - 1
    if mode is PaddingMode.REFLECT:
        mirrored = slice(2 * edge - margin.stop + 1, 2 * edge - margin.start + 1)
        return Piece(target, mirrored, step=-1)
    if mode is PaddingMode.REPLICATE:
        return Piece(target, slice(edge, edge + 1))
    wrapped = margin.start % length
    return Piece(target, slice(wrapped, wrapped + len(margin)))
