"""The options of `conv-stat`, `grouped`, `bn-stats`, `factors` and `fisher`."""

from dataclasses import dataclass

from kfac_cli.choices import Approximation, GroupLayout, Normalize, PaddingMode
from kfac_cli.options.declare import REQUIRED, Options, declare
from kfac_cli.options.groups import AsStored, Cluster, Cores, Selecting, Writing

GROUPS_HELP = "The number of groups of contiguous channels."


@dataclass(frozen=True, kw_only=True)
class Channels(Options):
    """Where an array has its features."""

    channel_axis: int | None = declare(
        None, "The axis of the features: 1, or -1 for channels last.", metavar="AXIS"
    )


@dataclass(frozen=True, kw_only=True)
class LayerShape(Channels):
    """What two arrays do not say of their layer. A recording says all of it itself."""

    kernel: str | None = declare(None, "Kernel size: 3, or 3x2.", metavar="K")
    stride: str = declare("1", "Stride: 2, or 2x1.", metavar="S")
    padding: str = declare("0", "On each side: 1, 1x0, same or valid.", metavar="P")
    dilation: str = declare("1", "Dilation: 2, or 2x1.", metavar="D")
    spatial_dims: int | None = declare(
        None, "[default: 2, unless the shapes rule that out]", metavar="1|2|3"
    )
    padding_mode: PaddingMode = declare(PaddingMode.ZEROS, "What pads the input.")
    transposed: bool = declare(False, "A transposed convolution.")
    output_padding: str = declare("0", "With --transposed.", metavar="P")
    bias: bool = declare(False, "Append a column of ones to the input.")
    mask: str | None = declare(None, "[N, T], with 1 for a real position.", metavar="SOURCE")


@dataclass(frozen=True, kw_only=True)
class GroupedShape(LayerShape):
    """The shape of a layer that may be a grouped convolution."""

    groups: int = declare(1, GROUPS_HELP, metavar="N")

    def shape_options_given(self) -> list[str]:
        """Return the names of the options of this group that are not at their defaults."""
        # They are compared as text, so that a stride of 1 is the default "1".
        return [
            option.name
            for option in GroupedShape.declared()
            if str(getattr(self, option.name)) != str(option.default)
        ]


@dataclass(frozen=True, kw_only=True)
class LayerOrRecording(GroupedShape, AsStored, Selecting):
    """The options of a command that takes either a layer's two arrays or a recording."""


@dataclass(frozen=True, kw_only=True)
class ConvStatOptions(LayerShape, AsStored, Writing, Cluster):
    """The options of `conv-stat`."""


@dataclass(frozen=True, kw_only=True)
class GroupedOptions(ConvStatOptions):
    """The options of `grouped`."""

    groups: int = declare(REQUIRED, GROUPS_HELP, metavar="N")
    layout: GroupLayout = declare(GroupLayout.DENSE, "The shape of the result.")


@dataclass(frozen=True, kw_only=True)
class GradScaling(Options):
    """What makes the gradients those of the summed loss."""

    grad_scale: float = declare(
        1.0, "Multiply the gradients first: N for a mean loss.", metavar="S"
    )


@dataclass(frozen=True, kw_only=True)
class BnStatsOptions(GradScaling, Channels, AsStored, Writing, Cores):
    """The options of `bn-stats`."""

    eps: float = declare(0.0, "Added to the variance.", metavar="E", least=0)
    grads: str | None = declare(
        None, "The gradients of the layer's outputs, for its curvature.", metavar="GRADS"
    )


@dataclass(frozen=True, kw_only=True)
class FactorsOptions(GradScaling, LayerOrRecording, Writing, Cluster):
    """The options of `factors`."""

    normalize: Normalize = declare(Normalize.SAMPLES, "What to divide by.")
    approximation: Approximation = declare(
        Approximation.EXPAND, "What a sample is: a position, or a whole example."
    )
    ekfac: bool = declare(False, "Also QA, QG and the corrected eigenvalues.")


@dataclass(frozen=True, kw_only=True)
class FisherOptions(GradScaling, LayerOrRecording, Cores):
    """The options of `fisher`."""
