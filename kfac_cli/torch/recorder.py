"""The hooks that follow a model's passes, and hand what they see to the file.

A forward hook copies a module's input and hooks its output. When the output's gradient comes, the
two are written together. Hooks on the weight and the bias save autograd's own gradient, which
`factors` later compares with the sum over the samples.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.module_tracker import ModuleTracker

from kfac_cli.errors import InvalidParameterError, NothingFoundError, OutputError
from kfac_cli.model.arrays import Array, Shape
from kfac_cli.model.recording import SPATIAL_AXES
from kfac_cli.numerics.precision import HALF
from kfac_cli.samples.factors import require_grad_scale
from kfac_cli.text import some
from kfac_cli.torch.axes import Arranged, Pass, arrange
from kfac_cli.torch.choosing import ChosenModule
from kfac_cli.torch.hooks import attach
from kfac_cli.torch.modules import (
    Unrecordable,
    describe,
    has_own_forward,
    own_parameters,
    recorded_class,
)
from kfac_cli.torch.recording_file import RecordingFile
from kfac_cli.torch.tensors import first_tensor, host_copy, unsharded

CALL_NEXT = "Call recording.next(grad_scale=..., mask=...) before it."


@dataclass(eq=False)
class Watched:
    """A module that has hooks, and what they have seen of it so far."""

    name: str
    module: Any
    sequence_first: bool
    tied: list[str]  # the other modules that have its weight or its bias
    ran: bool = False
    example_shape: Shape = ()  # of one example's input
    attributes: dict[str, Any] = field(default_factory=dict)  # empty until a batch is written
    notes: list[str] = field(default_factory=list)
    sample_passes: set[Pass] = field(default_factory=set)  # those whose samples were written
    # For each parameter that has a hook, the passes whose gradient was added to the file.
    gradient_passes: dict[str, set[Pass]] = field(default_factory=dict)

    def has_whole_gradient(self, parameter: str) -> bool:
        """Return whether the gradient of `parameter` is of the same passes as the samples."""
        return self.gradient_passes.get(parameter) == self.sample_passes

    def note(self) -> str:
        """Return all that a reader of its factors should know, or "" if there is nothing."""
        notes = list(dict.fromkeys(self.notes))
        if self.tied:
            notes.append(f"it is tied to {some(self.tied, 3)}. Its factors are of this use alone.")
        elif "weight" not in own_parameters(self.module):
            notes.append("its weight is computed. Its factors are of the result, not of its parts.")
        if not self.has_whole_gradient("weight") and has_own_forward(self.module):
            notes.append(
                "it has a forward of its own, which may be no plain layer's. The recording cannot "
                "be held against autograd's gradient."
            )
        # The first follows the module's name and a colon. The others start sentences.
        sentences = [note[0].upper() + note[1:] for note in notes[1:]]
        return " ".join(notes[:1] + sentences)


@dataclass
class Call:
    """One call of a module, which waits for the gradient of its output."""

    batch: Pass
    attributes: dict[str, Any]
    inputs: Array | None  # None once they are written, so that their memory is freed


class Recorder:
    """A recording in progress, as `record` yields it. Call `next` before each further batch.

    Once the block has ended, `skipped` says by name why each module was left out, and `notes`
    what to know of those that were recorded.
    """

    def __init__(self, model: Any, file: RecordingFile, chosen: Sequence[ChosenModule]) -> None:
        self.skipped: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self._model = model
        self._file = file
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._handles: list[Any] = []
        self._pass = Pass(1.0, None)
        self._last_pass = Pass(1.0, None)  # the latest in which a gradient came
        self._closed = False
        self._tracker = ModuleTracker()
        self._failure: OutputError | None = None
        self._layers: list[Watched] = []
        for name, module, sequence_first, tied in chosen:
            if recorded_class(module):
                self._layers.append(Watched(name, module, sequence_first, tied))
            else:
                self.skipped[name] = f"{type(module).__name__} is not a type that kfac records."

    def next(self, *, grad_scale: float, mask: Any = None) -> None:
        """Give the `grad_scale` and the `mask` of the batch that follows, as for `record`."""
        if self._closed:
            raise InvalidParameterError("the recording has ended. Call next inside the with block.")
        self._raise_failure()
        grad_scale = float(grad_scale)
        require_grad_scale(grad_scale)
        if mask is not None:
            mask = host_copy(torch.as_tensor(mask))
            if mask.ndim == 0 or not np.isin(mask, (0, 1)).all():
                raise InvalidParameterError(
                    "mask must be [N, T], with 1 for a real position and 0 for padding."
                )
        self._pass = Pass(grad_scale, mask)

    def attach(self) -> None:
        """Put the hooks on the model."""
        for module in self._model.modules():
            if module is self._model or _takes_sequence_first(module):
                attach(module.register_forward_pre_hook, self._before_forward, self._handles)
        for layer in self._layers:
            # First, so that it sees the output before another hook changes it.
            register = partial(layer.module.register_forward_hook, prepend=True)
            attach(register, partial(self._after_forward, layer), self._handles)

    def close(self) -> None:
        """Remove every hook. It is safe to call this twice."""
        self._closed = True
        while self._handles:
            self._handles.pop().remove()

    def finish(self) -> None:
        """Remove the hooks and complete the file. Raise if no gradient ever came."""
        self.close()
        self._raise_failure()
        for layer in self._layers:
            if layer.name not in self.skipped and not layer.sample_passes:
                self.skipped[layer.name] = _why_unseen(layer)
            if layer.name in self.skipped:
                self._file.remove(layer.name)
            else:
                self._complete(layer)
        if all(layer.name in self.skipped for layer in self._layers) and not self._last_pass.seen:
            message = "nothing was recorded. Run the model and backward inside the with block."
            for name, reason in list(self.skipped.items())[-3:]:
                message += f" {name}: {reason}"
            raise NothingFoundError(message)
        self._file.finish(self.skipped)

    def _complete(self, layer: Watched) -> None:
        """Write a module's attributes, and drop any gradient that its samples cannot add up to."""
        for parameter in ("weight", "bias"):
            if not (layer.has_whole_gradient("weight") and layer.has_whole_gradient(parameter)):
                self._file.remove(f"{layer.name}/{parameter}_grad")
        if note := layer.note():
            self.notes[layer.name] = note
            layer.attributes["note"] = note
        self._file.finish_module(layer.name, layer.attributes)

    def _raise_failure(self) -> None:
        """Raise the disk's failure, if a hook met one."""
        if self._failure:
            raise self._failure

    @contextmanager
    def _guarded(self, layer: Watched) -> Iterator[None]:
        """Keep whatever goes wrong in recording `layer` from breaking the model's own pass."""
        try:
            yield
        except Unrecordable as reason:
            self.skipped[layer.name] = str(reason)
        except OutputError as error:
            # Raised inside backward, it would leave the model with half of its gradients.
            self._failure = self._failure or error
        except Exception as error:
            first_line, _, _ = str(error).partition("\n")
            self.skipped[layer.name] = f"its values could not be taken ({first_line})."

    def _is_over_for(self, layer: Watched) -> bool:
        """Return whether nothing more of `layer` is to be recorded."""
        return self._closed or self._failure is not None or layer.name in self.skipped

    def _forward_pass(self) -> Pass:
        """Return the pass that a forward call belongs to.

        A forward after a backward begins a new pass, unless it runs inside that backward, as it
        does under gradient checkpointing.
        """
        if self._pass.seen and not self._tracker.is_bw:
            self._pass = Pass(self._pass.grad_scale, self._pass.mask, announced=False)
        return self._pass

    def _before_forward(self, module: Any, args: Any, kwargs: Any) -> None:
        """Note what the input of the model, or of a sequence-first module, tells of N and T."""
        batch = self._forward_pass()
        inputs = first_tensor([args, kwargs])
        if inputs is None or inputs.is_nested:
            return
        if module is self._model and torch.is_grad_enabled():
            batch.input_shape = tuple(inputs.shape)
        if _takes_sequence_first(module) and inputs.ndim == 3:
            batch.sequence_first_examples = inputs.shape[1]

    def _after_forward(
        self, layer: Watched, module: Any, args: Any, kwargs: Any, output: Any
    ) -> Any:
        """Watch one call of a module. Return the output to use, or None to keep its own."""
        batch = self._forward_pass()
        layer.ran = True
        if not self._is_over_for(layer):
            with self._guarded(layer):
                return self._watch(layer, batch, module, first_tensor([args, kwargs]), output)
        return None

    def _watch(self, layer: Watched, batch: Pass, module: Any, inputs: Any, output: Any) -> Any:
        """Copy `inputs`, and hook the gradient of `output`. Return what replaces that, if any."""
        if inputs is None or not torch.is_tensor(output) or inputs.is_nested or output.is_complex():
            raise Unrecordable("its input or its output is no dense tensor of real numbers.")
        if not output.requires_grad or not output.numel():
            return None
        for tensor in (inputs, output, *own_parameters(module).values()):
            unsharded(tensor)  # raises if this rank has only a part
        attributes = describe(module, tuple(inputs.shape), tuple(output.shape))
        precision = str(output.dtype).removeprefix("torch.")
        if precision in HALF:
            attributes["precision"] = precision
        call = Call(batch, attributes, host_copy(inputs))

        if not batch.input_shape:
            batch.input_shape = tuple(inputs.shape)  # the user called a part of the model
        if attributes["module"] not in SPATIAL_AXES and output.shape[:-1] == batch.input_shape[:2]:
            batch.is_sequence = True

        self._hook_parameters(layer, module)
        self._handles.append(output.register_hook(partial(self._on_output_gradient, layer, call)))
        # A change in place to a view, as a Linear's output may be, would bypass the hook.
        return output.clone()

    def _hook_parameters(self, layer: Watched, module: Any) -> None:
        """Hook the gradients of the weight and the bias, if that is still to be done."""
        if layer.tied:
            return  # a tied weight's gradient is of all its uses
        for name, parameter in own_parameters(module).items():
            is_wanted = name in ("weight", "bias") and parameter.requires_grad
            if is_wanted and name not in layer.gradient_passes:
                layer.gradient_passes[name] = set()
                hook = partial(self._on_parameter_gradient, layer, name)
                self._handles.append(parameter.register_hook(hook))

    def _on_output_gradient(self, layer: Watched, call: Call, grad: Any) -> None:
        """Write a call's samples, now that the gradient of its output has come."""
        with self._lock:
            if grad is None or self._is_over_for(layer):
                return
            batch = call.batch
            if not batch.announced and not batch.seen:
                _require_same_settings(batch, self._last_pass)
            with self._guarded(layer):
                self._write(layer, call, grad)
            batch.seen.add(layer.name)
            self._last_pass = batch

    def _write(self, layer: Watched, call: Call, grad: Any) -> None:
        """Append a call's inputs and scaled gradients. Raise Unrecordable if they do not pair."""
        batch = call.batch
        if call.inputs is None:
            raise Unrecordable("backward ran twice through one forward pass.")
        if layer.name in batch.seen:
            raise Unrecordable("it ran more than once in one pass.")
        if batch is not self._pass:
            raise Unrecordable("its gradient came after the next batch had begun.")
        inputs = call.inputs
        call.inputs = None
        grads = host_copy(grad, batch.grad_scale)
        arranged = arrange(call.attributes["module"], inputs, grads, batch, layer.sequence_first)
        if layer.sample_passes:
            self._require_like_earlier(layer, call, arranged)
        self._file.append(layer.name, arranged.inputs, arranged.grads, arranged.positions)
        layer.attributes = call.attributes
        layer.example_shape = arranged.inputs.shape[1:]
        layer.notes += arranged.notes
        layer.sample_passes.add(batch)

    def _require_like_earlier(self, layer: Watched, call: Call, arranged: Arranged) -> None:
        """Raise Unrecordable unless a batch can share its arrays with the module's earlier ones."""
        earlier = self._file.batches[layer.name][-1]
        if call.attributes != layer.attributes or len(earlier.grid) != len(arranged.positions.grid):
            raise Unrecordable("its type, geometry or number of axes differs between passes.")
        # The file fills the smaller inputs with zeros, which any other padding would then copy.
        pads_with_zeros = call.attributes.get("padding_mode", "zeros") == "zeros"
        if not pads_with_zeros and layer.example_shape != arranged.inputs.shape[1:]:
            raise Unrecordable("its inputs differ in size, and it does not pad with zeros.")

    def _on_parameter_gradient(self, layer: Watched, parameter: str, grad: Any) -> None:
        """Add one pass's gradient of the weight or the bias to the sum in the file."""
        with self._lock, self._guarded(layer):
            if grad is not None and not self._is_over_for(layer):
                values = host_copy(unsharded(grad).to_dense(), self._pass.grad_scale)
                self._file.add(layer.name, f"{parameter}_grad", values)
                layer.gradient_passes[parameter].add(self._pass)


def _takes_sequence_first(module: Any) -> bool:
    return getattr(module, "batch_first", None) is False


def _why_unseen(layer: Watched) -> str:
    """Return why no sample of a watched module was written."""
    if layer.ran:
        return "no gradient reached its output."
    return "its hooks never ran: it is unused, or its weight is used without a call."


def _require_same_settings(batch: Pass, last: Pass) -> None:
    """Raise unless a pass that `next` did not announce can take the settings of the last one."""
    if batch.mask is not None:
        raise InvalidParameterError(f"a further pass needs a mask of its own. {CALL_NEXT}")
    if batch.examples != last.examples:
        raise InvalidParameterError(
            f"this pass has {batch.examples} examples and the last had {last.examples}, so "
            f"grad_scale may differ. {CALL_NEXT}"
        )
