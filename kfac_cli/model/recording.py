"""A recording: for each module of a model, its inputs and the gradients of its outputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray

VERSION = 1

# Attributes of the file. The last two are lists of text, with a reason for each name.
VERSION_KEY = "recording_version"
SKIPPED_KEY = "skipped_modules"
REASONS_KEY = "skipped_reasons"

# The arrays in a module's group.
REQUIRED_ARRAYS = "input", "grad_output"
ARRAYS = *REQUIRED_ARRAYS, "mask", "weight_grad", "bias_grad"

# The types of convolution, and the number of spatial axes that each has.
SPATIAL_AXES = {
    "Conv1d": 1,
    "Conv2d": 2,
    "Conv3d": 3,
    "ConvTranspose1d": 1,
    "ConvTranspose2d": 2,
    "ConvTranspose3d": 3,
}
# Every type of module. Conv1D is Hugging Face's linear layer, whose weight is [in, out].
KINDS = "Linear", *SPATIAL_AXES, "Embedding", "Conv1D"


class Module(NamedTuple):
    """One module of a recording. Its errors say "it", and the caller puts the name in front."""

    name: str
    arrays: Mapping[str, LazyArray]  # by their names in ARRAYS
    attributes: Mapping[str, Any]  # as plain numbers, strings and lists

    @property
    def inputs(self) -> LazyArray:
        """Return what the module was called with, examples first."""
        return self.arrays["input"]

    @property
    def grads(self) -> LazyArray:
        """Return the gradient of the summed loss with respect to the module's output.

        That is `grad_output` as it is stored, with the output's shape. Nothing is scaled here.
        """
        return self.arrays["grad_output"]

    @property
    def kind(self) -> str:
        """Return the module's type, such as `Conv2d`. Raise if the recording does not say."""
        if "module" not in self.attributes:
            raise SourceError(f"it lacks the attribute module, which is one of {', '.join(KINDS)}.")
        return str(self.attributes["module"])

    @property
    def bias(self) -> bool:
        """Return whether it has a bias: as its attribute says, or else if it has a bias_grad."""
        return bool(self.integer("bias", default="bias_grad" in self.arrays))

    @property
    def floats(self) -> list[LazyArray]:
        """Return the arrays whose precision limits the factors'. An Embedding's ids are exact."""
        if self.kind == "Embedding":
            return [self.grads]
        return [self.inputs, self.grads]

    def integer(self, key: str, default: int) -> int:
        """Return the attribute `key`, or `default` if there is none. Raise unless it is whole."""
        value = self.attributes.get(key, default)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if not isinstance(value, int | float) or value % 1:
            raise SourceError(f"its attribute {key} must be a whole number, not {value!r}.")
        return int(value)
