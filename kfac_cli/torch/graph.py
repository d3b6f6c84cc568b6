"""Sends gradients back from a model's outputs to its modules, without touching any `.grad`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.arrays import Array, Shape
from kfac_cli.model.recording import CHANNELS_FIRST
from kfac_cli.torch.axes import Pass
from kfac_cli.torch.padding import Padding
from kfac_cli.torch.tensors import unsharded
from kfac_cli.torch.watched import Watched

# The node that reentrant checkpointing leaves in place of the graph that it did not keep.
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"
# The node that DistributedDataParallel puts at the outputs of a static graph's first step, and of
# every step under find_unused_parameters.
DDP_SINK = "_DDPSinkBackward"


@dataclass(eq=False)
class Call:
    """One call of a module, which waits for the gradient of its output."""

    layer: Watched
    batch: Pass
    padding: Padding
    attributes: dict[str, Any]
    inputs: Array | None  # None once they are written, so that their memory is freed
    sample_shape: Shape  # of the output, with a norm layer's features on one axis

    @property
    def kind(self) -> str:
        """Return the type that the module is recorded as."""
        return str(self.attributes["module"])

    @property
    def feature_axes(self) -> tuple[int, ...]:
        """Return the axes of the output that cannot count examples."""
        if self.kind in CHANNELS_FIRST:
            return tuple(range(1, len(self.sample_shape)))
        return (-1,)


def mark(output: Any, owner: object, call: Call) -> None:
    """Leave `call` in the graph at `output`, where `Graph` finds it. It goes with the graph."""
    edge = get_gradient_edge(output)
    edge.node.metadata[owner] = call, edge.output_nr


class Graph:
    """The `calls` that `owner` marked on the way to `outputs`. The graph is never freed here."""

    def __init__(self, outputs: Any, owner: object) -> None:
        self.outputs = outputs
        self.calls: list[Call] = []
        self._edges: list[Any] = []
        pending = [outputs.grad_fn]
        visited = set()
        while pending:
            node = pending.pop()
            if node is None or node in visited:
                continue
            visited.add(node)
            _require_passable(node)
            if owner in node.metadata:
                call, number = node.metadata[owner]
                self.calls.append(call)
                self._edges.append(GradientEdge(node, number))
            pending += [earlier for earlier, _ in node.next_functions]

    def back(self, gradient: Any, parameters: Sequence[Any] = ()) -> dict[Any, Any]:
        """Send back `gradient`, and return what reaches each call and each of `parameters`."""
        gradients = torch.autograd.grad(
            self.outputs,
            [*self._edges, *parameters],
            gradient,
            retain_graph=True,
            allow_unused=True,
        )
        pairs = zip([*self.calls, *parameters], gradients, strict=True)
        return {target: values for target, values in pairs if values is not None}

    def reach(self, gradient: Any) -> dict[Call, Array]:
        """Return, for each call, which of its samples `gradient` reaches. Features are left out."""
        gradients = self.back(gradient)
        reached = {}
        for call in self.calls:
            values = gradients.get(call, torch.zeros(call.sample_shape))
            is_reached = (unsharded(values).abs() > 0).cpu().numpy().reshape(call.sample_shape)
            reached[call] = np.asarray(is_reached.any(axis=call.feature_axes))
        return reached


def _require_passable(node: Any) -> None:
    """Raise if a gradient cannot be sent through `node` and leave the model as it was."""
    if node.name() == REENTRANT_CHECKPOINT:
        raise InvalidParameterError(
            "recording.backward cannot pass through reentrant gradient checkpointing. Turn "
            "it off, or give it use_reentrant=False."
        )
    if node.name() == DDP_SINK and node.ddp_weakref().static_graph:
        raise InvalidParameterError(
            "under static_graph=True, DDP learns from its first backward pass which gradients to "
            "average, and from recording.backward it would learn none. Call model.module(x) in "
            "place of model(x), or record after the first step."
        )
