"""Notices dropout, under which no second forward pass gives the recorded factors."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from kfac_cli.text import some
from kfac_cli.torch.hooks import attach


class DropoutWatch:
    """Remembers which modules ran with their dropout on."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        """`names` has the name of each of the model's modules."""
        self._names = names
        self._active: set[str] = set()

    def attach(self, handles: list[Any]) -> None:
        """Put the hooks on the model, and add what removes them to `handles`."""
        for module, name in self._names.items():
            # A scripted module takes no hooks.
            if _rate(module) > 0 and not isinstance(module, torch.jit.ScriptModule):
                attach(module.register_forward_pre_hook, partial(self._before, name), handles)

    def notes(self) -> list[str]:
        """Return the note for every recorded module, or none if no dropout was on."""
        if not self._active:
            return []
        return [
            f"dropout was on in {some(sorted(self._active), 3)}, so another forward pass gives "
            "other factors. To compare them with your own, call model.eval() before both."
        ]

    def _before(self, name: str, module: Any, *_: Any) -> None:
        if module.training:
            self._active.add(name)


def _rate(module: Any) -> float:
    """Return the share of its values that `module` drops in training."""
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return float(module.p)
    # MultiheadAttention, LSTM and BART's layers hold only the rate, and call the function.
    rate = getattr(module, "dropout", None)
    return rate if isinstance(rate, float) else 0.0
