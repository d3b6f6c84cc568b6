"""Opens the inputs and gradients of a layer, for `conv-stat`, `grouped` and `factors`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kfac_cli.commands.sources import Sources
from kfac_cli.core.samples.batch import pair_up
from kfac_cli.core.samples.geometry import Geometry
from kfac_cli.core.samples.rows import Patches
from kfac_cli.core.samples.statistics import LayerSamples
from kfac_cli.errors import DimensionMismatchError
from kfac_cli.formats.batches import pair_addresses
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.text import dims


class LayerOptions(NamedTuple):
    kernel: str | None = None
    stride: str = "1"
    padding: str = "0"
    dilation: str = "1"
    bias: bool = False
    channel_axis: int | None = None
    raw: bool = False


class OpenLayer(NamedTuple):
    layer: LayerSamples
    snapshots: list[Snapshot]
    arrays: list[LazyArray]
    parameters: dict[str, Any]
    heading: list[str]


def open_layer(
    opened: Sources, inputs: str, grads: str, options: LayerOptions, groups: int
) -> OpenLayer:
    geometry = Geometry.parse(options.kernel, options.stride, options.padding, options.dilation)
    snapshots = [opened.at(address) for pair in pair_addresses(inputs, grads) for address in pair]
    arrays = [snapshot.single().array for snapshot in snapshots]
    batches = [
        pair_up(a, g, geometry, options.channel_axis)
        for a, g in zip(arrays[::2], arrays[1::2], strict=True)
    ]
    require_samples(arrays)
    layer = LayerSamples(batches, geometry, groups, options.bias)
    parameters = geometry._asdict() | {"bias": options.bias, "channel_axis": options.channel_axis}
    heading = [describe_input(inputs, arrays[::2]), describe_input(grads, arrays[1::2])]
    if isinstance(batches[0].inputs, Patches):
        settings = ", ".join(f"{key} {dims(value)}" for key, value in geometry._asdict().items())
        heading.append(f"patches taken with {settings}")
    return OpenLayer(layer, snapshots, arrays, parameters, heading)


def require_samples(arrays: Sequence[LazyArray]) -> None:
    for array in arrays:
        if not array.size:
            raise DimensionMismatchError(
                f"{array.label} is {dims(array.shape)}, so it has no samples. "
                "Check that the hook which records it ran."
            )


def describe_input(text: str, arrays: Sequence[LazyArray]) -> str:
    first = f"{dims(arrays[0].shape)} {arrays[0].dtype}"
    return f"{text}: {first if len(arrays) == 1 else f'{len(arrays)} files, the first {first}'}"
