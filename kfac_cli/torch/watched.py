"""What the recorder keeps of each module that it watches."""

from dataclasses import dataclass, field
from typing import Any

from kfac_cli.model.arrays import Shape
from kfac_cli.text import some
from kfac_cli.torch.axes import Pass
from kfac_cli.torch.modules import has_own_forward, own_parameters
from kfac_cli.torch.norms import norm_kind


@dataclass(eq=False)
class Watched:
    """A module that has hooks, and what they have seen of it so far."""

    name: str
    module: Any
    sequence_first: bool
    tied: list[str]  # the other modules that have its weight or its bias
    ran: bool = False
    joint_positions: bool = False  # whether an exact pass served several of an example's positions
    example_shape: Shape = ()  # of one example's input
    attributes: dict[str, Any] = field(default_factory=dict)  # empty until a batch is written
    notes: list[str] = field(default_factory=list)
    sample_passes: set[Pass] = field(default_factory=set)  # those whose samples were written
    # For each parameter that has a hook, the passes whose gradient was added to the file.
    gradient_passes: dict[str, set[Pass]] = field(default_factory=dict)

    def has_whole_gradient(self, parameter: str) -> bool:
        """Return whether the gradient of `parameter` is of the same passes as the samples."""
        return self.gradient_passes.get(parameter) == self.sample_passes

    def audited_parameters(self) -> dict[str, Any]:
        """Return by name the weight and the bias, if its samples add up to their gradient."""
        if self.tied:
            return {}  # a tied weight's gradient is of all its uses
        return {
            name: parameter
            for name, parameter in own_parameters(self.module).items()
            if name in ("weight", "bias") and parameter.requires_grad
        }

    def note(self) -> str:
        """Return all that a reader of its factors should know, or "" if there is nothing."""
        notes = list(dict.fromkeys(self.notes))
        if self.tied:
            notes.append(f"it is tied to {some(self.tied, 3)}. Its factors are of this use alone.")
        elif "weight" not in own_parameters(self.module):
            notes.append("its weight is computed. Its factors are of the result, not of its parts.")
        # A norm layer's output was held against its xhat when it ran.
        is_unchecked = not self.has_whole_gradient("weight") and not norm_kind(self.module)
        if is_unchecked and has_own_forward(self.module):
            notes.append(
                "it has a forward of its own, which may be no plain layer's. The recording cannot "
                "be held against autograd's gradient."
            )
        # The first follows the module's name and a colon. The others start sentences.
        sentences = [note[0].upper() + note[1:] for note in notes[1:]]
        return " ".join(notes[:1] + sentences)
