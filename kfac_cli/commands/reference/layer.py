"""Opens a layer that is given as two arrays: its inputs, and the gradients of its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kfac_cli.commands.reference.options import LayerShape
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.samples.geometry import Convolution
from kfac_cli.samples.pairing import pair_up
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.formats.batches import pair_addresses
from kfac_cli.sources.opening import Sources
from kfac_cli.spelling import option
from kfac_cli.text import dims


class OpenLayer(NamedTuple):
    """A layer's samples, and what a report says of where they came from."""

    samples: LayerSamples
    snapshots: list[Snapshot]  # every source that is read, masks included
    arrays: list[LazyArray]  # the inputs and the gradients, whose type the result takes
    parameters: dict[str, Any]
    heading: list[str]


def open_layer(
    sources: Sources, inputs: str, grads: str, shape: LayerShape, groups: int
) -> OpenLayer:
    """Open the addresses `inputs` and `grads` as one layer. Globs give a batch for each file."""
    snapshots = []
    for input_address, grad_address in pair_addresses(inputs, grads):
        snapshots += [sources.at(input_address), sources.at(grad_address)]
    arrays = [snapshot.single().array for snapshot in snapshots]
    input_arrays = arrays[0::2]
    grad_arrays = arrays[1::2]
    convolution = Convolution(**{name: getattr(shape, name) for name in Convolution._fields})
    batches = [
        pair_up(input_array, grad_array, convolution, shape.channel_axis)
        for input_array, grad_array in zip(input_arrays, grad_arrays, strict=True)
    ]
    require_filled(arrays)

    geometry = batches[0].geometry
    parameters = geometry.parameters | {"bias": shape.bias, "channel_axis": shape.channel_axis}
    heading = [describe_input(inputs, input_arrays), describe_input(grads, grad_arrays)]
    if isinstance(batches[0].inputs, Patches):
        heading.append(f"patches taken with {geometry}")

    if shape.mask is not None:
        masks = [sources.at(address) for _, address in pair_addresses(inputs, shape.mask)]
        batches = [
            batch.masked(mask.single().array) for batch, mask in zip(batches, masks, strict=True)
        ]
        snapshots += masks
        parameters["mask"] = shape.mask
        real = sum(batch.samples for batch in batches)
        positions = sum(batch.grads.count for batch in batches)
        heading.append(f"{shape.mask}: {real} of {positions} positions are real")

    samples = LayerSamples(batches, groups, shape.bias)
    require_real_samples(samples)
    return OpenLayer(samples, snapshots, arrays, parameters, heading)


def require_no_globs(select: Sequence[str], exclude: Sequence[str]) -> None:
    """Raise if modules are chosen where there is only one layer."""
    if select or exclude:
        raise InvalidParameterError(
            f"{option('select')} and {option('exclude')} choose among a recording's modules."
        )


def require_filled(arrays: Sequence[LazyArray]) -> None:
    """Raise if any of `arrays` is empty."""
    for array in arrays:
        if not array.size:
            raise DimensionMismatchError(
                f"{array.label} is {dims(array.shape)}, so it has no samples. "
                "Check that the hook which records it ran."
            )


def require_real_samples(layer: LayerSamples) -> None:
    """Raise if every sample of `layer` is padding."""
    if not layer.samples:
        raise InvalidParameterError("the mask leaves no samples. It has 1 for a real position.")


def describe_input(address: str, arrays: Sequence[LazyArray]) -> str:
    """Return a heading's line for the arrays at `address`, such as `x.npy: 8x3 float32`."""
    first = f"{dims(arrays[0].shape)} {arrays[0].dtype}"
    if len(arrays) == 1:
        return f"{address}: {first}"
    return f"{address}: {len(arrays)} files, the first {first}"
