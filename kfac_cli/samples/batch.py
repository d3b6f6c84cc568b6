"""Works out which axes of a layer's inputs and gradients are samples, and that the two agree."""

import math
from typing import NamedTuple

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import Array, LazyArray, Shape
from kfac_cli.numerics.finite import require_finite
from kfac_cli.samples.geometry import Convolution, Geometry
from kfac_cli.samples.masks import Mask
from kfac_cli.samples.rows import Patches, Samples
from kfac_cli.spelling import option
from kfac_cli.text import dims

ACTIVATIONS = {1: "[N, channels, L]", 2: "4-D [N, channels, H, W]", 3: "5-D [N, channels, D, H, W]"}


class Batch(NamedTuple):
    inputs: Samples
    grads: Samples
    geometry: Geometry
    mask: Mask | None = None

    @property
    def sides(self) -> tuple[Samples, Samples]:
        return self.inputs, self.grads

    @property
    def grid(self) -> Shape:
        """Its samples, with as many axes as any of its arrays tells apart."""
        flags = [self.mask.flags] if self.mask else []
        return max((x.grid for x in (*self.sides, *flags)), key=len)

    @property
    def samples(self) -> int:
        return self.mask.samples if self.mask else self.grads.count

    @property
    def examples(self) -> int | None:
        """N, when an array still has its example axis."""
        if len(self.grid) == 1:
            return None
        return self.mask.examples if self.mask else self.grid[0]

    def masked(self, mask: LazyArray | None) -> "Batch":
        return self._replace(mask=Mask.over(mask, self.grid) if mask else None)

    def rows(
        self, start: int, stop: int, checked: bool = True
    ) -> tuple[Array, Array, Array | None]:
        """The inputs and the gradients of the real samples in a range, and which those are.

        Padding may hold anything, NaN too. `checked` is for the inputs.
        """
        if self.mask is None:
            return self.inputs.rows(start, stop, checked), self.grads.rows(start, stop), None
        kept = self.mask.kept(start, stop)
        a, g = (side.rows(start, stop, checked=False)[kept] for side in self.sides)
        require_finite(a, self.inputs.array)
        require_finite(g, self.grads.array)
        return a, g, kept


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
    inputs: LazyArray, grads: LazyArray, given: Convolution, channel_axis: int | None = None
) -> Batch:
    """The one reading of the two arrays under which they have the same samples."""
    axes = given.spatial_dims
    if axes is None:
        axes = 3 if max(inputs.ndim, grads.ndim) == 5 or given.spelt_axes == 3 else 2
        axes = 2 if inputs.ndim == 4 else axes
    geometry = given.over(axes)
    for array in (inputs, grads):
        if not 2 <= array.ndim <= 3 and array.ndim != axes + 2:
            raise DimensionMismatchError(
                f"{array.label} has shape {dims(array.shape)}, but must be 2-D "
                f"[samples, features], 3-D [N, T, features] or {ACTIVATIONS[axes]}."
            )
    unfolded = inputs.ndim == axes + 2
    if unfolded and geometry.kernel is None:
        raise DimensionMismatchError(
            f"{inputs.label} is {inputs.ndim}-D ({dims(inputs.shape)}), so it holds activations, "
            f"not patches. Give the layer's {option('kernel')}; {option('kernel', 1)} takes the "
            "channels as they are."
        )
    readings = _readings(inputs, grads, geometry, channel_axis, unfolded)
    fitting = [batch for batch in readings if _fits(batch)]
    if (
        inputs.ndim == 3
        and geometry.kernel
        and given.spatial_dims is None
        and given.spelt_axes == 1
    ):
        lines = _readings(inputs, grads, given.over(1), channel_axis, unfolded=True)
        if any(map(_fits, lines)) and (geometry.taps > 1 or not fitting):
            if any(geometry.column_readings(batch.inputs.features) for batch in fitting):
                raise DimensionMismatchError(
                    f"{inputs.label} ({dims(inputs.shape)}) may be a Conv1d's activations, or the "
                    f"ready patches of a Conv2d. Say which with {option('spatial_dims', 1)} or "
                    f"{option('spatial_dims', 2)}."
                )
            fitting = [batch for batch in lines if _fits(batch)]
    if not fitting:
        raise DimensionMismatchError(_misfit(readings[0], channel_axis))
    if len(fitting) > 1 and any(max(x.shape[1:]) > 1 for x in (inputs, grads) if x.ndim == 3):
        raise DimensionMismatchError(
            f"{inputs.label} ({dims(inputs.shape)}) and {grads.label} ({dims(grads.shape)}) fit "
            "both as [N, features, T] and as [N, T, features]. Say which with "
            f"{option('channel_axis', 1)} or {option('channel_axis', 2)}."
        )
    if isinstance(patches := fitting[0].inputs, Patches):
        patches.geometry.require_room(patches.image, inputs.label)
    return fitting[0]


def _readings(
    inputs: LazyArray, grads: LazyArray, geometry: Geometry, asked: int | None, unfolded: bool
) -> list[Batch]:
    # Activations have their channels first unless the user says otherwise.
    asked = 1 if asked is None and unfolded and inputs.ndim == grads.ndim else asked
    return [
        Batch(
            Patches(inputs, a, geometry) if unfolded else Samples(inputs, a),
            Samples(grads, g),
            geometry,
        )
        for a, g in _axis_pairs(inputs, grads, asked)
    ]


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


def _misfit(batch: Batch, channel_axis: int | None) -> str:
    inputs, grads = batch.sides
    a, g = inputs.array, grads.array
    if min(a.ndim, g.ndim) > 2 and a.shape[0] != g.shape[0]:
        return (
            f"{a.label} has {a.shape[0]} examples ({inputs.count} samples) but {g.label} has "
            f"{g.shape[0]} ({grads.count} samples). Both must come from the same batch."
        )
    if isinstance(inputs, Patches):
        return _geometry_misfit(inputs, grads, channel_axis)
    text = (
        f"{a.label} has {inputs.count} samples but {g.label} has {grads.count}. "
        "Both need one row per (example, location)."
    )
    if a.ndim == g.ndim == 2:
        return text
    text += f" Their shapes are {dims(a.shape)} and {dims(g.shape)}"
    if a.ndim == 3 and batch.geometry.kernel:
        return f"{text}. For a Conv1d's activations, give {option('spatial_dims', 1)}."
    return text + (
        f"; check {option('channel_axis')}." if 4 in (a.ndim, g.ndim) or channel_axis else "."
    )


def _geometry_misfit(inputs: Patches, grads: Samples, channel_axis: int | None) -> str:
    geometry, outputs = inputs.geometry, [max(0, n) for n in inputs.grid[1:]]
    text = (
        f"with {geometry}, the {dims(inputs.image)} inputs of {inputs.array.label} give "
        f"{dims(outputs)} outputs, but {grads.array.label} has "
    )
    if (ndim := grads.array.ndim) != inputs.array.ndim:
        text += f"shape {dims(grads.array.shape)}."
        return f"{text} Check {option('stride')} and {option('padding')}."
    text += f"{dims(grads.grid[1:])}."
    fixes = [geometry.fitting_options(inputs.image, grads.grid[1:])]
    if not (fixes[0] or geometry.transposed):
        turned = geometry._replace(transposed=True).fitting_options(inputs.image, grads.grid[1:])
        fixes.append(turned and f"{option('transposed', True)} {turned}")
    last = Patches(inputs.array, ndim - 1, geometry), Samples(grads.array, ndim - 1)
    if channel_axis is None and _fits(Batch(*last, geometry)):
        fixes.append(option("channel_axis", -1))
    if any(fixes):
        return f"{text} It would fit with {' or with '.join(filter(None, fixes))}."
    return (
        f"{text} No stride and padding fit; check {option('kernel')}, {option('dilation')} and "
        f"{option('channel_axis')}."
    )
