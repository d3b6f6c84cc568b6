"""Opens the inputs and gradients of a layer, for the commands over samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.geometry import Convolution
from kfac_cli.samples.pairing import pair_up
from kfac_cli.samples.patches import Patches
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.formats.batches import pair_addresses
from kfac_cli.sources.opening import Sources
from kfac_cli.text import dims


class LayerOptions(NamedTuple):
    convolution: Convolution = Convolution()
    bias: bool = False
    channel_axis: int | None = None
    mask: str | None = None
    raw: bool = False
    groups: int = 1

    @property
    def given(self) -> list[str]:
        """The options that describe a layer and are not at their defaults."""
        now, plain = (x.convolution._asdict() | x._asdict() for x in (self, LayerOptions()))
        keys = (key for key in now if key not in ("convolution", "raw"))
        return [key for key in keys if str(now[key]) != str(plain[key])]


class OpenLayer(NamedTuple):
    layer: LayerSamples
    snapshots: list[Snapshot]
    arrays: list[LazyArray]
    parameters: dict[str, Any]
    heading: list[str]


def open_layer(opened: Sources, inputs: str, grads: str, options: LayerOptions) -> OpenLayer:
    snapshots = [opened.at(address) for pair in pair_addresses(inputs, grads) for address in pair]
    arrays = [snapshot.single().array for snapshot in snapshots]
    batches = [
        pair_up(a, g, options.convolution, options.channel_axis)
        for a, g in zip(arrays[::2], arrays[1::2], strict=True)
    ]
    require_samples(arrays)
    geometry = batches[0].geometry
    parameters = geometry.parameters | {"bias": options.bias, "channel_axis": options.channel_axis}
    heading = [describe_input(inputs, arrays[::2]), describe_input(grads, arrays[1::2])]
    if isinstance(batches[0].inputs, Patches):
        heading.append(f"patches taken with {geometry}")
    if options.mask is not None:
        masks = [opened.at(address) for _, address in pair_addresses(inputs, options.mask)]
        batches = [x.masked(mask.single().array) for x, mask in zip(batches, masks, strict=True)]
        snapshots, parameters["mask"] = snapshots + masks, options.mask
        real, positions = sum(x.samples for x in batches), sum(x.grads.count for x in batches)
        heading.append(f"{options.mask}: {real} of {positions} positions are real")
    require_samples((), layer := LayerSamples(batches, options.groups, options.bias))
    return OpenLayer(layer, snapshots, arrays, parameters, heading)


def require_samples(arrays: Sequence[LazyArray], layer: LayerSamples | None = None) -> None:
    for array in arrays:
        if not array.size:
            raise DimensionMismatchError(
                f"{array.label} is {dims(array.shape)}, so it has no samples. "
                "Check that the hook which records it ran."
            )
    if layer and not layer.samples:
        raise InvalidParameterError("the mask leaves no samples. It has 1 for a real position.")


def on_padding(layer: LayerSamples, workers: Workers, name: str = "") -> list[Remark]:
    """Says how much gradient the mask has dropped."""
    if not any(batch.mask for batch in layer.batches):
        return []
    dropped, kept = map(float, workers.total(layer.padding_tasks()).terms[0])
    if not dropped:
        return []
    text = (
        f"is not zero: it would be {100 * dropped / (dropped + kept):.3g}% of G's trace. It is "
        "left out here, where kronfluence keeps it."
        if math.isfinite(dropped + kept)
        else "holds NaN or Inf. It is left out here."
    )
    return [
        Message("warning", f"{name}: " * bool(name) + f"the gradient at masked positions {text}")
    ]


def on_rows(layer: LayerSamples) -> list[Remark]:
    """For work that goes by example."""
    text = "the arrays are 2-D, so each row is taken as one example. Else save them as [N, T, ...]."
    return [Message("note", text)] * (layer.examples is None)


def describe_input(text: str, arrays: Sequence[LazyArray]) -> str:
    first = f"{dims(arrays[0].shape)} {arrays[0].dtype}"
    return f"{text}: {first if len(arrays) == 1 else f'{len(arrays)} files, the first {first}'}"
