"""The hooks that follow a model's passes, and hand what they see to the file."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.module_tracker import ModuleTracker

from kfac_cli.errors import InvalidParameterError, NothingFoundError, OutputError
from kfac_cli.globs import Globs, Names, selects, unmatched
from kfac_cli.model.arrays import Array, Shape
from kfac_cli.model.recording import AXES
from kfac_cli.numerics.precision import HALF
from kfac_cli.samples.factors import require_grad_scale
from kfac_cli.text import nearest, some
from kfac_cli.torch.axes import Pass, arrange
from kfac_cli.torch.hooks import attach
from kfac_cli.torch.modules import Unrecordable, base, describe, has_own_forward, own
from kfac_cli.torch.recording_file import RecordingFile

NEXT = "Call recording.next(grad_scale=..., mask=...) before it."
UNCHECKED = "The recording cannot be held against autograd's gradient."
# Their linear layers see the input as it comes, in whichever order `batch_first` says.
BLOCKS = torch.nn.TransformerEncoderLayer, torch.nn.TransformerDecoderLayer


@dataclass(eq=False)
class Watched:
    name: str
    module: Any
    sequence_first: bool
    tied: list[str]  # the other modules that have its weight or its bias
    ran: bool = False
    size: Shape = ()  # of an example's input
    facts: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    # For the samples and each parameter that has a hook, the passes in which it was recorded.
    passes: dict[str, set[Pass]] = field(default_factory=dict)


class Recorder:
    """`skipped` has why each module was left out, and `notes` what to know of those that are in."""

    def __init__(
        self,
        model: Any,
        file: RecordingFile,
        select: Sequence[str],
        exclude: Sequence[str],
        sequence_first: Sequence[str],
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidParameterError(
                f"model is a {type(model).__name__}, not a torch.nn.Module."
            )
        self.skipped: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self._model, self._file, self._lock = model, file, threading.RLock()
        self._handles: list[Any] = []
        self._layers: list[Watched] = []
        self._pass, self._last, self._closed = Pass(1.0, None), Pass(1.0, None), False
        self._tracker = ModuleTracker()
        self._failure: OutputError | None = None
        self._choose(select, exclude, sequence_first)

    def next(self, *, grad_scale: float, mask: Any = None) -> None:
        """Give the settings of the batch that follows."""
        if self._closed:
            raise InvalidParameterError("the recording has ended. Call next inside the with block.")
        self._raise_failure()
        require_grad_scale(grad_scale := float(grad_scale))
        if mask is not None:
            mask = _host(torch.as_tensor(mask))
            if not mask.ndim or not np.isin(mask, (0, 1)).all():
                raise InvalidParameterError(
                    "mask must be [N, T], with 1 for a real position and 0 for padding."
                )
        self._pass = Pass(grad_scale, mask)

    def _choose(self, select: Sequence[str], exclude: Sequence[str], turned: Sequence[str]) -> None:
        children = dict(self._model.named_modules())
        root = "model_" if "model" in children else "model"
        named = {name or root: module for name, module in children.items()}
        owners, inside = defaultdict[Any, list[str]](list), set()
        for name, module in named.items():
            for parameter in own(module).values():
                owners[parameter].append(name)
            if isinstance(module, BLOCKS) and not module.self_attn.batch_first:
                inside |= {module.linear1, module.linear2}
        for glob in unmatched((*select, *turned), [Names([name]) for name in named]):
            raise NothingFoundError(f"no module matches {glob!r}.{nearest(glob, named)}")
        for name, module in named.items():
            if not Globs(select, exclude).cover(Names([name])):
                continue
            if base(module):
                tied = {x: None for p in own(module).values() for x in owners[p] if x != name}
                first = module in inside or any(selects(glob, Names([name])) for glob in turned)
                self._layers.append(Watched(name, module, first, [*tied]))
            elif own(module):
                self.skipped[name] = f"{type(module).__name__} is not a type that kfac records."

    def attach(self) -> None:
        for module in self._model.modules():
            if module is self._model or getattr(module, "batch_first", None) is False:
                attach(module.register_forward_pre_hook, self._enter, self._handles)
        for layer in self._layers:
            # First, so that it sees the output before another hook changes it.
            register = partial(layer.module.register_forward_hook, prepend=True)
            attach(register, partial(self._leave, layer), self._handles)

    def close(self) -> None:
        self._closed = True
        while self._handles:
            self._handles.pop().remove()

    def finish(self) -> None:
        """Settle what is known of each module, now that no more will come."""
        self.close()
        self._raise_failure()
        for layer in self._layers:
            if layer.name not in self.skipped and not layer.facts:
                self.skipped[layer.name] = (
                    "no gradient reached its output."
                    if layer.ran
                    else "its hooks never ran: it is unused, or its weight is used without a call."
                )
            if layer.name in self.skipped:
                self._file.remove(layer.name)
            else:
                self._complete(layer)
        if all(layer.name in self.skipped for layer in self._layers) and not self._last.seen:
            why = "".join(f" {name}: {x}" for name, x in [*self.skipped.items()][-3:])
            raise NothingFoundError(
                f"nothing was recorded. Run the model and backward inside the with block.{why}"
            )
        self._file.finish(self.skipped)

    def _complete(self, layer: Watched) -> None:
        whole = {key for key, passes in layer.passes.items() if passes == layer.passes["samples"]}
        for role in ("weight", "bias"):
            if not {"weight", role} <= whole:
                self._file.remove(f"{layer.name}/{role}_grad")
        notes = [*layer.notes]
        if layer.tied:
            notes.append(f"it is tied to {some(layer.tied, 3)}. Its factors are of this use alone.")
        elif "weight" not in own(layer.module):
            notes.append("its weight is computed. Its factors are of the result, not of its parts.")
        if "weight" not in whole and has_own_forward(layer.module):
            notes.append(f"it has a forward of its own, which may be no plain layer's. {UNCHECKED}")
        if notes:
            self.notes[layer.name] = layer.facts["note"] = " ".join(notes)
        self._file.describe(layer.name, layer.facts)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @contextmanager
    def _guarded(self, layer: Watched) -> Iterator[None]:
        """Keep whatever goes wrong in recording `layer` from breaking the model's own pass."""
        try:
            yield
        except Unrecordable as why:
            self.skipped[layer.name] = str(why)
        except OutputError as error:
            # Raised inside backward, it would leave the model with half of its gradients.
            self._failure = self._failure or error
        except Exception as error:
            cause = str(error).partition("\n")[0]
            self.skipped[layer.name] = f"its values could not be taken ({cause})."

    def _is_over_for(self, layer: Watched) -> bool:
        return self._closed or self._failure is not None or layer.name in self.skipped

    def _current(self) -> Pass:
        """A forward after a backward begins a pass, unless it is a checkpoint's, inside that."""
        if self._pass.seen and not self._tracker.is_bw:
            self._pass = Pass(self._pass.grad_scale, self._pass.mask, announced=False)
        return self._pass

    def _enter(self, module: Any, args: Any, kwargs: Any) -> None:
        step, x = self._current(), _first_tensor([args, kwargs])
        if x is None or x.is_nested:
            return
        if module is self._model and torch.is_grad_enabled():
            step.shape = tuple(x.shape)
        if getattr(module, "batch_first", None) is False and x.ndim == 3:
            step.turned = x.shape[1]

    def _leave(self, layer: Watched, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        step = self._current()
        layer.ran = True
        if not self._is_over_for(layer):
            with self._guarded(layer):
                return self._watch(layer, step, module, _first_tensor([args, kwargs]), output)
        return None

    def _watch(self, layer: Watched, step: Pass, module: Any, x: Any, output: Any) -> Any:
        """Keep the input `x`, and wait for the gradient of `output`. Return what replaces that."""
        if x is None or not torch.is_tensor(output) or x.is_nested or output.is_complex():
            raise Unrecordable("its input or its output is no dense tensor of real numbers.")
        if not output.requires_grad or not output.numel():
            return None
        for tensor in (x, output, *own(module).values()):
            _whole(tensor)
        facts = describe(module, tuple(x.shape), tuple(output.shape))
        held = [_host(x)]
        if (precision := str(output.dtype).removeprefix("torch.")) in HALF:
            facts["precision"] = precision
        step.shape = step.shape or tuple(x.shape)
        step.sequential |= facts["module"] not in AXES and output.shape[:-1] == step.shape[:2]
        for role, parameter in own(module).items():
            wanted = role in ("weight", "bias") and parameter.requires_grad and not layer.tied
            if wanted and role not in layer.passes:
                layer.passes[role] = set()
                self._handles.append(parameter.register_hook(partial(self._summed, layer, role)))
        self._handles.append(output.register_hook(partial(self._back, layer, step, facts, held)))
        # A change in place to a view, as a Linear's output may be, would bypass the hook.
        return output.clone()

    def _back(self, layer: Watched, step: Pass, facts: Any, held: list[Array], grad: Any) -> None:
        with self._lock:
            if grad is None or self._is_over_for(layer):
                return
            if not (step.announced or step.seen):
                _require_like(step, self._last)
            with self._guarded(layer):
                self._write(layer, step, facts, held, grad)
            step.seen.add(layer.name)
            self._last = step

    def _write(self, layer: Watched, step: Pass, facts: Any, held: list[Array], grad: Any) -> None:
        if not held:
            raise Unrecordable("backward ran twice through one forward pass.")
        if layer.name in step.seen:
            raise Unrecordable("it ran more than once in one pass.")
        if step is not self._pass:
            raise Unrecordable("its gradient came after the next batch had begun.")
        grads = _host(grad, step.grad_scale)
        found = arrange(facts["module"], held.pop(), grads, step, layer.sequence_first)
        for earlier in self._file.batches[layer.name][-1:]:
            if facts != layer.facts or len(earlier.grid) != len(found.batch.grid):
                raise Unrecordable("its type, geometry or number of axes differs between passes.")
            if (
                facts.get("padding_mode", "zeros") != "zeros"
                and layer.size != found.inputs.shape[1:]
            ):
                raise Unrecordable("its inputs differ in size, and it does not pad with zeros.")
        self._file.append(layer.name, *found[:3])
        layer.facts, layer.size = facts, found.inputs.shape[1:]
        layer.notes |= dict.fromkeys(found.notes)
        layer.passes.setdefault("samples", set()).add(step)

    def _summed(self, layer: Watched, role: str, grad: Any) -> None:
        with self._lock, self._guarded(layer):
            if grad is not None and not self._is_over_for(layer):
                values = _host(_whole(grad).to_dense(), self._pass.grad_scale)
                self._file.add(layer.name, f"{role}_grad", values)
                layer.passes[role].add(self._pass)


def _require_like(step: Pass, last: Pass) -> None:
    """A pass that `next` did not announce takes the settings of the last, if they can be its."""
    if step.mask is not None:
        raise InvalidParameterError(f"a further pass needs a mask of its own. {NEXT}")
    if step.examples != last.examples:
        raise InvalidParameterError(
            f"this pass has {step.examples} examples and the last had {last.examples}, so "
            f"grad_scale may differ. {NEXT}"
        )


def _first_tensor(node: Any) -> Any:
    if isinstance(node, Mapping | list | tuple):
        found = map(_first_tensor, node.values() if isinstance(node, Mapping) else node)
        return next((x for x in found if x is not None), None)
    return node if torch.is_tensor(node) else None


def _whole(tensor: Any) -> Any:
    """Return `tensor`, or a DTensor's own values if this rank has all of them."""
    if not hasattr(tensor, "placements"):
        return tensor
    # Gathering it is a collective call, which would hang unless every rank made it.
    local = tensor.detach().to_local()
    summed = tensor.device_mesh.size() > 1 and any(p.is_partial() for p in tensor.placements)
    if summed or local.shape != tensor.shape:
        raise Unrecordable(
            "it is tensor-parallel, so this rank holds only a part of it. Record a copy of the "
            "model that is not parallelised."
        )
    return local


def _host(tensor: Any, scale: float = 1.0) -> Array:
    """A copy on the CPU. Floats have at least 32 bits, so that scaling them does not overflow."""
    wide = tensor.is_floating_point() and tensor.element_size() < 4
    copy = _whole(tensor).detach().to("cpu", torch.float32 if wide else tensor.dtype, copy=True)
    return np.asarray((copy if scale == 1 else copy.mul_(scale)).numpy())
