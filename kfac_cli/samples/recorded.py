"""Turns a module of a recording into a layer's samples, by its type and its attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kfac_cli.errors import DimensionMismatchError, SourceError
from kfac_cli.model.arrays import Floats, LazyArray, Shape
from kfac_cli.model.recording import FISHER_GRADS, KINDS, NORMS, SPATIAL_AXES, Module
from kfac_cli.model.views import Unsqueezed
from kfac_cli.samples.batch import Batch
from kfac_cli.samples.embedding import EmbeddingSamples
from kfac_cli.samples.geometry import Convolution
from kfac_cli.samples.masks import Unpadded
from kfac_cli.samples.norms import ByChannel, NormSamples, norm_batch
from kfac_cli.samples.pairing import pair_up
from kfac_cli.samples.rows import Samples
from kfac_cli.samples.stacking import ByPass, Repeated
from kfac_cli.samples.statistics import LayerSamples, Runner
from kfac_cli.text import dims


class ScaleSamples(LayerSamples):
    """A norm layer's scale and shift: a linear layer of xhat, with a group for each channel."""

    def __init__(self, batch: Batch, shift: bool) -> None:
        super().__init__([batch], groups=batch.inputs.features, bias=shift)

    def curvature(self, run: Runner, grad_scale: float) -> Floats:
        """Return F [C, 2, 2], or [C, 1, 1] with no shift, for the gradients times `grad_scale`."""
        as_it_is = ByChannel(mean=np.zeros(self.groups), var=np.ones(self.groups))
        return NormSamples(self.batches, as_it_is, self.add_bias).curvature(run, grad_scale)


def convolution_of(attributes: Mapping[str, Any], kind: str) -> Convolution:
    """Return the geometry that the attributes of a module of type `kind` describe."""
    given = {key: attributes[key] for key in Convolution._fields if key in attributes}
    given["spatial_dims"] = SPATIAL_AXES[kind]
    given["transposed"] = kind.startswith("ConvTranspose")
    return Convolution(**given)


def fisher_samples(module: Module) -> LayerSamples:
    """Return the samples that the module's curvature is made from, whichever Fisher that is."""
    samples = samples_of(by_pass(module))
    samples.passes = module.passes
    return samples


def by_pass(module: Module) -> Module:
    """Return the module with an example for each pair of an example and a backward pass.

    Any mean over these N * K examples is the mean that the recording's Fisher stands for. A plain
    sum over them is K times too large, and so is a count.
    """
    if FISHER_GRADS not in module.arrays:
        return module
    passes = module.passes
    arrays: dict[str, LazyArray] = {"grad_output": ByPass(module.arrays[FISHER_GRADS])}
    for name in module.arrays.keys() & {"input", "mask"}:
        arrays[name] = Repeated(module.arrays[name], passes)
    return Module(module.name, arrays, {**module.attributes, "bias": module.bias})


def samples_of(module: Module, masked: bool = True) -> LayerSamples:
    """Return the samples of a recorded module. Raise if its arrays and attributes disagree.

    With `masked` off, the recording's mask is not applied.
    """
    if module.kind not in (*KINDS, *NORMS):
        known = ", ".join((*KINDS, *NORMS))
        raise SourceError(f"its module is {module.kind}, and kfac knows {known}.")
    mask = module.arrays.get("mask") if masked else None
    if module.kind in NORMS:
        return _norm_samples(module, mask)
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


def _norm_samples(module: Module, mask: LazyArray | None) -> ScaleSamples:
    """Return the samples of a norm layer, whose input is xhat."""
    inputs = module.inputs
    grads = module.grads
    if inputs.ndim < 2:
        raise DimensionMismatchError(f"its input is {dims(inputs.shape)}, and must be [N, C, ...].")
    axis = module.channel_axis
    if inputs.ndim == 2:
        inputs = Unsqueezed(inputs, 1)
        grads = Unsqueezed(grads, 1)
        axis = -1
    return ScaleSamples(norm_batch(inputs, grads, axis).masked(mask), module.bias)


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
