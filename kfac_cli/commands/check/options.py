"""The options of `check`."""

from dataclasses import dataclass

from kfac_cli.options.groups import (
    Cluster,
    Damped,
    Emptiness,
    Forcing,
    Gating,
    Limiting,
    Naming,
    OfCurvature,
    Opening,
    Rounding,
    Selecting,
)


@dataclass(frozen=True, kw_only=True)
class CheckOptions(
    Damped,
    OfCurvature,
    Limiting,
    Emptiness,
    Gating,
    Forcing,
    Naming,
    Selecting,
    Opening,
    Rounding,
    Cluster,
):
    """The options of `check`. Each beats the config, which beats what the dump records."""
