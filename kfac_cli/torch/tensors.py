"""Takes values out of PyTorch's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from kfac_cli.model.arrays import Array
from kfac_cli.torch.modules import Unrecordable


def first_tensor(node: Any) -> Any:
    """Return the first tensor in nested mappings, lists and tuples, or None if there is none."""
    if isinstance(node, Mapping):
        node = list(node.values())
    if not isinstance(node, list | tuple):
        return node if torch.is_tensor(node) else None
    for child in node:
        tensor = first_tensor(child)
        if tensor is not None:
            return tensor
    return None


def unsharded(tensor: Any) -> Any:
    """Return `tensor`, or a DTensor's local values. Raise Unrecordable if those are only a part."""
    if not hasattr(tensor, "placements"):
        return tensor
    # Gathering it is a collective call, which would hang unless every rank made it.
    local = tensor.detach().to_local()
    is_partial_sum = any(placement.is_partial() for placement in tensor.placements)
    if (is_partial_sum and tensor.device_mesh.size() > 1) or local.shape != tensor.shape:
        raise Unrecordable(
            "it is tensor-parallel, so this rank holds only a part of it. Record a copy of the "
            "model that is not parallelised."
        )
    return local


def host_copy(tensor: Any, scale: float = 1.0) -> Array:
    """Return `scale` times `tensor`, as a NumPy array that shares no memory with it.

    Floats get at least 32 bits, so that scaling them does not overflow.
    """
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    dtype = torch.float32 if is_narrow else tensor.dtype
    copy = unsharded(tensor).detach().to("cpu", dtype, copy=True)
    if scale != 1:
        copy.mul_(scale)
    return np.asarray(copy.numpy())
