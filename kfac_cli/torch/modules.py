"""Which PyTorch modules can be recorded, and the attributes that describe each."""

from typing import Any

import torch

from kfac_cli.model.arrays import Shape
from kfac_cli.model.recording import AXES, KINDS
from kfac_cli.samples.recorded import convolution
from kfac_cli.text import dims

GEOMETRY = "stride", "padding", "dilation", "groups", "padding_mode"


class Unrecordable(Exception):
    """Why a module is left out."""


def own(module: Any) -> dict[str, Any]:
    """Its own parameters. Reading `module.weight` would run a parametrisation, which has state."""
    return dict(module.named_parameters(recurse=False))


def base(module: Any) -> Any:
    """The class that it is recorded as, or None."""
    for kind in type(module).__mro__:
        # Known by name, so that transformers need not be installed.
        hugging_face = kind.__name__ == "Conv1D" and hasattr(module, "nf")
        if hugging_face or (kind.__name__ in KINDS and kind is getattr(torch.nn, kind.__name__, 0)):
            return kind
    return None


def has_own_forward(module: Any) -> bool:
    return getattr(module.forward, "__func__", None) is not base(module).forward


def describe(module: Any, inputs: Shape, outputs: Shape) -> dict[str, Any]:
    """The attributes of a module that made `outputs` from `inputs`."""
    kind = base(module).__name__
    facts: dict[str, Any] = {"module": kind, "bias": getattr(module, "bias", None) is not None}
    if kind in AXES:
        if len(inputs) != AXES[kind] + 2:
            raise Unrecordable("its input has no axis of examples.")
        facts |= {"kernel": module.kernel_size} | {key: getattr(module, key) for key in GEOMETRY}
        if facts["padding"] == "valid":
            facts["padding"] = (0,) * AXES[kind]
        sizes = convolution(facts, kind).over(AXES[kind]).output_size(inputs[2:])
        if module.transposed:
            # A call may set it, through output_size.
            extra = zip(outputs[2:], sizes, module.stride, module.dilation, strict=False)
            facts["output_padding"] = tuple(min(max(0, o - n), max(x) - 1) for o, n, *x in extra)
            sizes = tuple(map(sum, zip(sizes, facts["output_padding"], strict=False)))
        fits = inputs[1] == module.in_channels
        fits &= outputs == (inputs[0], module.out_channels, *sizes)
    elif kind == "Embedding":
        if module.scale_grad_by_freq:
            raise Unrecordable("with scale_grad_by_freq, its gradient is no sum over examples.")
        padding = -1 if module.padding_idx is None else module.padding_idx
        facts |= {"num_embeddings": module.num_embeddings, "padding_idx": padding}
        fits = outputs == (*inputs, module.embedding_dim)
    else:
        width = module.nf if kind == "Conv1D" else module.out_features
        fits = outputs == (*inputs[:-1], width)
        fits &= inputs[-1:] == (getattr(module, "in_features", inputs[-1]),)
    if not fits:
        raise Unrecordable(f"it makes {dims(outputs)} of {dims(inputs)}, as no plain {kind} would.")
    return facts
