"""Works out which axes of a layer's inputs and gradients are samples, and which are features."""

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.geometry import Convolution, Geometry
from kfac_cli.samples.misfit import explain_misfit
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.rows import Samples
from kfac_cli.spelling import option
from kfac_cli.text import dims

# The shape of a convolution's activations, by its number of spatial axes.
ACTIVATIONS = {1: "[N, channels, L]", 2: "4-D [N, channels, H, W]", 3: "5-D [N, channels, D, H, W]"}


def channel_samples(array: LazyArray, channel_axis: int | None) -> Samples:
    """Return one array as samples of its channels, as batch normalisation sees it.

    The channels are on axis 1 unless `channel_axis` says otherwise. For a 3-D array it must be
    given, since [N, channels, T] and [N, T, channels] are both common.
    """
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
    inputs: LazyArray, grads: LazyArray, convolution: Convolution, channel_axis: int | None = None
) -> Batch:
    """Return the one reading of two arrays under which they have the same samples.

    Each may be [samples, features], [N, T, features] or [N, features, T]. With a kernel, `inputs`
    may also be activations [N, channels, *image], which are then cut into patches. Only shapes
    are looked at. If no reading fits, or several do, the error names the option that settles it.
    """
    geometry = convolution.over(_spatial_axes(inputs, grads, convolution))
    _require_known_shapes(inputs, grads, geometry)
    are_activations = inputs.ndim == geometry.axes + 2
    readings = _readings(inputs, grads, geometry, channel_axis, are_activations)
    aligned = [batch for batch in readings if batch.is_aligned()]

    axes_are_open = convolution.spatial_dims is None and convolution.spelt_axes == 1
    if inputs.ndim == 3 and geometry.kernel and axes_are_open:
        as_conv1d = _readings(inputs, grads, convolution.over(1), channel_axis, True)
        aligned = _conv1d_or_patches([batch for batch in as_conv1d if batch.is_aligned()], aligned)

    if not aligned:
        raise DimensionMismatchError(explain_misfit(readings[0], channel_axis))
    # [N, 1, 1] reads the same whichever axis has the features.
    order_matters = any(array.ndim == 3 and max(array.shape[1:]) > 1 for array in (inputs, grads))
    if len(aligned) > 1 and order_matters:
        raise DimensionMismatchError(
            f"{inputs.label} ({dims(inputs.shape)}) and {grads.label} ({dims(grads.shape)}) fit "
            "both as [N, features, T] and as [N, T, features]. Say which with "
            f"{option('channel_axis', 1)} or {option('channel_axis', 2)}."
        )
    batch = aligned[0]
    if isinstance(batch.inputs, Patches):
        batch.geometry.require_room(batch.inputs.image, inputs.label)
    return batch


def _spatial_axes(inputs: LazyArray, grads: LazyArray, convolution: Convolution) -> int:
    """Return the number of spatial axes: as given, else 3 on a sign of it, else 2."""
    if convolution.spatial_dims is not None:
        return convolution.spatial_dims
    if inputs.ndim == 4:
        return 2
    if max(inputs.ndim, grads.ndim) == 5 or convolution.spelt_axes == 3:
        return 3
    return 2


def _require_known_shapes(inputs: LazyArray, grads: LazyArray, geometry: Geometry) -> None:
    """Raise unless both arrays have a usable number of axes, and activations have a kernel."""
    activation_ndim = geometry.axes + 2
    for array in (inputs, grads):
        if array.ndim not in (2, 3, activation_ndim):
            raise DimensionMismatchError(
                f"{array.label} has shape {dims(array.shape)}, but must be 2-D "
                f"[samples, features], 3-D [N, T, features] or {ACTIVATIONS[geometry.axes]}."
            )
    if inputs.ndim == activation_ndim and geometry.kernel is None:
        raise DimensionMismatchError(
            f"{inputs.label} is {inputs.ndim}-D ({dims(inputs.shape)}), so it holds activations, "
            f"not patches. Give the layer's {option('kernel')}; {option('kernel', 1)} takes the "
            "channels as they are."
        )


def _conv1d_or_patches(as_conv1d: list[Batch], as_patches: list[Batch]) -> list[Batch]:
    """Choose between a Conv1d's activations and a Conv2d's ready patches, for a 3-D input.

    Each list holds the readings of its kind that are aligned. Return the list that is right, and
    raise if both may be.
    """
    if not as_conv1d:
        return as_patches
    if as_patches and as_patches[0].geometry.taps == 1:
        return as_patches  # with a kernel of 1, the activations are the patches
    for batch in as_patches:
        if batch.geometry.column_readings(batch.inputs.features):
            inputs = batch.inputs.array
            raise DimensionMismatchError(
                f"{inputs.label} ({dims(inputs.shape)}) may be a Conv1d's activations, or the "
                f"ready patches of a Conv2d. Say which with {option('spatial_dims', 1)} or "
                f"{option('spatial_dims', 2)}."
            )
    return as_conv1d


def _readings(
    inputs: LazyArray,
    grads: LazyArray,
    geometry: Geometry,
    channel_axis: int | None,
    are_activations: bool,
) -> list[Batch]:
    """Return a batch for each choice of feature axes worth trying, the likeliest first."""
    if channel_axis is None and are_activations and inputs.ndim == grads.ndim:
        channel_axis = 1  # as in PyTorch
    readings = []
    for input_axis, grad_axis in _feature_axis_pairs(inputs, grads, channel_axis):
        if are_activations:
            input_samples: Samples = Patches(inputs, input_axis, geometry)
        else:
            input_samples = Samples(inputs, input_axis)
        readings.append(Batch(input_samples, Samples(grads, grad_axis), geometry))
    return readings


def _feature_axis_pairs(
    inputs: LazyArray, grads: LazyArray, channel_axis: int | None
) -> list[tuple[int, int]]:
    """Return each (feature axis of `inputs`, feature axis of `grads`) that is worth trying.

    `channel_axis` binds each array whose features could be there, and leaves the other free.
    """
    if inputs.ndim == grads.ndim == 2 and channel_axis in (0, -2):
        return [(0, 0)]
    input_axes = _asked_axes(inputs, channel_axis)
    grad_axes = _asked_axes(grads, channel_axis)
    if channel_axis is not None and not input_axes and not grad_axes:
        raise InvalidParameterError(
            f"{option('channel_axis', channel_axis)} does not fit {inputs.label} "
            f"({dims(inputs.shape)}). Use 1 for channels first or -1 for channels last."
        )
    pairs = []
    for input_axis in input_axes or _usual_axes(inputs):
        for grad_axis in grad_axes or _usual_axes(grads):
            # Two arrays with as many axes are taken to be laid out alike.
            if input_axis == grad_axis or inputs.ndim != grads.ndim:
                pairs.append((input_axis, grad_axis))
    return pairs


def _asked_axes(array: LazyArray, channel_axis: int | None) -> list[int]:
    """Return the axis that `channel_axis` names, if it is axis 1 or the last. Else return none."""
    for axis in (1, array.ndim - 1):
        if channel_axis in (axis, axis - array.ndim):
            return [axis]
    return []


def _usual_axes(array: LazyArray) -> list[int]:
    """Return the axes on which an array may have its features, the likeliest first."""
    return [2, 1] if array.ndim == 3 else [1]
