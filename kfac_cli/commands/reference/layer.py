"""Opens a layer that is given as two arrays: its inputs, and the gradients of its outputs."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from kfac_cli.commands.reference.options import LayerShape
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, SourceError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.samples.geometry import Convolution
from kfac_cli.samples.pairing import pair_up
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.formats.batches import pair_addresses
from kfac_cli.sources.opening import Source, Sources, is_address
from kfac_cli.spelling import option
from kfac_cli.text import count, dims


class OpenLayer(NamedTuple):
    """A layer's samples, and what a report says of where they came from."""

    samples: LayerSamples
    snapshots: list[Snapshot]  # every source that is read, masks included
    arrays: list[LazyArray]  # the inputs and the gradients, whose type the result takes
    parameters: dict[str, Any]
    heading: list[str]


def open_layer(
    sources: Sources, inputs: Source, grads: Source, shape: LayerShape, groups: int
) -> OpenLayer:
    """Open `inputs` and `grads` as one layer. A glob or a list gives a batch for each item."""
    input_batches = sources.batches(inputs, "inputs")
    grad_batches = open_partners(sources, inputs, len(input_batches), grads, "grads")
    snapshots = [*input_batches, *grad_batches]
    input_arrays = [snapshot.single().array for snapshot in input_batches]
    grad_arrays = [snapshot.single().array for snapshot in grad_batches]
    arrays = [*input_arrays, *grad_arrays]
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
        masks = open_partners(sources, inputs, len(batches), shape.mask, "mask")
        mask_name = shape.mask if is_address(shape.mask) else masks[0].source
        batches = [
            batch.masked(mask.single().array) for batch, mask in zip(batches, masks, strict=True)
        ]
        snapshots += masks
        parameters["mask"] = mask_name
        real = sum(batch.samples for batch in batches)
        positions = sum(batch.grads.count for batch in batches)
        heading.append(f"{mask_name}: {real} of {positions} positions are real")

    samples = LayerSamples(batches, groups, shape.bias)
    require_real_samples(samples)
    return OpenLayer(samples, snapshots, arrays, parameters, heading)


def open_partners(
    sources: Sources, inputs: Source, batches: int, partner: Source, label: str
) -> list[Snapshot]:
    """Open the gradients or the masks `partner`, one for each of the so many `batches` of `inputs`.

    Raise SourceError if they do not pair up. In memory they go by `label`.
    """
    if is_address(inputs) and is_address(partner):
        pairs = pair_addresses(os.fspath(inputs), os.fspath(partner))
        return [sources.at(address) for _, address in pairs]
    partners = sources.batches(partner, label)
    if len(partners) != batches:
        raise SourceError(
            f"there are {count(batches, 'array')} of inputs and {len(partners)} of {label}. "
            "Give one of each for every batch."
        )
    return partners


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


def describe_input(source: Source, arrays: Sequence[LazyArray]) -> str:
    """Return a heading's line for the arrays of `source`, such as `x.npy: 8x3 float32`."""
    first = f"{dims(arrays[0].shape)} {arrays[0].dtype}"
    if is_address(source):
        name, items = os.fspath(source), "files"
    else:
        name, items = arrays[0].label, "batches"
    if len(arrays) == 1:
        return f"{name}: {first}"
    return f"{name}: {len(arrays)} {items}, the first {first}"
