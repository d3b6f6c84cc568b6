"""Chooses each module's mask: the user's, or else one that the model was called with."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from kfac_cli.errors import InvalidParameterError, NothingFoundError
from kfac_cli.globs import Names, selects, unmatched
from kfac_cli.model.arrays import Array
from kfac_cli.text import nearest
from kfac_cli.torch.hooks import attach
from kfac_cli.torch.losses import IGNORED
from kfac_cli.torch.tensors import first_tensor, host_copy

# A mask for each glob on module names. None is no padding.
GivenMasks = dict[str, Array | None]
NO_DECODER_MASK = "there is no decoder_attention_mask, so all its positions count."


class Choice(NamedTuple):
    """A module's mask, and what was assumed in choosing it."""

    mask: Array | None
    note: str | None = None
    is_guess: bool = False  # for a decoder that was given no mask. The targets may tell more.


@dataclass
class Padding:
    """What one forward pass has shown of its padding. Modules go by their names."""

    attention: Choice = field(default_factory=lambda: Choice(None))
    decoder: Choice = field(default_factory=lambda: Choice(None, is_guess=True))
    # The encoder's output. It is held while the pass runs, so that its address stays its own.
    memory: list[Any] = field(default_factory=list)
    reads_memory: set[str] = field(default_factory=set)  # those whose only input is that output
    after_encoder: set[str] = field(default_factory=set)  # those that ran once it was there


class Masks:
    """Follows a model's forward passes. `padding` is that of the latest."""

    def __init__(self, model: Any, names: Mapping[Any, str]) -> None:
        """`names` has the name of each of the model's modules."""
        self.padding = Padding()
        self._running: Any = None  # the module whose arguments were read, until it returns
        self._names = names
        self._holder = _mask_taker(model)
        self._encoder, self._decoder = _encoder_and_decoder(model)
        self._in_encoder = self._names_in(self._encoder)
        self._in_decoder = self._names_in(self._decoder)

    def given(self, mask: Any) -> GivenMasks:
        """Return the user's `mask` by glob. Raise if it cannot be right for this model."""
        if mask is None:
            return {}
        if not isinstance(mask, Mapping):
            if self._encoder is not None:
                raise InvalidParameterError(
                    "this model has an encoder and a decoder, whose padding differs, so one mask "
                    f'cannot serve both. Map globs to masks: mask={{"*": decoder_mask, '
                    f'"{self._names[self._encoder]}.*": encoder_mask}}.'
                )
            mask = {"*": mask}
        names = list(self._names.values())
        for glob in unmatched(mask, [Names([name]) for name in names]):
            raise NothingFoundError(f"no module matches the mask's {glob!r}.{nearest(glob, names)}")
        return {glob: _checked(values) for glob, values in mask.items()}

    def attach(self, handles: list[Any]) -> None:
        """Put the hooks on the model, and add what removes them to `handles`."""
        # Hugging Face's models have a body without the head, which may be called by itself.
        body = getattr(self._holder, "base_model", self._holder)
        for module in {self._holder, body} & self._names.keys():
            attach(module.register_forward_pre_hook, self._read_arguments, handles)
            attach(partial(module.register_forward_hook, always_call=True), self._leave, handles)
        if self._encoder is None:
            return
        attach(self._encoder.register_forward_hook, self._after_encoder, handles)
        attach(self._decoder.register_forward_pre_hook, self._before_decoder, handles)
        for module, name in self._names.items():
            if name not in self._in_encoder and module is not self._decoder:
                attach(module.register_forward_pre_hook, partial(self._before, name), handles)

    def choose(self, name: str, given: GivenMasks, padding: Padding) -> Choice:
        """Return the mask of the module `name`, in a forward pass that showed `padding`."""
        glob = _last_match(given, name)
        if name in padding.reads_memory:
            # A glob that also covers the rest of the decoder is not meant for its keys and values.
            others = self._in_decoder - padding.reads_memory
            if glob is None or any(selects(glob, Names([other])) for other in others):
                return self._of_encoder(given, padding)
        if glob is not None:
            return Choice(given[glob])
        if self._encoder is None or name in self._in_encoder:
            return padding.attention
        if name in self._in_decoder or name in padding.after_encoder:
            return padding.decoder
        if padding.attention.mask is None:
            return padding.attention
        note = "it is outside the encoder and ran before it, so it took the encoder's mask."
        return Choice(padding.attention.mask, note)

    def _of_encoder(self, given: GivenMasks, padding: Padding) -> Choice:
        """Return the mask of the encoder's output: that of its last module which has one."""
        for name in reversed(list(self._names.values())):
            glob = _last_match(given, name) if name in self._in_encoder else None
            if glob is not None:
                return Choice(given[glob])
        return padding.attention

    def _names_in(self, part: Any) -> set[str]:
        return set() if part is None else {self._names[module] for module in part.modules()}

    def _read_arguments(self, module: Any, args: Any, kwargs: Any) -> None:
        """Begin a forward pass, with the masks among the arguments of its outermost call."""
        if self._running is not None:
            return
        self._running = module
        arguments = dict(zip(_positional_names(module), args, strict=False)) | kwargs
        attention = _as_mask(arguments, "attention_mask")
        decoder = _as_mask(arguments, "decoder_attention_mask")
        if arguments.get("decoder_attention_mask") is None:
            takes_one = "decoder_attention_mask" in _parameters(module)
            may_be_padded = takes_one or attention.mask is not None
            decoder = _decoder_mask_from(arguments.get("labels"), may_be_padded)
        self.padding.memory.clear()
        self.padding = Padding(attention, decoder)

    def _leave(self, module: Any, *_: Any) -> None:
        if module is self._running:
            self._running = None

    def _after_encoder(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        self._remember(first_tensor(output))

    def _before_decoder(self, module: Any, args: Any, kwargs: Any) -> None:
        # Hugging Face's models may project the encoder's output, or be handed an earlier one.
        self._remember(kwargs.get("encoder_hidden_states"))

    def _remember(self, memory: Any) -> None:
        if _address(memory):
            self.padding.memory.append(memory.detach())

    def _before(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        """Note whether a module outside the encoder works on the encoder's output alone."""
        if not self.padding.memory:
            return
        self.padding.after_encoder.add(name)
        tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        addresses = [_address(memory) for memory in self.padding.memory]
        if len(tensors) == 1 and _address(tensors[0]) in addresses:
            self.padding.reads_memory |= self._names_in(module)  # with a LoRA's two halves


def _checked(mask: Any) -> Array | None:
    """Return the user's mask as an array. Raise unless it holds zeros and ones."""
    if mask is None:
        return None
    values = host_copy(torch.as_tensor(mask))
    if values.ndim == 0 or not np.isin(values, (0, 1)).all():
        raise InvalidParameterError(
            "mask must be [N, T], with 1 for a real position and 0 for padding."
        )
    return values


def _last_match(given: GivenMasks, name: str) -> str | None:
    return next((glob for glob in reversed(given) if selects(glob, Names([name]))), None)


def _as_mask(arguments: Mapping[str, Any], keyword: str) -> Choice:
    """Return the model's argument `keyword` as a mask, or a note if it has another form."""
    argument = arguments.get(keyword)
    if argument is None:
        return Choice(None)
    if torch.is_tensor(argument) and argument.ndim == 2:
        values = host_copy(argument)
        if np.isin(values, (0, 1)).all() and values.any():
            return Choice(values)
    return Choice(None, f"the {keyword} is not [N, T] of zeros and ones, so all positions count.")


def _decoder_mask_from(labels: Any, may_be_padded: bool) -> Choice:
    """Return the mask of a decoder that was given none: what follows the last label is padding."""
    if torch.is_tensor(labels) and labels.ndim == 2:
        return Choice(up_to_last(host_copy(labels) != IGNORED), is_guess=True)
    return Choice(None, NO_DECODER_MASK if may_be_padded else None, is_guess=True)


def up_to_last(marked: Array) -> Array:
    """Return the mask [N, T] that keeps each row of `marked` [N, T] up to its last True."""
    return np.logical_or.accumulate(marked[:, ::-1], axis=1)[:, ::-1]


def _address(tensor: Any) -> int | None:
    """Return where a dense tensor's values lie. Its views have the same address."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense else None


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):  # a scripted module has no signature
        return {}


def _positional_names(module: Any) -> list[str]:
    parameters = _parameters(module).values()
    return [one.name for one in parameters if one.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _mask_taker(model: Any) -> Any:
    """Return the module whose arguments hold the masks: the model, or the one that it wraps."""
    level = [model]
    while level:
        takers = [module for module in level if "attention_mask" in _parameters(module)]
        if takers:
            # Each of several, such as two towers, may have a mask that is not the other's.
            return takers[0] if len(takers) == 1 else model
        level = [child for module in level for child in module.children()]
    return model


def _encoder_and_decoder(model: Any) -> tuple[Any, Any]:
    """Return the outermost two siblings that are called encoder and decoder, or None twice."""
    for module in model.modules():
        children = dict(module.named_children())
        if "encoder" in children and "decoder" in children:
            return children["encoder"], children["decoder"]
    return None, None
