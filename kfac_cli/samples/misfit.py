"""Explains why a layer's inputs and gradients have different samples, and what would mend it."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from kfac_cli.samples.batch import Batch
from kfac_cli.samples.geometry import SAME, Geometry, Sizes
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.rows import Samples
from kfac_cli.spelling import option
from kfac_cli.text import dims

# The search only serves a hint, so it is kept short: the largest stride or padding that is tried,
# and the most settings that are kept for one axis.
LARGEST_TRIED = 64
KEPT_PER_AXIS = 32


class AxisSetting(NamedTuple):
    """The options of a convolution along one spatial axis."""

    stride: int
    padding: int
    output_padding: int


def explain_misfit(batch: Batch, channel_axis: int | None) -> str:
    """Return the error message for a batch that is not aligned. `channel_axis` is as given."""
    inputs = batch.inputs.array
    grads = batch.grads.array
    if inputs.ndim > 2 and grads.ndim > 2 and inputs.shape[0] != grads.shape[0]:
        return (
            f"{inputs.label} has {inputs.shape[0]} examples ({batch.inputs.count} samples) but "
            f"{grads.label} has {grads.shape[0]} ({batch.grads.count} samples). Both must come "
            "from the same batch."
        )
    if isinstance(batch.inputs, Patches):
        return _explain_geometry(batch.inputs, batch.grads, channel_axis)
    text = (
        f"{inputs.label} has {batch.inputs.count} samples but {grads.label} has "
        f"{batch.grads.count}. Both need one row per (example, location)."
    )
    if inputs.ndim == grads.ndim == 2:
        return text
    text += f" Their shapes are {dims(inputs.shape)} and {dims(grads.shape)}"
    if inputs.ndim == 3 and batch.geometry.kernel:
        return f"{text}. For a Conv1d's activations, give {option('spatial_dims', 1)}."
    if 4 in (inputs.ndim, grads.ndim) or channel_axis:
        return f"{text}; check {option('channel_axis')}."
    return f"{text}."


def _explain_geometry(inputs: Patches, grads: Samples, channel_axis: int | None) -> str:
    """Return the message for a convolution whose output is not the size of its gradients."""
    outputs = [max(0, length) for length in inputs.grid[1:]]
    text = (
        f"with {inputs.geometry}, the {dims(inputs.image)} inputs of {inputs.array.label} give "
        f"{dims(outputs)} outputs, but {grads.array.label} has "
    )
    if grads.array.ndim != inputs.array.ndim:
        text += f"shape {dims(grads.array.shape)}."
        return f"{text} Check {option('stride')} and {option('padding')}."
    text += f"{dims(grads.grid[1:])}."
    if fixes := _fixes(inputs, grads, channel_axis):
        return f"{text} It would fit with {' or with '.join(fixes)}."
    return (
        f"{text} No stride and padding fit; check {option('kernel')}, {option('dilation')} and "
        f"{option('channel_axis')}."
    )


def _fixes(inputs: Patches, grads: Samples, channel_axis: int | None) -> list[str]:
    """Return each set of options under which the activations would fit the gradients."""
    geometry = inputs.geometry
    outputs = grads.grid[1:]
    fixes = []
    if options := fitting_options(geometry, inputs.image, outputs):
        fixes.append(options)
    elif not geometry.transposed:
        options = fitting_options(geometry._replace(transposed=True), inputs.image, outputs)
        if options:
            fixes.append(f"{option('transposed', True)} {options}")

    last = grads.array.ndim - 1
    channels_last = Batch(
        Patches(inputs.array, last, geometry), Samples(grads.array, last), geometry
    )
    if channel_axis is None and channels_last.is_aligned():
        fixes.append(option("channel_axis", -1))
    return fixes


def fitting_options(geometry: Geometry, image: Sizes, outputs: Sizes) -> str | None:
    """Return the stride and padding, nearest to `geometry`'s, that turn `image` into `outputs`.

    They are spelt as options for a message. The result is None if none fit.
    """
    # A window of even length needs more padding after than before, which only `same` can say.
    has_even_window = any(geometry.reach(axis) % 2 == 0 for axis in range(geometry.axes))
    with_same = geometry._replace(padding=None, transposed=False)
    if has_even_window and with_same.output_size(image) == outputs:
        return option("padding", SAME)

    by_axis = []
    for axis in range(geometry.axes):
        settings = _fitting_settings(geometry, axis, image[axis], outputs[axis])
        by_axis.append(itertools.islice(settings, KEPT_PER_AXIS))
    best = min(itertools.product(*by_axis), key=partial(_oddness, geometry), default=None)
    if best is None:
        return None
    words = []
    for name, sizes in _as_options(geometry, best).items():
        same_on_every_axis = len(set(sizes)) == 1
        words.append(option(name, sizes[0] if same_on_every_axis else dims(sizes)))
    return " ".join(words)


def _fitting_settings(
    geometry: Geometry, axis: int, length: int, outputs: int
) -> Iterator[AxisSetting]:
    """Yield the settings that turn `length` into `outputs` along `axis`, small strides first."""
    largest_stride = min(max(length, outputs), LARGEST_TRIED)
    paddings = range(min(geometry.reach(axis), LARGEST_TRIED))
    for stride in range(1, largest_stride + 1):
        output_paddings = range(stride if geometry.transposed else 1)
        for padding, output_padding in itertools.product(paddings, output_paddings):
            trial = geometry._replace(
                stride=(stride,) * geometry.axes,
                padding=(padding,) * geometry.axes,
                output_padding=(output_padding,) * geometry.axes,
            )
            if trial.outputs(length, axis) == outputs:
                yield AxisSetting(stride, padding, output_padding)


def _as_options(geometry: Geometry, settings: Sequence[AxisSetting]) -> dict[str, Sizes]:
    """Return a setting for each axis as sizes by option, for the options that `geometry` takes."""
    options = {
        "stride": tuple(setting.stride for setting in settings),
        "padding": tuple(setting.padding for setting in settings),
    }
    if geometry.transposed:
        options["output_padding"] = tuple(setting.output_padding for setting in settings)
    return options


def _oddness(geometry: Geometry, settings: Sequence[AxisSetting]) -> tuple[bool, int, int]:
    """Return a sort key: prefer axes that are alike, then few changes, then small numbers."""
    options = _as_options(geometry, settings)
    axes_differ = len(set(settings)) > 1
    changed = [name for name, sizes in options.items() if getattr(geometry, name) != sizes]
    return axes_differ, len(changed), sum(sum(sizes) for sizes in options.values())
