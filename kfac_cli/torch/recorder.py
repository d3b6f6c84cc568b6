"""The hooks that follow a model's passes, and hand what they see to the file.

A forward hook copies a module's input and hooks its output. When the output's gradient comes, the
two are written together. Hooks on the weight and the bias save autograd's own gradient, which
`factors` later compares with the sum over the samples. `Recorder.backward` needs neither of those
two hooks, since it asks autograd for the gradients itself.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from kfac_cli.errors import InvalidParameterError, NothingFoundError
from kfac_cli.model.held import Held
from kfac_cli.model.recording import (
    CHANNELS_FIRST,
    FISHER_KEY,
    NORMS,
    RecordingSource,
)
from kfac_cli.numerics.precision import HALF
from kfac_cli.samples.factors import require_grad_scale
from kfac_cli.torch.axes import Pass
from kfac_cli.torch.choosing import ChosenModule, module_names
from kfac_cli.torch.collector import Collector
from kfac_cli.torch.dropout import DropoutWatch
from kfac_cli.torch.graph import Call, Graph, mark
from kfac_cli.torch.hooks import attach
from kfac_cli.torch.losses import Fisher, SummedLoss
from kfac_cli.torch.modules import Unrecordable, describe_call, own_parameters, recorded_class
from kfac_cli.torch.norms import couples_examples, norm_kind
from kfac_cli.torch.padding import Masks
from kfac_cli.torch.passes import run_passes
from kfac_cli.torch.probing import Evidence
from kfac_cli.torch.recording_file import RecordingFile
from kfac_cli.torch.tensors import first_tensor, host_copy, unsharded
from kfac_cli.torch.watched import Watched

CALL_NEXT = "Call recording.next(grad_scale=..., mask=...) before it."
# The Fisher's type under the user's own backward, whose targets the recorder cannot see.
OWN_BACKWARD = ""
NO_EVIDENCE = Evidence(None, {}, set())


class Recorder(RecordingSource):
    """A recording, as `record` yields it. `backward` runs a batch's backward passes.

    Once the block has ended, it is a source for `kfac_cli.factors` and `kfac_cli.fisher`. `skipped`
    then says by name why each module was left out, and `notes` what to know of the others.
    """

    def __init__(
        self, model: Any, file: RecordingFile, chosen: Sequence[ChosenModule], norms: bool
    ) -> None:
        self._model = model
        self._file = file
        names = module_names(model)
        self._masks = Masks(model, names)
        self._dropout = DropoutWatch(names)
        self._collector = Collector(file, self._masks)
        self.skipped = self._collector.skipped
        self.notes = self._collector.notes
        self._key = object()  # under which its calls are marked in autograd's graph
        self._handles: list[Any] = []
        self._pass = Pass(None, {})
        self._last_pass = Pass(None, {})  # the latest in which a gradient came
        self._tracker = ModuleTracker()
        self._generators: dict[int, Any] = {}  # by seed
        self._contents: str | Held | None = None
        self._layers: list[Watched] = []
        for name, module, sequence_first, tied in chosen:
            type_name = type(module).__name__
            if recorded_class(module) or (norms and norm_kind(module)):
                self._layers.append(Watched(name, module, sequence_first, tied))
            elif norm_kind(module):
                self.skipped[name] = f"{type_name} is recorded only with norms=True."
            else:
                self.skipped[name] = f"{type_name} is not a type that kfac records."

    def next(self, *, grad_scale: float | None = None, mask: Any = None) -> None:
        """Give the `grad_scale` and the `mask` of the batch that follows, as for `record`."""
        self._require_open("next")
        if grad_scale is not None:
            grad_scale = float(grad_scale)
            require_grad_scale(grad_scale)
        self._pass = Pass(grad_scale, self._masks.given(mask))

    def backward(
        self, outputs: Any, targets: Any, *, loss: str, fisher: str, samples: int = 1, seed: int = 0
    ) -> None:
        """Record the gradients of the summed `loss` at the model's `outputs`. No `.grad` changes.

        `loss` is "cross-entropy", "binary-cross-entropy" or "mse", as PyTorch's with
        reduction="sum". The classes are on the last axis, and a label of -100 is left out.

        `fisher` is "empirical" for the gradients of `targets`, "exact" for the Gauss-Newton matrix,
        at a backward pass for each class, or "sampled" for so many `samples` of targets drawn from
        the model. Further batches with the same `seed` go on with the same stream of draws.
        """
        self._require_open("backward")
        if not torch.is_tensor(outputs) or outputs.grad_fn is None:
            raise InvalidParameterError(
                "outputs must be a tensor with a gradient, such as model(x) or model(x).logits. "
                "Run the model inside the with block, and outside torch.no_grad()."
            )
        method = Fisher(fisher, samples, seed)
        summed = SummedLoss(loss, outputs, targets)
        summed.require_affordable(method)
        graph = Graph(outputs, owner=self._key)
        batch = self._begin_backward(graph, fisher)

        generator = self._generators.setdefault(seed, torch.Generator().manual_seed(seed))
        is_coupled = any(couples_examples(module) for module in self._model.modules())
        run_passes(self._collector, batch, graph, summed, method, generator, is_coupled)
        self._last_pass = batch

    def saved_path(self) -> str | None:
        """Return the path of the recording's file, or None if it is in memory."""
        contents = self._completed()
        return contents if isinstance(contents, str) else None

    def kfac_source(self) -> Held:
        """Return the arrays and attributes of a recording that is in memory."""
        contents = self._completed()
        if isinstance(contents, str):
            raise InvalidParameterError(f"this recording is in {contents}. Give that path.")
        return contents

    def _completed(self) -> str | Held:
        if self._contents is None:
            raise InvalidParameterError(
                "the recording is not complete. Use it once its with block has ended without error."
            )
        return self._contents

    def _require_open(self, method: str) -> None:
        if self._collector.closed:
            raise InvalidParameterError(
                f"the recording has ended. Call {method} inside the with block."
            )
        self._collector.raise_failure()

    def _require_one_fisher(self, fisher: str) -> None:
        """Raise if the earlier batches were of another Fisher."""
        if self._collector.fisher not in (None, fisher):
            earlier = (
                f'fisher="{self._collector.fisher}"'
                if self._collector.fisher
                else "your own backward"
            )
            raise InvalidParameterError(
                f"a recording holds one kind of gradient, and this one began with {earlier}."
            )
        self._collector.fisher = fisher

    def _begin_backward(self, graph: Graph, fisher: str) -> Pass:
        """Return the pass that `graph` is of, and take its backward passes from the hooks."""
        if not graph.calls:
            raise NothingFoundError(
                "no recorded module led to these outputs. Run the model inside the with block."
            )
        batch = self._pass
        if batch.seen or any(call.batch is not batch for call in graph.calls):
            raise InvalidParameterError(
                "recording.backward takes the outputs of the latest forward pass, and only once. "
                "Run the model again, after any call of next."
            )
        if not batch.announced:
            _require_own_mask(batch)
        self._require_one_fisher(fisher)
        batch.driven = True
        batch.grad_scale = 1.0
        return batch

    def attach(self) -> None:
        """Put the hooks on the model."""
        self._masks.attach(self._handles)
        self._dropout.attach(self._handles)
        for module in self._model.modules():
            if module is self._model or _takes_sequence_first(module):
                attach(module.register_forward_pre_hook, self._before_forward, self._handles)
        for layer in self._layers:
            # First, so that it sees the output before another hook changes it.
            register = partial(layer.module.register_forward_hook, prepend=True)
            attach(register, partial(self._after_forward, layer), self._handles)

    def close(self) -> None:
        """Remove every hook. It is safe to call this twice."""
        self._collector.closed = True
        self._masks.padding.memory.clear()
        while self._handles:
            self._handles.pop().remove()

    def finish(self) -> None:
        """Remove the hooks and complete the file. Raise if no gradient ever came."""
        self.close()
        self._collector.raise_failure()
        for layer in self._layers:
            if layer.name not in self.skipped and not layer.sample_passes:
                self.skipped[layer.name] = _why_unseen(layer)
            if layer.name in self.skipped:
                self._file.remove(layer.name)
            else:
                # Dropout changes A after it and G everywhere, so it concerns every module.
                layer.notes += self._dropout.notes()
                self._collector.complete(layer)
        if all(layer.name in self.skipped for layer in self._layers) and not self._last_pass.seen:
            message = "nothing was recorded. Run the model and backward inside the with block."
            for name, reason in list(self.skipped.items())[-3:]:
                message += f" {name}: {reason}"
            raise NothingFoundError(message)
        fisher = self._collector.fisher
        self._file.finish(self.skipped, {FISHER_KEY: fisher} if fisher else {})
        self._contents = self._file.contents()

    def _forward_pass(self) -> Pass:
        """Return the pass that a forward call belongs to.

        A forward after a backward begins a new pass, unless it runs inside that backward, as it
        does under gradient checkpointing.
        """
        if self._pass.seen and not self._tracker.is_bw:
            self._pass = Pass(self._pass.grad_scale, self._pass.masks, announced=False)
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
        if not self._collector.is_over_for(layer):
            with self._collector.guarded(layer):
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
        attributes, values = describe_call(module, inputs, output)
        precision = str(output.dtype).removeprefix("torch.")
        if precision in HALF:
            attributes["precision"] = precision
        padding = self._masks.padding
        shape = tuple(values.shape if attributes["module"] in NORMS else output.shape)
        call = Call(layer, batch, padding, attributes, host_copy(values), shape)

        if not batch.input_shape:
            batch.input_shape = tuple(inputs.shape)  # the user called a part of the model
        if call.kind not in CHANNELS_FIRST and output.shape[:-1] == batch.input_shape[:2]:
            batch.is_sequence = True
        batch.attention_mask = padding.attention.mask

        self._hook_parameters(layer)
        mark(output, self._key, call)
        self._handles.append(output.register_hook(partial(self._on_output_gradient, call)))
        # A change in place to a view, as a Linear's output may be, would bypass the hook.
        return output.clone()

    def _hook_parameters(self, layer: Watched) -> None:
        """Hook the gradients of the weight and the bias, if that is still to be done."""
        for name, parameter in layer.audited_parameters().items():
            if name not in layer.gradient_passes:
                layer.gradient_passes[name] = set()
                hook = partial(self._on_parameter_gradient, layer, name)
                self._handles.append(parameter.register_hook(hook))

    def _on_output_gradient(self, call: Call, grad: Any) -> None:
        """Write a call's samples, now that the user's own backward has reached its output."""
        with self._collector.lock:
            batch = call.batch
            if grad is None or batch.driven or self._collector.is_over_for(call.layer):
                return
            if not batch.seen:
                self._require_one_fisher(OWN_BACKWARD)
                _require_settings(batch, self._last_pass)
            with self._collector.guarded(call.layer):
                if batch is not self._pass and call.inputs is not None:
                    raise Unrecordable("its gradient came after the next batch had begun.")
                self._collector.write(call, grad, NO_EVIDENCE, self._collector.mask_of(call))
            batch.seen.add(call.layer.name)
            self._last_pass = batch

    def _on_parameter_gradient(self, layer: Watched, parameter: str, grad: Any) -> None:
        """Take a gradient of the weight or the bias from the user's own backward."""
        if not self._pass.driven:
            self._collector.add_parameter_gradient(layer, self._pass, parameter, grad)


def _takes_sequence_first(module: Any) -> bool:
    return getattr(module, "batch_first", None) is False


def _why_unseen(layer: Watched) -> str:
    """Return why no sample of a watched module was written."""
    if layer.ran:
        return "no gradient reached its output."
    return "its hooks never ran: it is unused, or its weight is used without a call."


def _require_own_mask(batch: Pass) -> None:
    """Raise if a pass that `next` did not announce would take over the last one's masks."""
    if batch.masks:
        raise InvalidParameterError(f"a further pass needs a mask of its own. {CALL_NEXT}")


def _require_settings(batch: Pass, last: Pass) -> None:
    """Raise unless the user's own backward has a `grad_scale` and masks that are meant for it."""
    if batch.grad_scale is None:
        raise InvalidParameterError(
            "calling .backward() yourself needs grad_scale, which turns your loss into a sum. Give "
            "it to record or to next, or call recording.backward, which needs none."
        )
    if batch.announced:
        return
    _require_own_mask(batch)
    if batch.examples != last.examples:
        raise InvalidParameterError(
            f"this pass has {batch.examples} examples and the last had {last.examples}, so "
            f"grad_scale may differ. {CALL_NEXT}"
        )
    may_count_tokens = batch.grad_scale not in (1, batch.examples)
    if not may_count_tokens or batch.mask is None or last.mask is None:
        return
    if batch.mask.sum() != last.mask.sum():
        raise InvalidParameterError(
            f"this pass has another number of tokens, so grad_scale may differ. {CALL_NEXT}"
        )
