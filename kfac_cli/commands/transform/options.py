"""The options of `regularize`, `precondition` and the `matrix` commands."""

from dataclasses import dataclass

from kfac_cli.choices import DampingMode
from kfac_cli.options.declare import REQUIRED, declare
from kfac_cli.options.groups import (
    AsStored,
    Damped,
    NoRounding,
    OfCurvature,
    Opening,
    Rounding,
    Selecting,
    Writing,
)


@dataclass(frozen=True, kw_only=True)
class RegularizeOptions(Damped, Selecting, Opening, Rounding, Writing):
    """The options of `regularize`."""

    min_eigenvalue: float | None = declare(None, "The floor.", metavar="X")
    max_eigenvalue: float | None = declare(None, "The ceiling.", metavar="X")
    max_condition: float | None = declare(
        None, "Raise the floor to max eigenvalue / K.", metavar="K"
    )
    # Two factors cannot hold every mode, so the default is not the library's, as it is elsewhere.
    damping_mode: DampingMode | None = declare(
        None, "How a layer is damped: factor or pi. [default: factor]"
    )


@dataclass(frozen=True, kw_only=True)
class PreconditionOptions(Damped, OfCurvature, Rounding, Opening, Writing):
    """The options of `precondition`."""

    transpose: bool = declare(False, "Take and return a weight that is stored [in, out].")


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(AsStored, Writing):
    """The options of `matrix kron`, `matrix diag` and `matrix symmetrize`."""


@dataclass(frozen=True, kw_only=True)
class ClampOptions(MatrixOptions):
    """The options of `matrix clamp`."""

    min: float | None = declare(None, "The floor.", metavar="X")
    max: float | None = declare(None, "The ceiling.", metavar="X")


@dataclass(frozen=True, kw_only=True)
class EmaOptions(Selecting, Opening, NoRounding, Writing):
    """The options of `matrix ema`."""

    decay: float = declare(REQUIRED, "The share of CURRENT, from 0 to 1.", metavar="D")
