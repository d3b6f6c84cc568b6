"""Opens the inputs and gradients of a layer, for `conv-stat`, `grouped` and `factors`."""

from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.arrays import LazyArray
from kfac_cli.core.batch import pair_up
from kfac_cli.core.geometry import Geometry
from kfac_cli.core.samples import Patches
from kfac_cli.core.statistics import LayerSamples
from kfac_cli.errors import DimensionMismatchError
from kfac_cli.io.batches import pair_addresses
from kfac_cli.io.source import Source, open_address
from kfac_cli.report import Report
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
    sources: list[Source]
    arrays: list[LazyArray]


def open_layer(
    inputs: str, grads: str, options: LayerOptions, groups: int, report: Report
) -> OpenLayer:
    geometry = Geometry.parse(options.kernel, options.stride, options.padding, options.dilation)
    sources = [open_address(a, options.raw) for pair in pair_addresses(inputs, grads) for a in pair]
    arrays = [source.single().array for source in sources]
    batches = [
        pair_up(a, g, geometry, options.channel_axis)
        for a, g in zip(arrays[::2], arrays[1::2], strict=True)
    ]
    require_samples(arrays)
    layer = LayerSamples(batches, geometry, groups, options.bias)
    report.parameters |= geometry._asdict()
    report.parameters |= {"bias": options.bias, "channel_axis": options.channel_axis}
    report.heading += [describe_input(inputs, arrays[::2]), describe_input(grads, arrays[1::2])]
    if isinstance(batches[0].inputs, Patches):
        settings = ", ".join(f"{key} {dims(value)}" for key, value in geometry._asdict().items())
        report.heading.append(f"patches taken with {settings}")
    return OpenLayer(layer, sources, arrays)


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
