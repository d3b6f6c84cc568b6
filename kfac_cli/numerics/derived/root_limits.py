"""How far a sound root X = T^(-1/p) may be from its factor L, and how that distance is taken.

X is judged by the matrix that it stands for, Y = X^-p. Holding X itself against T^(-1/p) would
weigh the null directions of L most, where a sound root is all rounding.
"""

from dataclasses import dataclass

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.numerics.derived.verdicts import rounding
from kfac_cli.numerics.precision import EPS, HALF
from kfac_cli.numerics.survey import frobenius, ratio

# Newton's iterations stop when they cease to gain, and the libraries accept this much error.
ITERATIVE = 0.1
# If rounding X could move Y by more than this share, X says nothing about L.
BLURRED = 0.5
# Up to this asymmetry, X is its symmetric part but for rounding.
SYMMETRIC = 8 * EPS["float32"]
# The powers that one root is mistaken for: those of tensors with up to four axes.
POWERS = 1, 2, 3, 4, 6, 8
# Another power is named only if it fits within this share, and its own is ten times as far off.
TIGHT_FIT = 0.01
FAR_LOOSER = 10
# A fit in which the factor's scale and its shift are both free.
FREE = RefreshSchedule(scaled=True, epsilon=None)


@dataclass(frozen=True)
class Limits:
    """The tolerances for a root of `width`, from its stored type and its factor's."""

    width: int
    root_type: str
    factor_type: str
    schedule: RefreshSchedule

    @property
    def asymmetry(self) -> float:
        """The ||X - X^T|| / ||X|| that its solver may leave."""
        return rounding(self.width, self.root_type) + self._iteration_error

    @property
    def has_lower_bound(self) -> bool:
        """Does the dump say how far the factor can have decayed since the root was taken?"""
        return bool(self.schedule.kept) and self.schedule.epsilon is not None

    @property
    def is_held_in_full(self) -> bool:
        """Can the root be held against its factor, and not only tested by itself?"""
        return self.schedule.fresh or self.has_lower_bound

    def blur(self, largest: float) -> float:
        """Return how far rounding can have moved an eigenvalue of X. Errors mostly cancel."""
        steps = 1 if self.root_type in HALF else 4
        return steps * EPS[self.root_type] * largest

    def misfit(self, power: float, smallest: float, largest: float, factor_norm: float) -> float:
        """Return the relative misfit of a sound Y, given the extreme eigenvalues of X.

        The power magnifies the solver's error and the rounding of X, but not the factor's.
        """
        schedule = self.schedule
        exact = self.factor_type == "float64" and not schedule.lags
        solver = rounding(self.width, "float64" if exact else "float32")
        if schedule.kept and schedule.epsilon is not None:
            # A sound X has no eigenvalue under this, whatever is stored.
            smallest = max(
                smallest, (factor_norm / schedule.kept + schedule.epsilon) ** (-1 / power)
            )
        elif schedule.kept and not schedule.scaled and largest > 0:
            # Whatever the damping was, Y's eigenvalues spread no wider than the factor's did.
            top = float(np.float64(largest) ** -power) + factor_norm / schedule.kept
            smallest = max(smallest, top ** (-1 / power) if top > 0 else 0.0)
        of_root = 2 * max(1.0, power) * solver + power * ratio(self.blur(largest), smallest)
        return of_root + rounding(self.width, self.factor_type) + self._iteration_error

    def allowed_shortfall(self, top: float, factor_norm: float) -> float:
        """Return how far below zero `L - kept * Y` may reach, before the root's own misfit.

        `top` is the largest eigenvalue of Y. The factor may have grown since the root was taken,
        and its rounding with it.
        """
        shift = (self.schedule.epsilon or 0.0) + self.schedule.relative_epsilon * top
        return self.schedule.kept * shift + rounding(self.width, self.factor_type) * factor_norm

    @property
    def _iteration_error(self) -> float:
        return ITERATIVE if self.schedule.iterative else 0.0


def rival_powers(power: float) -> list[float]:
    """Return the powers p for which a root that should have `power` may be T^(-1/p)."""
    return [p for p in (*POWERS, 2 * power, power / 2) if p >= 1]


def misfit(
    y: Floats, factor: Floats, identity: Floats, schedule: RefreshSchedule, top: float = 0.0
) -> float:
    """Return ||Y - T|| / ||T||, where T = c L + s I with c and s as recorded, or as fit best.

    The arrays are Y, L and I themselves, or each of them times one block of vectors [n, k].
    `top` is the largest eigenvalue of Y.
    """

    def mean_eigenvalue(matrix: Floats) -> float:
        return float(np.vdot(identity, matrix) / np.vdot(identity, identity))

    scale = 1 / (schedule.kept or 1.0)
    if schedule.scaled:
        centred = factor - mean_eigenvalue(factor) * identity
        scale = max(0.0, ratio(float(np.vdot(centred, y)), frobenius(centred) ** 2))
    shift = mean_eigenvalue(y) - scale * mean_eigenvalue(factor)
    if schedule.epsilon is not None:
        most = schedule.epsilon + schedule.relative_epsilon * top
        # An optimiser may add less than its epsilon, where the factor needs less.
        shift = min(shift, most) if schedule.lags else most
    due = scale * factor + max(shift, 0.0) * identity
    return ratio(frobenius(due - y), frobenius(due))
