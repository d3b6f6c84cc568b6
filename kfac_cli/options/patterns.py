"""A layout that a config declares, as a pattern for the path of each kind of array."""

from collections.abc import Sequence
from dataclasses import dataclass

# What stands for a layer's key in a pattern, as in `state/{layer}/L`.
LAYER = "{layer}"


@dataclass(frozen=True)
class Patterns:
    """Each sequence has one pattern for each axis of the weight, or none."""

    name: str
    covariance: Sequence[str] = ()
    eigenvectors: Sequence[str] = ()
    eigenvalues: Sequence[str] = ()
    inverse: Sequence[str] = ()
    corrected_eigenvalues: Sequence[str] = ()
    exponent: float | None = None
    fresh: bool = False  # nothing derived is older than its factor
