"""Tests a recorded module: sum(g a^T) over its samples must be autograd's gradient."""

import math
from typing import NamedTuple

import numpy as np

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError
from kfac_cli.model.arrays import Floats, LazyArray, Shape
from kfac_cli.model.recording import NORMS, Module
from kfac_cli.numerics.algebra import swapped
from kfac_cli.numerics.norms import frobenius, ratio
from kfac_cli.numerics.precision import RTOL, coarsest, float_type
from kfac_cli.samples.embedding import EmbeddingSamples
from kfac_cli.samples.recorded import samples_of
from kfac_cli.samples.statistics import LayerSamples, Runner
from kfac_cli.text import dims


class Audit(NamedTuple):
    """The gradient that the samples add up to, against autograd's."""

    error: float | None = None  # |rebuilt - autograd| / |autograd|
    passed: bool = True
    scale: float | None = None  # rebuilt / autograd, if one factor is all that is wrong
    unchecked: str = ""  # why the two could not be compared


@np.errstate(all="ignore")
def audit(module: Module, run: Runner) -> Audit:
    """Rebuild a module's weight gradient from its samples, and compare it with autograd's.

    Padding counts here, as it does for autograd.
    """
    if "weight_grad" not in module.arrays:
        return Audit(unchecked="there is no weight_grad")
    layer = samples_of(module, masked=False)
    expected = _autograd_gradient(module, layer)
    if not np.isfinite(expected).all():
        return Audit(unchecked="weight_grad or bias_grad holds NaN or Inf")
    try:
        (by_group,) = run(layer.cross_tasks()).terms
    except InvalidParameterError:
        if "mask" not in module.arrays:
            raise
        return Audit(unchecked="its padding holds values that cannot be used")
    # The bias's column is dropped where there is no bias_grad to compare it with.
    outs, columns = expected.shape
    rebuilt = by_group.reshape(outs, -1)[:, :columns]

    rtol = _tolerance(module)
    norm = frobenius(expected)
    distance = frobenius(rebuilt - expected)
    error = ratio(distance, norm)
    # Terms that cancel, as a bias's do before a batch norm, leave their rounding behind.
    if distance <= rtol * norm or distance <= rtol * _uncancelled_norm(layer, run):
        return Audit(error)
    scale = ratio(float(np.vdot(rebuilt, expected)), norm * norm)
    if scale and frobenius(rebuilt / scale - expected) <= rtol * norm:
        return Audit(error, passed=False, scale=scale)
    return Audit(error, passed=False)


def _tolerance(module: Module) -> float:
    """Return the relative error that the coarsest type in the module's work can explain."""
    types = [array.dtype for array in module.arrays.values()]
    types.append(module.attributes.get("precision", ""))
    precision = float_type(coarsest(types))
    # On a GPU, products of float32 are often taken with the ten bits of float16.
    return RTOL["float16" if precision == "float32" else precision]


def _uncancelled_norm(layer: LayerSamples, run: Runner) -> float:
    """Return the norm that sum(g a^T) would have if its terms were unrelated.

    That is sqrt(sum |a|^2 * sum |g|^2 / samples), with a the input of an average group.
    """
    a, g = run(layer.factor_tasks()).terms
    if isinstance(layer, EmbeddingSamples):
        input_squares = a.sum()
    else:
        input_squares = np.einsum("kii->", a) / layer.groups
    return math.sqrt(input_squares * np.einsum("kii->", g) / layer.samples)


def _autograd_gradient(module: Module, layer: LayerSamples) -> Floats:
    """Return the recorded gradient as [out, in], with a last column for the bias if it has one."""
    weight = module.arrays["weight_grad"]
    bias = module.arrays.get("bias_grad")
    outs = layer.groups * layer.group_out
    ins = layer.group_in - 1 if layer.add_bias else layer.group_in
    if module.kind in NORMS:
        parts = [weight] if bias is None else [weight, bias]
        for part in parts:
            _require_shape(part, (outs,), module)
        return np.column_stack([part.load() for part in parts])
    if layer.add_bias and bias is None and weight.shape == (outs, ins + 1):
        return weight.load()  # the bias's column is in it already

    geometry = layer.batches[0].geometry
    kernel = geometry.kernel or ()
    group_channels = layer.in_channels // layer.groups if layer.in_channels else ins
    inputs_first = geometry.transposed or module.kind in ("Embedding", "Conv1D")
    if inputs_first:
        _require_shape(weight, (group_channels * layer.groups, layer.group_out, *kernel), module)
    elif weight.shape != (outs, ins):
        _require_shape(weight, (outs, group_channels, *kernel), module)
    if bias is not None:
        _require_shape(bias, (outs,), module)

    gradient = weight.load()
    if inputs_first:
        gradient = swapped(gradient, layer.groups)
    gradient = gradient.reshape(outs, ins)
    if bias is not None and layer.add_bias:
        return np.column_stack([gradient, bias.load()])
    return gradient


def _require_shape(array: LazyArray, shape: Shape, module: Module) -> None:
    if array.shape != shape:
        raise DimensionMismatchError(
            f"{array.label} is {dims(array.shape)}, but this {module.kind} has {dims(shape)}."
        )
