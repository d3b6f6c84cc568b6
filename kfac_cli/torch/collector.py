"""Hands each call's samples to the file, and keeps what is to be said of the modules."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kfac_cli.errors import OutputError
from kfac_cli.model.arrays import Array
from kfac_cli.model.recording import (
    CHANNELS_FIRST,
    FISHER_KEY,
    JOINT_KEY,
)
from kfac_cli.torch.axes import Arrangement, Order, Pass, arrange, layout_by_shape
from kfac_cli.torch.graph import Call
from kfac_cli.torch.modules import Unrecordable
from kfac_cli.torch.norms import norm_kind
from kfac_cli.torch.padding import Choice, Masks
from kfac_cli.torch.probing import Evidence
from kfac_cli.torch.recording_file import RecordingFile
from kfac_cli.torch.tensors import host_copy, unsharded
from kfac_cli.torch.watched import Watched


class Collector:
    """What has been written so far. `skipped` and `notes` are by the module's name."""

    def __init__(self, file: RecordingFile, masks: Masks) -> None:
        self.skipped: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self.fisher: str | None = None  # None until a gradient has come
        self.closed = False
        self.lock = threading.RLock()  # autograd has a thread for each device
        self._file = file
        self._masks = masks
        self._failure: OutputError | None = None

    def is_over_for(self, layer: Watched) -> bool:
        """Return whether nothing more of `layer` is to be recorded."""
        return self.closed or self._failure is not None or layer.name in self.skipped

    def raise_failure(self) -> None:
        """Raise the disk's failure, if a hook met one."""
        if self._failure:
            raise self._failure

    @contextmanager
    def guarded(self, layer: Watched) -> Iterator[None]:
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

    def mask_of(self, call: Call) -> Choice:
        """Return the mask that the user, or else the model's arguments, give to a call."""
        return self._masks.choose(call.layer.name, call.batch.masks, call.padding)

    def write(self, call: Call, grad: Any, evidence: Evidence, choice: Choice) -> Arrangement:
        """Append a call's inputs and scaled gradients. Raise Unrecordable if they do not pair."""
        layer = call.layer
        batch = call.batch
        if call.inputs is None:
            raise Unrecordable("backward ran twice through one forward pass.")
        if layer.name in batch.seen:
            raise Unrecordable("it ran more than once in one pass.")
        inputs = call.inputs
        call.inputs = None
        arrangement = self._arrange(call, inputs, evidence, choice)
        inputs = arrangement.apply(inputs)
        if layer.sample_passes:
            self._require_like_earlier(call, inputs, arrangement)
        grads = arrangement.apply(_samples_of(call, grad))
        self._file.append(layer.name, inputs, grads, arrangement.positions)
        layer.attributes = call.attributes
        layer.example_shape = inputs.shape[1:]
        layer.notes += arrangement.notes
        layer.sample_passes.add(batch)
        return arrangement

    def _arrange(
        self, call: Call, inputs: Array, evidence: Evidence, choice: Choice
    ) -> Arrangement:
        """Return where a call's examples lie, and which of its positions are real."""
        layer = call.layer
        shape = call.sample_shape
        layout = None if layer.sequence_first else evidence.modules.get(call)
        notes: list[str] = []
        # A convolution's arrays have no room for a further axis of positions.
        if layout is None or (call.kind in CHANNELS_FIRST and layout.order is not Order.ALONE):
            is_mixed = call in evidence.mixed
            layout, notes = layout_by_shape(
                call.kind, inputs, shape, call.batch, layer.sequence_first, is_mixed
            )
        if choice.note:
            notes.append(choice.note)
        return arrange(call.kind, shape, layout, choice.mask, notes)

    def write_fisher_pass(self, call: Call, where: Arrangement, number: int, grad: Any) -> None:
        """Add the gradient of one of a Fisher's passes to a call that has been written."""
        self._file.put_pass(call.layer.name, number, where.apply(_samples_of(call, grad)))

    def _require_like_earlier(self, call: Call, inputs: Array, arrangement: Arrangement) -> None:
        """Raise Unrecordable unless a batch can share its arrays with the module's earlier ones."""
        layer = call.layer
        earlier = self._file.batches[layer.name][-1]
        same_axes = len(earlier.grid) == len(arrangement.positions.grid)
        if call.attributes != layer.attributes or not same_axes:
            raise Unrecordable("its type, geometry or number of axes differs between passes.")
        # The file fills the smaller inputs with zeros, which any other padding would then copy.
        pads_with_zeros = call.attributes.get("padding_mode", "zeros") == "zeros"
        if not pads_with_zeros and layer.example_shape != inputs.shape[1:]:
            raise Unrecordable("its inputs differ in size, and it does not pad with zeros.")

    def add_parameter_gradient(
        self, layer: Watched, batch: Pass, parameter: str, grad: Any
    ) -> None:
        """Add one pass's gradient of the weight or the bias to the sum in the file."""
        with self.lock, self.guarded(layer):
            if grad is not None and not self.is_over_for(layer):
                values = host_copy(unsharded(grad).to_dense(), batch.grad_scale or 1.0)
                if norm_kind(layer.module):
                    values = values.ravel()
                self._file.add(layer.name, f"{parameter}_grad", values)
                layer.gradient_passes.setdefault(parameter, set()).add(batch)

    def complete(self, layer: Watched) -> None:
        """Write a module's attributes, and drop any gradient that its samples cannot add up to."""
        for parameter in ("weight", "bias"):
            if not (layer.has_whole_gradient("weight") and layer.has_whole_gradient(parameter)):
                self._file.remove(f"{layer.name}/{parameter}_grad")
        if note := layer.note():
            self.notes[layer.name] = note
            layer.attributes["note"] = note
        if self.fisher:
            layer.attributes[FISHER_KEY] = self.fisher
        if layer.joint_positions:
            layer.attributes[JOINT_KEY] = True
        self._file.finish_module(layer.name, layer.attributes)


def _samples_of(call: Call, grad: Any) -> Array:
    """Return the gradient of a call's output as that of the summed loss, on the host."""
    return host_copy(grad, call.batch.grad_scale or 1.0).reshape(call.sample_shape)
