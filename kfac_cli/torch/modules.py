"""Which PyTorch modules can be recorded, and the attributes that describe each."""

from typing import Any

import torch

from kfac_cli.model.arrays import Shape
from kfac_cli.model.recording import CHANNELS_FIRST, KINDS, SPATIAL_AXES
from kfac_cli.samples.recorded import convolution_of
from kfac_cli.text import dims
from kfac_cli.torch.norms import standardised

NO_LOOKUP = "its output is not the rows that its input names, as a plain Embedding's is."


class Unrecordable(Exception):
    """A module must be left out. The message says why, and calls the module "it"."""


def own_parameters(module: Any) -> dict[str, Any]:
    """Return a module's parameters by name, without those of its children.

    Reading `module.weight` instead would run a parametrisation, which may change its state.
    """
    return dict(module.named_parameters(recurse=False))


def recorded_class(module: Any) -> Any:
    """Return the class that `module` is recorded as, such as Linear for a subclass, or None."""
    for ancestor in type(module).__mro__:
        name = ancestor.__name__
        # Hugging Face's is known by name, so that transformers need not be installed.
        if name == "Conv1D" and hasattr(module, "nf"):
            return ancestor
        if name in KINDS and ancestor is getattr(torch.nn, name, None):
            return ancestor
    return None


def has_own_forward(module: Any) -> bool:
    """Return whether `module` has replaced the forward of the class that it is recorded as."""
    return getattr(module.forward, "__func__", None) is not recorded_class(module).forward


def describe_call(module: Any, inputs: Any, output: Any) -> tuple[dict[str, Any], Any]:
    """Return the attributes and the input to save for a call. A norm layer's input is xhat."""
    if recorded_class(module):
        attributes = _describe(module, tuple(inputs.shape), tuple(output.shape))
        if attributes["module"] == "Embedding" and has_own_forward(module):
            _require_lookup(module, inputs, output)
        return attributes, inputs
    reading = standardised(module, inputs, output)
    if reading is None:
        raise Unrecordable("its output is not scale * xhat + shift, as a plain norm layer's is.")
    kind, xhat = reading
    if kind not in CHANNELS_FIRST:
        xhat = xhat.flatten(-module.weight.ndim)  # the scale may have several axes
    attributes = {"module": kind, "bias": getattr(module, "bias", None) is not None}
    if not isinstance(module, getattr(torch.nn, kind, torch.nn.Module)):
        attributes["precision"] = "float32"  # which Hugging Face's classes work in
    return attributes, xhat


def _describe(module: Any, inputs: Shape, outputs: Shape) -> dict[str, Any]:
    """Return the attributes to save for a module that made the shape `outputs` from `inputs`.

    Raise Unrecordable if a plain module of its type would not have.
    """
    kind = recorded_class(module).__name__
    attributes = {"module": kind, "bias": getattr(module, "bias", None) is not None}
    if kind in SPATIAL_AXES:
        attributes |= _convolution_attributes(module, kind, inputs, outputs)
        image = convolution_of(attributes, kind).over(SPATIAL_AXES[kind]).output_size(inputs[2:])
        takes_input = inputs[1] == module.in_channels
        expected = (inputs[0], module.out_channels, *image)
    elif kind == "Embedding":
        attributes |= _embedding_attributes(module)
        takes_input = True
        expected = (*inputs, module.embedding_dim)
    else:
        # Hugging Face's Conv1D has no in_features, and calls its outputs nf.
        takes_input = inputs[-1] == getattr(module, "in_features", inputs[-1])
        expected = (*inputs[:-1], module.nf if kind == "Conv1D" else module.out_features)
    if not takes_input or outputs != expected:
        raise Unrecordable(f"it makes {dims(outputs)} of {dims(inputs)}, as no plain {kind} would.")
    return attributes


def _convolution_attributes(
    module: Any, kind: str, inputs: Shape, outputs: Shape
) -> dict[str, Any]:
    """Return a convolution's geometry and groups."""
    axes = SPATIAL_AXES[kind]
    if len(inputs) != axes + 2:
        raise Unrecordable("its input has no axis of examples.")
    attributes = {
        "kernel": module.kernel_size,
        "stride": module.stride,
        "padding": (0,) * axes if module.padding == "valid" else module.padding,
        "dilation": module.dilation,
        "groups": module.groups,
        "padding_mode": module.padding_mode,
    }
    if module.transposed and len(outputs) == len(inputs):
        # A call may set the output padding, through output_size, so it is read off the output.
        unpadded = convolution_of(attributes, kind).over(axes).output_size(inputs[2:])
        output_padding = []
        for axis, length in enumerate(outputs[2:]):
            most = max(module.stride[axis], module.dilation[axis]) - 1  # that PyTorch allows
            output_padding.append(min(max(0, length - unpadded[axis]), most))
        attributes["output_padding"] = tuple(output_padding)
    return attributes


def _embedding_attributes(module: Any) -> dict[str, Any]:
    """Return an Embedding's number of ids, and its padding id or -1."""
    if module.scale_grad_by_freq:
        raise Unrecordable("with scale_grad_by_freq, its gradient is no sum over examples.")
    padding_idx = -1 if module.padding_idx is None else module.padding_idx
    return {"num_embeddings": module.num_embeddings, "padding_idx": padding_idx}


def _require_lookup(module: Any, ids: Any, output: Any) -> None:
    """Raise Unrecordable unless an Embedding's output is a multiple of the rows that `ids` name.

    The tables of positions of OPT and BART are called with a mask or tokens, and look up others.
    """
    weight = own_parameters(module).get("weight")
    if weight is None:
        return
    if ids.is_floating_point() or ids.min() < 0 or ids.max() >= len(weight):
        raise Unrecordable(NO_LOOKUP)
    rows = weight.detach()[ids.long()].float().flatten()
    values = output.detach().float().flatten()
    scale = ((rows * values).sum() / rows.square().sum()).nan_to_num()
    # Half of the digits, as for a norm layer.
    tolerance = max(torch.finfo(dtype).eps for dtype in (output.dtype, torch.float32)) ** 0.5
    if (values - scale * rows).norm() > tolerance * values.norm():
        raise Unrecordable(NO_LOOKUP)
