"""Joins the recordings that several ranks made of one model."""

from collections.abc import Collection, Sequence
from typing import Any

from kfac_cli.errors import DimensionMismatchError, SourceError
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.recording import COMPILED, FISHER_GRADS, JOINT_KEY, PARALLEL, ROOT, Module
from kfac_cli.samples.stacking import Concatenated, Ones, Summed
from kfac_cli.text import dims, some

# Attributes that describe a batch and not the module, so that ranks may differ in them.
OF_THE_BATCH = "note", JOINT_KEY


def unwrapped_names(names: Collection[str]) -> dict[str, str]:
    """Return each of one recording's `names` without what DDP and torch.compile added to it."""
    parts = {name: [part for part in name.split(".") if part != COMPILED] for name in names}
    # A model may have a child of that name, but DDP's is in front of every module.
    while parts and all(path[:1] == [PARALLEL] for path in parts.values()):
        parts = {name: path[1:] for name, path in parts.items()}
    return {name: ".".join(path) or ROOT for name, path in parts.items()}


def joined(ranks: Sequence[Module]) -> Module:
    """Return one module with the examples of all `ranks`. Raise unless they are of one layer.

    Shorter examples are padded and masked, and autograd's gradients are added up.
    """
    first = ranks[0]
    if len(ranks) == 1:
        return first
    for other in ranks[1:]:
        _require_same_layer(first, other)
    arrays: dict[str, LazyArray] = {}
    for name in first.arrays:
        parts = [rank.arrays[name] for rank in ranks if name in rank.arrays]
        if name in ("input", "grad_output", FISHER_GRADS):
            arrays[name] = Concatenated(parts)
        elif name != "mask" and [part.shape for part in parts] == [parts[0].shape] * len(ranks):
            arrays[name] = Summed(parts)
    differ_in_length = any(_grid(rank)[1:] != _grid(first)[1:] for rank in ranks)
    if differ_in_length or any("mask" in rank.arrays for rank in ranks):
        arrays["mask"] = Concatenated([_mask(rank) for rank in ranks])

    attributes = dict(first.attributes)
    notes = [str(rank.attributes["note"]) for rank in ranks if "note" in rank.attributes]
    attributes["note"] = " ".join(dict.fromkeys(notes))
    attributes[JOINT_KEY] = any(rank.has_joint_positions for rank in ranks)
    return Module(first.name, arrays, attributes)


def _require_same_layer(first: Module, other: Module) -> None:
    """Raise unless two ranks' modules differ only in their examples."""
    ours = _settings(first)
    theirs = _settings(other)
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if differing:
        raise SourceError(f"the recordings differ in its {some(differing)}.")
    # The join fills the smaller inputs with zeros, which any other padding would then copy.
    pads_with_zeros = ours.get("padding_mode", "zeros") == "zeros"
    if not pads_with_zeros and first.inputs.shape[1:] != other.inputs.shape[1:]:
        raise DimensionMismatchError("its inputs differ in size, and it does not pad with zeros.")


def _settings(module: Module) -> dict[str, Any]:
    """Return all that ranks must agree in."""
    settings = {key: value for key, value in module.attributes.items() if key not in OF_THE_BATCH}
    settings["number of axes"] = module.grads.ndim
    settings["widths"] = [array.shape[module.channel_axis] for array in module.floats]
    settings[FISHER_GRADS] = FISHER_GRADS in module.arrays
    return settings


def _grid(module: Module) -> Shape:
    """Return the shape [N, *positions] of a module's samples."""
    lengths = list(module.grads.shape)
    del lengths[module.channel_axis]
    return tuple(lengths)


def _mask(module: Module) -> LazyArray:
    """Return a module's mask, in the shape of its samples."""
    mask = module.arrays.get("mask", Ones(_grid(module)))
    if mask.shape != _grid(module):
        raise DimensionMismatchError(
            f"{mask.label} is {dims(mask.shape)}, and must be {dims(_grid(module))} to be joined."
        )
    return mask
