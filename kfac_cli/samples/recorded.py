"""Turns a module of a recording into a layer's samples, by its type and its attributes."""

from collections.abc import Mapping
from typing import Any

from kfac_cli.errors import DimensionMismatchError, SourceError
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.recording import KINDS, SPATIAL_AXES, Module
from kfac_cli.model.views import Unsqueezed
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.embedding import EmbeddingSamples
from kfac_cli.samples.geometry import Convolution
from kfac_cli.samples.masks import Unpadded
from kfac_cli.samples.pairing import pair_up
from kfac_cli.samples.rows import Samples
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.text import dims


def convolution_of(attributes: Mapping[str, Any], kind: str) -> Convolution:
    """Return the geometry that the attributes of a module of type `kind` describe."""
    given = {key: attributes[key] for key in Convolution._fields if key in attributes}
    given["spatial_dims"] = SPATIAL_AXES[kind]
    given["transposed"] = kind.startswith("ConvTranspose")
    return Convolution(**given)


def samples_of(module: Module, masked: bool = True) -> LayerSamples:
    """Return the samples of a recorded module. Raise if its arrays and attributes disagree.

    With `masked` off, the recording's mask is not applied.
    """
    if module.kind not in KINDS:
        raise SourceError(f"its module is {module.kind}, and kfac knows {', '.join(KINDS)}.")
    mask = module.arrays.get("mask") if masked else None
    if module.kind in SPATIAL_AXES:
        return _convolution_samples(module, mask)
    if module.kind == "Embedding":
        return _embedding_samples(module, mask)
    _require_same_samples(module, module.inputs.shape[:-1])
    return LayerSamples([_features_last(module.inputs, module.grads, mask)], bias=module.bias)


def _convolution_samples(module: Module, mask: LazyArray | None) -> LayerSamples:
    """Return the patches of a module whose arrays are [N, channels, *image]."""
    inputs = module.inputs
    grads = module.grads
    ndim = SPATIAL_AXES[module.kind] + 2
    if inputs.ndim != ndim or grads.ndim != ndim or "kernel" not in module.attributes:
        raise DimensionMismatchError(
            f"a {module.kind} needs the attribute kernel and {ndim}-D arrays, "
            f"and its are {dims(inputs.shape)} and {dims(grads.shape)}."
        )
    batch = pair_up(inputs, grads, convolution_of(module.attributes, module.kind), channel_axis=1)
    margins = [list(batch.geometry.margins(axis)) for axis in range(batch.geometry.axes)]
    stated = module.attributes.get("padding_before_after")
    if stated is not None and stated != margins:
        raise SourceError(f"its padding gives {margins}, but padding_before_after is {stated}.")
    return LayerSamples([batch.masked(mask)], module.integer("groups", 1), module.bias)


def _embedding_samples(module: Module, mask: LazyArray | None) -> EmbeddingSamples:
    """Return the samples of an Embedding. A position that holds `padding_idx` is padding."""
    ids = module.inputs
    _require_same_samples(module, ids.shape)
    padding_id = module.integer("padding_idx", -1)
    if padding_id >= 0 and (mask is None or mask.shape == ids.shape):
        mask = Unpadded(ids, padding_id, mask)
    batch = _features_last(Unsqueezed(ids, ids.ndim), module.grads, mask)
    vocabulary = module.integer("num_embeddings", 0)
    if vocabulary < 1:
        raise SourceError("an Embedding needs the attribute num_embeddings.")
    return EmbeddingSamples([batch], vocabulary)


def _require_same_samples(module: Module, input_grid: Shape) -> None:
    """Raise unless the module's gradients are [*input_grid, out]."""
    if module.grads.ndim < 2 or module.grads.shape[:-1] != input_grid:
        raise DimensionMismatchError(
            f"its input is {dims(module.inputs.shape)} and its grad_output "
            f"{dims(module.grads.shape)}. Both must start with the same [N] or [N, T]."
        )


def _features_last(inputs: LazyArray, grads: LazyArray, mask: LazyArray | None) -> Batch:
    """Return the batch of `inputs` [N, ..., in] and `grads` [N, ..., out]."""
    if grads.ndim == 2:
        # In a recording the first axis is known to count examples, so this is T = 1.
        inputs = Unsqueezed(inputs, 1)
        grads = Unsqueezed(grads, 1)
    last = grads.ndim - 1
    no_kernel = Convolution().over(2)
    return Batch(Samples(inputs, last), Samples(grads, last), no_kernel).masked(mask)
