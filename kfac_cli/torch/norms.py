"""Recognises norm layers, y = scale * xhat + shift, and works out xhat from their input."""

from typing import Any

import torch
from torch.nn import functional

from kfac_cli.model.recording import NORMS

# Where RMSNorm classes keep their eps. Hugging Face's are copied from model to model.
EPS_NAMES = "variance_epsilon", "eps", "epsilon"


def norm_kind(module: Any) -> str | None:
    """Return which of NORMS `module` is, or None if it is none or has no scale."""
    if "weight" not in dict(module.named_parameters(recurse=False)):
        return None
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        return "BatchNorm"
    for kind in NORMS[1:]:
        if isinstance(module, getattr(torch.nn, kind)):
            return kind
    # Hugging Face's are known by name. T5's RMSNorm is called a LayerNorm, and Cohere's LayerNorm
    # is one, so `standardised` tells those apart by their output.
    has_eps = any(hasattr(module, name) for name in EPS_NAMES)
    if has_eps and type(module).__name__.endswith(("RMSNorm", "LayerNorm")):
        return "RMSNorm"
    return None


def standardised(module: Any, inputs: Any, output: Any) -> tuple[str, Any] | None:
    """Return the layer's kind with its xhat, or None if it does not make `output` as one would."""
    kind = norm_kind(module)
    if kind is None or inputs.shape != output.shape:
        return None
    values = inputs.detach().to(torch.promote_types(inputs.dtype, torch.float32))
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        for reading in (kind, "LayerNorm") if kind == "RMSNorm" else (kind,):
            xhat = _xhat(reading, module, values, inputs.dtype)
            if _explains(reading, module, xhat, output, inputs.dtype):
                return reading, xhat
    return None


def _xhat(kind: str, module: Any, values: Any, input_type: Any) -> Any:
    """Return `values` as a layer of this `kind` standardises them."""
    eps = next(getattr(module, name) for name in EPS_NAMES if hasattr(module, name))
    if eps is None:
        eps = torch.finfo(input_type).eps  # the default of PyTorch's RMSNorm
    if kind == "GroupNorm":
        return functional.group_norm(values, module.num_groups, eps=eps)
    if kind == "LayerNorm":
        return functional.layer_norm(values, module.weight.shape, eps=eps)
    if kind == "RMSNorm":
        return functional.rms_norm(values, module.weight.shape, eps=eps)
    if couples_examples(module):
        return functional.batch_norm(values, None, None, training=True, eps=eps)
    mean = module.running_mean.to(values)
    var = module.running_var.to(values)
    return functional.batch_norm(values, mean, var, eps=eps)


def couples_examples(module: Any) -> bool:
    """Return whether `module` is a BatchNorm that uses the batch's own mean and variance."""
    is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and (module.training or module.running_mean is None)


def _explains(kind: str, module: Any, xhat: Any, output: Any, input_type: Any) -> bool:
    """Return whether `output` is scale * xhat + shift, to half the digits of the coarsest type."""
    shape = module.weight.shape
    if kind in ("BatchNorm", "GroupNorm"):
        shape = (-1, *[1] * (xhat.ndim - 2))
    bias = getattr(module, "bias", None)
    shift = 0 if bias is None else bias.reshape(shape)
    # Many classes work in float32, whatever they are given.
    types = input_type, output.dtype, torch.float32
    tolerance = max(torch.finfo(dtype).eps for dtype in types) ** 0.5
    weight = module.weight.reshape(shape)
    for scale in weight, 1 + weight:  # Gemma stores the scale less 1
        error = (scale * xhat + shift - output).nan_to_num().norm()
        if error <= tolerance * output.to(xhat).nan_to_num().norm():
            return True
    return False
