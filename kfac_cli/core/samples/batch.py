"""Works out which axes of a layer's inputs and gradients are samples, and that the two agree."""

import math
from typing import NamedTuple

from kfac_cli.core.samples.geometry import Geometry
from kfac_cli.core.samples.rows import Patches, Samples
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.spelling import option
from kfac_cli.text import dims


class Batch(NamedTuple):
    inputs: Samples
    grads: Samples

    @property
    def examples(self) -> int | None:
        """N, when either array still has its example axis."""
        return next((side.grid[0] for side in self if len(side.grid) > 1), None)


def channel_samples(array: LazyArray, channel_axis: int | None) -> Samples:
    """One array as samples of its channels, as batch normalisation sees it."""
    if array.ndim < 2:
        raise DimensionMismatchError(
            f"{array.label} has shape {dims(array.shape)}, with no channel axis. "
            "It must be [samples, channels] or [N, channels, ...]."
        )
    if channel_axis is None and array.ndim == 3:
        raise DimensionMismatchError(
            f"{array.label} is {dims(array.shape)}, which may be [N, channels, T] or [N, T, "
            f"channels]. Say which with {option('channel_axis', 1)} or "
            f"{option('channel_axis', 2)}."
        )
    axis = 1 if channel_axis is None else channel_axis
    if not -array.ndim <= axis < array.ndim:
        raise InvalidParameterError(
            f"{option('channel_axis', axis)} is out of range: {array.label} is {dims(array.shape)}."
        )
    return Samples(array, axis % array.ndim)


def pair_up(
    inputs: LazyArray, grads: LazyArray, geometry: Geometry, channel_axis: int | None = None
) -> Batch:
    """The one reading of the two arrays under which they have the same samples."""
    for array in (inputs, grads):
        if not 2 <= array.ndim <= 4:
            raise DimensionMismatchError(
                f"{array.label} has shape {dims(array.shape)}, but must be 2-D "
                "[samples, features], 3-D [N, T, features] or 4-D [N, channels, H, W]."
            )
    if inputs.ndim == 4 and geometry.kernel is None:
        raise DimensionMismatchError(
            f"{inputs.label} is 4-D ({dims(inputs.shape)}), so it holds activations, not patches. "
            f"Give the layer's {option('kernel')}; {option('kernel', 1)} takes the channels as "
            "they are."
        )
    readings = [
        Batch(
            Patches(inputs, a, geometry) if inputs.ndim == 4 else Samples(inputs, a),
            Samples(grads, g),
        )
        for a, g in _axis_pairs(inputs, grads, channel_axis)
    ]
    fitting = [batch for batch in readings if _fits(batch)]
    if not fitting:
        raise DimensionMismatchError(_misfit(readings, geometry, channel_axis))
    if len(fitting) > 1 and any(max(x.shape[1:]) > 1 for x in (inputs, grads) if x.ndim == 3):
        raise DimensionMismatchError(
            f"{inputs.label} ({dims(inputs.shape)}) and {grads.label} ({dims(grads.shape)}) fit "
            "both as [N, features, T] and as [N, T, features]. Say which with "
            f"{option('channel_axis', 1)} or {option('channel_axis', 2)}."
        )
    return fitting[0]


def _axis_pairs(inputs: LazyArray, grads: LazyArray, asked: int | None) -> list[tuple[int, int]]:
    """The feature axes worth trying. `asked` binds each array whose features could be there."""
    if inputs.ndim == grads.ndim == 2 and asked in (0, -2):
        return [(0, 0)]

    def bound(array: LazyArray) -> list[int]:
        return [a for a in {1, array.ndim - 1} if asked in (a, a - array.ndim)]

    if asked is not None and not (bound(inputs) or bound(grads)):
        raise InvalidParameterError(
            f"{option('channel_axis', asked)} does not fit {inputs.label} ({dims(inputs.shape)}). "
            "Use 1 for channels first or -1 for channels last."
        )
    left, right = (bound(x) or ([2, 1] if x.ndim == 3 else [1]) for x in (inputs, grads))
    return [(a, g) for a in left for g in right if a == g or inputs.ndim != grads.ndim]


def _fits(batch: Batch) -> bool:
    a, g = batch.inputs.grid, batch.grads.grid
    if isinstance(batch.inputs, Patches) and min(a[1:]) < 1:
        return False
    if len(a) == len(g):
        return a == g
    return math.prod(a) == math.prod(g) and (min(len(a), len(g)) == 1 or a[0] == g[0])


def _misfit(readings: list[Batch], geometry: Geometry, channel_axis: int | None) -> str:
    inputs, grads = readings[0]
    a, g = inputs.array, grads.array
    if min(a.ndim, g.ndim) > 2 and a.shape[0] != g.shape[0]:
        return (
            f"{a.label} has {a.shape[0]} examples ({inputs.count} samples) but {g.label} has "
            f"{g.shape[0]} ({grads.count} samples). Both must come from the same batch."
        )
    if isinstance(inputs, Patches):
        return _geometry_misfit(inputs, grads, geometry, channel_axis)
    text = (
        f"{a.label} has {inputs.count} samples but {g.label} has {grads.count}. "
        "Both need one row per (example, location)."
    )
    if a.ndim == g.ndim == 2:
        return text
    text += f" Their shapes are {dims(a.shape)} and {dims(g.shape)}"
    return text + (
        f"; check {option('channel_axis')}." if 4 in (a.ndim, g.ndim) or channel_axis else "."
    )


def _geometry_misfit(
    inputs: Patches, grads: Samples, geometry: Geometry, channel_axis: int | None
) -> str:
    outputs = [max(0, n) for n in inputs.grid[1:]]
    text = (
        f"with kernel {dims(geometry.window)}, stride {dims(geometry.stride)}, padding "
        f"{dims(geometry.padding)} and dilation {dims(geometry.dilation)}, the "
        f"{dims(inputs.image)} images of {inputs.array.label} give {dims(outputs)} outputs, "
        f"but {grads.array.label} has "
    )
    if grads.array.ndim != 4:
        return (
            text
            + f"shape {dims(grads.array.shape)}. Check {option('stride')} and {option('padding')}."
        )
    text += f"{dims(grads.grid[1:])}."
    fixes = [geometry.fitting_options(inputs.image, (grads.grid[1], grads.grid[2]))]
    last = Batch(Patches(inputs.array, 3, geometry), Samples(grads.array, 3))
    if channel_axis is None and _fits(last):
        fixes.append(f"{option('channel_axis', -1)}")
    if any(fixes):
        return f"{text} It would fit with {' or with '.join(filter(None, fixes))}."
    return (
        f"{text} No stride and padding fit; check {option('kernel')}, {option('dilation')} and "
        f"{option('channel_axis')}."
    )
