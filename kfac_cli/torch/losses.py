"""The losses of `Recorder.backward`, and the gradients that each Fisher sends back from them.

The last axis of the outputs holds the C classes, and the other axes count the rows of the loss.
With H a row's Hessian, the vectors v that are sent back have sum v v^T = H, exactly or on average.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, LimitError
from kfac_cli.model.recording import EXACT, FISHERS, SAMPLED
from kfac_cli.text import dims

CROSS_ENTROPY = "cross-entropy"
BINARY = "binary-cross-entropy"
MSE = "mse"
LOSSES = CROSS_ENTROPY, BINARY, MSE
# The target that PyTorch's cross-entropy leaves out.
IGNORED = -100
# Each class costs a backward pass, and a copy of every gradient in the recording. This admits
# ImageNet's 1,000 classes, and no real vocabulary.
MOST_CLASSES = 1024


@dataclass(frozen=True)
class Fisher:
    """Which gradients G is made from. `samples` and `seed` are for the sampled Fisher."""

    kind: str
    samples: int
    seed: int

    def __post_init__(self) -> None:
        _require_one_of("fisher", self.kind, FISHERS)
        if not isinstance(self.samples, int) or self.samples < 1:
            raise InvalidParameterError(f"samples must be 1 or more, not {self.samples!r}.")
        if self.samples != 1 and self.kind != SAMPLED:
            raise InvalidParameterError('samples goes with fisher="sampled".')


class SummedLoss:
    """A loss with reduction="sum", at the model's outputs. Each gradient has their shape."""

    def __init__(self, name: str, outputs: Any, targets: Any) -> None:
        _require_one_of("loss", name, LOSSES)
        self.name = name
        self._outputs = outputs
        targets = torch.as_tensor(targets, device=outputs.device).detach()
        # One number for each example is one class, unless it is a single example's logits.
        has_class_axis = outputs.ndim > 1 or (outputs.ndim == 1 and name == CROSS_ENTROPY)
        self.classes: int = outputs.shape[-1] if has_class_axis else 1
        self.row_shape = tuple(outputs.shape[:-1] if has_class_axis else outputs.shape)
        wide_type = torch.promote_types(outputs.dtype, torch.float32)
        self._rows = outputs.detach().to(wide_type).reshape(-1, self.classes)

        self.has_labels = name == CROSS_ENTROPY and not targets.is_floating_point()
        expected = self.row_shape if self.has_labels else tuple(outputs.shape)
        if tuple(targets.shape) != expected:
            advice = " The classes go on the last axis." if name == CROSS_ENTROPY else ""
            raise DimensionMismatchError(
                f"the outputs are {dims(outputs.shape)}, so the targets of {name} must be "
                f"{dims(expected)}, and they are {dims(targets.shape)}.{advice}"
            )
        if self.has_labels:
            self._targets = targets.reshape(-1).long()
            self.counted = self._targets != IGNORED  # [rows]: whether each is in the loss
            self._require_valid_labels()
        else:
            self._targets = targets.to(wide_type).reshape(-1, self.classes)
            self.counted = torch.ones(len(self._rows), dtype=torch.bool, device=outputs.device)

    def require_affordable(self, fisher: Fisher) -> None:
        """Raise if the exact Fisher would take too many passes."""
        if fisher.kind == EXACT and self.classes > MOST_CLASSES:
            raise LimitError(
                f"the exact Fisher takes a backward pass for each class. The limit is "
                f'{MOST_CLASSES:,}, and there are {self.classes:,}. Use fisher="sampled".'
            )

    def gradient(self) -> Any:
        """Return the gradient for the given targets."""
        return self._shaped(self._gradient_for(self._targets))

    def fisher_gradients(self, fisher: Fisher, generator: Any) -> Iterator[Any]:
        """Yield the vectors v of the exact or the sampled Fisher. The empirical one has none."""
        if fisher.kind == EXACT:
            for column in range(self.classes):
                yield self._shaped(self._root_column(column))
        elif fisher.kind == SAMPLED:
            for _ in range(fisher.samples):
                gradient = self._gradient_for(self._draw_targets(generator))
                yield self._shaped(gradient / math.sqrt(fisher.samples))

    def noise(self, rows: Any) -> Any:
        """Return arbitrary numbers in the rows that `rows`, of `row_shape`, marks, and else 0."""
        noise = torch.randn(self._rows.shape, generator=torch.Generator().manual_seed(0))
        marked = torch.as_tensor(rows).reshape(-1, 1)
        return (noise * marked).to(self._outputs).reshape(self._outputs.shape)

    def _gradient_for(self, targets: Any) -> Any:
        """Return the gradient [rows, C] of PyTorch's own loss."""
        function: Any = {
            CROSS_ENTROPY: functional.cross_entropy,
            BINARY: functional.binary_cross_entropy_with_logits,
            MSE: functional.mse_loss,
        }[self.name]
        with torch.enable_grad():
            rows = self._rows.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(function(rows, targets, reduction="sum"), rows)
        return gradient

    def _root_column(self, column: int) -> Any:
        """Return, for each row, one column of an S with S S^T = H, as [rows, C]."""
        unit = torch.zeros_like(self._rows)
        unit[:, column] = 1
        if self.name == MSE:
            return math.sqrt(2) * unit  # H = 2 I
        if self.name == BINARY:
            return unit * (self._rows.sigmoid() * (-self._rows).sigmoid()).sqrt()
        probabilities = self._rows.softmax(dim=1)  # H = diag(p) - p p^T
        return probabilities[:, [column]].sqrt() * (unit - probabilities)

    def _draw_targets(self, generator: Any) -> Any:
        """Draw targets from the model's own predictions, on the CPU so that devices agree."""
        rows = self._rows.cpu()
        if self.name == MSE:
            # A squared error is the log-likelihood of a Gaussian with variance 1/2.
            noise = torch.randn(rows.shape, generator=generator, dtype=rows.dtype)
            targets = rows + noise / math.sqrt(2)
        elif self.name == BINARY:
            targets = torch.bernoulli(rows.sigmoid().nan_to_num(), generator=generator)
        else:
            # A row that is not finite still gives a gradient of NaN, which `factors` reports.
            probabilities = rows.softmax(dim=1).nan_to_num(nan=1.0)
            targets = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
        return targets.to(self._rows.device)

    def _shaped(self, gradient: Any) -> Any:
        """Return `gradient` [rows, C] in the outputs' shape and type, less the ignored rows."""
        kept = torch.where(self.counted[:, None], gradient, 0)
        return kept.to(self._outputs.dtype).reshape(self._outputs.shape)

    def _require_valid_labels(self) -> None:
        labels = self._targets[self.counted]
        invalid = labels[(labels < 0) | (labels >= self.classes)]
        if len(invalid):
            raise InvalidParameterError(
                f"the targets hold {int(invalid[0])}, and the outputs have {self.classes} classes "
                f"on their last axis. Only {IGNORED} is left out."
            )


def _require_one_of(keyword: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidParameterError(f"{keyword} is one of {', '.join(choices)}, not {value!r}.")
