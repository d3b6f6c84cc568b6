"""The options of `inspect`, `condition`, `spectrum` and `load`."""

from dataclasses import dataclass

from kfac_cli.options.declare import declare
from kfac_cli.options.groups import (
    Cluster,
    Damped,
    Limiting,
    Naming,
    NoRounding,
    OfCurvature,
    Opening,
    Rounding,
    Selecting,
    Writing,
)


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Selecting, Opening, NoRounding):
    """The options of `inspect`."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Selecting, Opening):
    """The options of `load`."""


@dataclass(frozen=True, kw_only=True)
class Measuring(Damped, OfCurvature, Naming, Selecting, Opening, Rounding, Cluster):
    """What `condition` and `spectrum` share: whose eigenvalues are taken, and how."""

    layers: bool = declare(False, "A row for each layer G (x) A, not each factor.")


@dataclass(frozen=True, kw_only=True)
class ConditionOptions(Limiting, Measuring):
    """The options of `condition`."""


@dataclass(frozen=True, kw_only=True)
class SpectrumOptions(Measuring, Writing):
    """The options of `spectrum`."""

    plot: str | None = declare(None, "Draw the spectra in a .png, .svg or .pdf.", metavar="FILE")
