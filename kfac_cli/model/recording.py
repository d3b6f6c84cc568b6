"""A recording: for each module of a model, its inputs and the gradients of its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray

# Version 2 adds `fisher_grads` and norm layers. A recording that has neither is version 1.
VERSIONS = 1, 2

# Attributes of the file. The last two are lists of text, with a reason for each name.
VERSION_KEY = "recording_version"
SKIPPED_KEY = "skipped_modules"
REASONS_KEY = "skipped_reasons"

# An attribute of the file and of each module: which gradients G is made from.
FISHER_KEY = "fisher"
EMPIRICAL = "empirical"
EXACT = "exact"
SAMPLED = "sampled"
FISHERS = EMPIRICAL, EXACT, SAMPLED
# An attribute of a module: whether one pass of the exact Fisher served several of an example's
# positions in the loss.
JOINT_KEY = "joint_positions"

# The arrays in a module's group.
REQUIRED_ARRAYS = "input", "grad_output"
FISHER_GRADS = "fisher_grads"  # [N, K, ...]: the output's gradient in each of K backward passes
ARRAYS = *REQUIRED_ARRAYS, FISHER_GRADS, "mask", "weight_grad", "bias_grad"

# What DistributedDataParallel and torch.compile call the model that they wrap.
PARALLEL = "module"
COMPILED = "_orig_mod"
# What the recorder calls a model that is itself a layer.
ROOT = "model"

# The types of convolution, and the number of spatial axes that each has.
SPATIAL_AXES = {
    "Conv1d": 1,
    "Conv2d": 2,
    "Conv3d": 3,
    "ConvTranspose1d": 1,
    "ConvTranspose2d": 2,
    "ConvTranspose3d": 3,
}
# The types that have factors. Conv1D is Hugging Face's linear layer, whose weight is [in, out].
KINDS = "Linear", *SPATIAL_AXES, "Embedding", "Conv1D"
# The types of norm layer. Their `input` is xhat, which the scale multiplies.
NORMS = "BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"
# The types whose arrays are [N, channels, ...]. The others have their features last.
CHANNELS_FIRST = *SPATIAL_AXES, "BatchNorm", "GroupNorm"


def recorded_arrays(names: Iterable[str]) -> set[str]:
    """Return those of a source's `names` that are a recorded module's samples and gradients."""
    known = set(names)
    recorded = set()
    for name in known:
        group, slash, array = name.rpartition("/")
        if array in ARRAYS and all(group + slash + other in known for other in REQUIRED_ARRAYS):
            recorded.add(name)
    return recorded


class RecordingSource(ABC):
    """An object that stands for a recording, as the recorder does once its block has ended."""

    @abstractmethod
    def saved_path(self) -> str | None:
        """Return the path of its file, or None if it is in memory, and so a `Holder`."""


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
    def channel_axis(self) -> int:
        """Return the axis of `grads` that holds the features."""
        return 1 if self.kind in CHANNELS_FIRST else -1

    @property
    def fisher(self) -> str:
        """Return which gradients G is made from: one of FISHERS, or "" if that is not recorded."""
        return str(self.attributes.get(FISHER_KEY, ""))

    @property
    def passes(self) -> int:
        """Return K, the number of backward passes that G is summed over."""
        if FISHER_GRADS not in self.arrays:
            return 1
        shape = self.arrays[FISHER_GRADS].shape
        if len(shape) < 2 or (shape[0], *shape[2:]) != self.grads.shape or not shape[1]:
            raise SourceError(
                f"its {FISHER_GRADS} must have the shape of grad_output, with the passes on a "
                "second axis."
            )
        return shape[1]

    @property
    def has_joint_positions(self) -> bool:
        """Return whether one pass served several positions, so that examples have no gradient."""
        return bool(self.integer(JOINT_KEY, default=0))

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
