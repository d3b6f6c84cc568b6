"""A damping: what is added to a curvature's eigenvalues before it is inverted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Damping:
    """The number L itself or, if it is `relative`, the R of L = R * mean eigenvalue."""

    amount: float = 0.0
    relative: bool = False

    def __bool__(self) -> bool:
        """Return whether anything is added."""
        return self.amount != 0

    def shift(self, mean_eigenvalue: float) -> float:
        """Return L for a matrix with this mean eigenvalue. A negative mean counts as zero."""
        if self.relative:
            return self.amount * max(mean_eigenvalue, 0.0)
        return self.amount


NO_DAMPING = Damping()
