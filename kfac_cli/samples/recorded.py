"""A module of a recording: its samples, and whether they add up to autograd's gradient."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, SourceError
from kfac_cli.model.arrays import Floats
from kfac_cli.model.recording import AXES, KINDS, Module
from kfac_cli.model.views import Unsqueezed
from kfac_cli.numerics.algebra import swapped
from kfac_cli.numerics.norms import frobenius, ratio
from kfac_cli.numerics.precision import RTOL, coarsest, float_type
from kfac_cli.samples.batch import Batch, pair_up
from kfac_cli.samples.embedding import Lookups
from kfac_cli.samples.factors import Runner
from kfac_cli.samples.geometry import Convolution, Geometry
from kfac_cli.samples.masks import Unpadded
from kfac_cli.samples.rows import Samples
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.text import dims


def convolution(attributes: Mapping[str, Any], kind: str) -> Convolution:
    """The geometry that a module's attributes describe."""
    given = {key: attributes[key] for key in Convolution._fields if key in attributes}
    return Convolution(**given)._replace(spatial_dims=AXES[kind], transposed="Transpose" in kind)


def samples_of(module: Module, masked: bool = True) -> LayerSamples:
    inputs, grads, facts = module.arrays["input"], module.arrays["grad_output"], module.attributes
    mask = module.arrays.get("mask") if masked else None
    if module.kind not in KINDS:
        raise SourceError(f"its module is {module.kind}, and kfac knows {', '.join(KINDS)}.")
    if module.kind in AXES:
        if {inputs.ndim, grads.ndim} != {AXES[module.kind] + 2} or "kernel" not in facts:
            raise DimensionMismatchError(
                f"a {module.kind} needs the attribute kernel and {AXES[module.kind] + 2}-D arrays, "
                f"and its are {dims(inputs.shape)} and {dims(grads.shape)}."
            )
        batch = pair_up(inputs, grads, convolution(facts, module.kind), 1)
        given, found = facts.get("padding_before_after"), _margins(batch.geometry)
        if given not in (None, found):
            raise SourceError(f"its padding gives {found}, but padding_before_after is {given}.")
        return LayerSamples([batch.masked(mask)], module.whole("groups", 1), module.bias)
    lookup = module.kind == "Embedding"
    if inputs.shape[: None if lookup else -1] != grads.shape[:-1] or grads.ndim < 2:
        raise DimensionMismatchError(
            f"its input is {dims(inputs.shape)} and its grad_output {dims(grads.shape)}. Both must "
            "start with the same [N] or [N, T]."
        )
    if lookup and (padding := module.whole("padding_idx", -1)) >= 0:
        fits = mask is None or mask.shape == inputs.shape
        mask = Unpadded(inputs, padding, mask) if fits else mask
    sides = [Unsqueezed(inputs, inputs.ndim) if lookup else inputs, grads]
    # Here the first axis is known to count examples, even if it is the only one.
    sides = [Unsqueezed(x, 1) if x.ndim == 2 else x for x in sides]
    a, g = (Samples(x, x.ndim - 1) for x in sides)
    batch = Batch(a, g, Convolution().over(2)).masked(mask)
    if not lookup:
        return LayerSamples([batch], 1, module.bias)
    if (vocabulary := module.whole("num_embeddings", 0)) < 1:
        raise SourceError("an Embedding needs the attribute num_embeddings.")
    return Lookups([batch], vocabulary)


def _margins(geometry: Geometry) -> list[list[int]]:
    return [[*geometry.margins(axis)] for axis in range(geometry.axes)]


class Audit(NamedTuple):
    """The gradient that the samples add up to, against autograd's."""

    error: float | None = None  # relative
    passed: bool = True
    scale: float | None = None  # of the samples' sum, if that is all that is wrong
    unchecked: str = ""


@np.errstate(all="ignore")
def audit(module: Module, run: Runner) -> Audit:
    """Padding counts here, as it does for autograd."""
    if "weight_grad" not in module.arrays:
        return Audit(unchecked="there is no weight_grad")
    layer = samples_of(module, masked=False)
    expected = _autograd(module, layer)
    if not np.isfinite(expected).all():
        return Audit(unchecked="weight_grad or bias_grad holds NaN or Inf")
    try:
        rebuilt = run(layer.cross_tasks()).terms[0].reshape(len(expected), -1)
    except InvalidParameterError:
        if "mask" not in module.arrays:
            raise
        return Audit(unchecked="its padding holds values that cannot be used")
    rebuilt = rebuilt[:, : expected.shape[1]]
    types = [x.dtype for x in module.arrays.values()] + [module.attributes.get("precision", "")]
    precision = float_type(coarsest(types))
    # On a GPU, products of float32 are often taken with the ten bits of float16.
    rtol = RTOL["float16" if precision == "float32" else precision]
    size, error = frobenius(expected), frobenius(rebuilt - expected)
    # Terms that cancel, as a bias's do before a batch norm, leave their rounding behind.
    if error <= rtol * size or error <= rtol * _terms(layer, run):
        return Audit(ratio(error, size))
    scale = ratio(float(np.vdot(rebuilt, expected)), size * size)
    scaled = scale and frobenius(rebuilt / scale - expected) <= rtol * size
    return Audit(ratio(error, size), False, scale if scaled else None)


def _terms(layer: LayerSamples, run: Runner) -> float:
    """The norm that the gradient would have if its terms were unrelated."""
    a, g = run(layer.factor_tasks()).terms
    inputs = a.sum() if isinstance(layer, Lookups) else np.einsum("kii->", a) / layer.groups
    return math.sqrt(inputs * np.einsum("kii->", g) / layer.samples)


def _autograd(module: Module, layer: LayerSamples) -> Floats:
    """[out, in], and a last column for the bias if its gradient is there."""
    weight, bias = module.arrays["weight_grad"], module.arrays.get("bias_grad")
    outs, ins = layer.groups * layer.group_out, layer.group_in - layer.add_bias
    if layer.add_bias and not bias and weight.shape == (outs, ins + 1):
        return weight.load()
    geometry = layer.batches[0].geometry
    turned = geometry.transposed or module.kind in ("Embedding", "Conv1D")
    channels = layer.in_channels // layer.groups if layer.in_channels else ins
    front = (channels * layer.groups, layer.group_out) if turned else (outs, channels)
    shape, flat = (*front, *(geometry.kernel or ())), not turned and weight.shape == (outs, ins)
    for array, wanted in ((None if flat else weight, shape), (bias, (outs,))):
        if array and array.shape != wanted:
            raise DimensionMismatchError(
                f"{array.label} is {dims(array.shape)}, but this {module.kind} has {dims(wanted)}."
            )
    values = (swapped(weight.load(), layer.groups) if turned else weight.load()).reshape(outs, ins)
    return np.column_stack([values, bias.load()]) if bias and layer.add_bias else values
