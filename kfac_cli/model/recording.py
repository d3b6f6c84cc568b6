"""A recording: for each module of a model, its inputs and the gradients of its outputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray

VERSION = 1
# Attributes of the file. The last two are lists of text, of one length.
VERSION_KEY, SKIPPED, REASONS = "recording_version", "skipped_modules", "skipped_reasons"
ARRAYS = "input", "grad_output", "mask", "weight_grad", "bias_grad"
AXES = {f"Conv{how}{n}d": n for how in ("", "Transpose") for n in (1, 2, 3)}
# Conv1D is Hugging Face's linear layer, whose weight is [in, out].
KINDS = "Linear", *AXES, "Embedding", "Conv1D"


class Module(NamedTuple):
    name: str
    arrays: Mapping[str, LazyArray]
    attributes: Mapping[str, Any]  # as plain numbers, strings and lists

    @property
    def kind(self) -> str:
        if "module" not in self.attributes:
            raise SourceError(f"it lacks the attribute module, which is one of {', '.join(KINDS)}.")
        return str(self.attributes["module"])

    @property
    def bias(self) -> bool:
        return bool(self.whole("bias", "bias_grad" in self.arrays))

    @property
    def floats(self) -> list[LazyArray]:
        """The arrays that its factors' rounding comes from."""
        return [self.arrays[role] for role in ARRAYS[self.kind == "Embedding" : 2]]

    def whole(self, key: str, default: int) -> int:
        value = self.attributes.get(key, default)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, int | float) or value % 1:
            raise SourceError(f"its attribute {key} must be a whole number, not {value!r}.")
        return int(value)
