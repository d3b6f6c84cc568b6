"""How far a sound root X = T^(-1/p) may be from its factor M, and how that distance is taken.

T is the damped M. X is judged by the matrix that it implies, Y = X^-p. Holding X itself against
T^(-1/p) would weigh the null directions of M most, where a sound root is all rounding.
"""

from dataclasses import dataclass

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.numerics.norms import frobenius, ratio
from kfac_cli.numerics.precision import EPS, HALF, decomposition_error

# Newton's iterations stop when they cease to gain, and the libraries accept this much error.
ITERATIVE = 0.1
# If rounding X could move Y by more than this share, X says nothing about M.
BLURRED = 0.5
# Up to this asymmetry, X is its symmetric part but for rounding.
SYMMETRIC = 8 * EPS["float32"]
# The powers that one root is mistaken for: those of tensors with up to four axes.
POWERS = (1, 2, 3, 4, 6, 8)
# Another power is named only if it fits within this share, and its own is ten times as far off.
TIGHT_FIT = 0.01
FAR_LOOSER = 10
# A fit in which the factor's scale and its shift are both free.
FREE = RefreshSchedule(scaled=True, epsilon=None)


@dataclass(frozen=True)
class Limits:
    """The tolerances for a root of `width`, from the types that it and its factor went through."""

    width: int
    root_type: str
    factor_type: str
    schedule: RefreshSchedule

    @property
    def asymmetry(self) -> float:
        """The ||X - X^T|| / ||X|| that its solver may leave."""
        return decomposition_error(self.width, self.root_type) + self._iteration_error

    @property
    def has_lower_bound(self) -> bool:
        """Whether the dump says how far the factor can have decayed since the root was taken."""
        return bool(self.schedule.kept) and self.schedule.epsilon is not None

    @property
    def is_held_in_full(self) -> bool:
        """Whether the root can be held against its factor, and not only tested by itself."""
        return self.schedule.fresh or self.has_lower_bound

    def blur(self, largest: float) -> float:
        """Return how far rounding can have moved an eigenvalue of X, given the `largest` one.

        The errors of the entries mostly cancel, so this does not grow with the width.
        """
        steps = 1 if self.root_type in HALF else 4
        return steps * EPS[self.root_type] * largest

    def misfit(self, power: float, smallest: float, largest: float, factor_norm: float) -> float:
        """Return the relative misfit of a sound Y, given the extreme eigenvalues of X and ||M||_F.

        The power magnifies the solver's error and the rounding of X, but not the factor's.
        """
        solved_in_float64 = self.factor_type == "float64" and not self.schedule.lags
        solver_error = decomposition_error(
            self.width, "float64" if solved_in_float64 else "float32"
        )
        smallest = max(smallest, self._least_sound_eigenvalue(power, largest, factor_norm))
        from_solver = 2 * max(1.0, power) * solver_error
        from_root = power * ratio(self.blur(largest), smallest)
        from_factor = decomposition_error(self.width, self.factor_type)
        return from_solver + from_root + from_factor + self._iteration_error

    def allowed_shortfall(self, top: float, factor_norm: float) -> float:
        """Return how far below zero M - kept * Y may reach, before the root's own misfit.

        `top` is the largest eigenvalue of Y. The factor may have grown since the root was taken,
        and its rounding with it.
        """
        shift = (self.schedule.epsilon or 0.0) + self.schedule.relative_epsilon * top
        rounding = decomposition_error(self.width, self.factor_type) * factor_norm
        return self.schedule.kept * shift + rounding

    def _least_sound_eigenvalue(self, power: float, largest: float, factor_norm: float) -> float:
        """Return a number that no eigenvalue of a sound X is under, whatever is stored, or 0."""
        schedule = self.schedule
        if not schedule.kept:
            return 0.0
        factor_top = factor_norm / schedule.kept  # at the last refresh, M had nothing larger
        if schedule.epsilon is not None:
            top = factor_top + schedule.epsilon
        elif not schedule.scaled and largest > 0:
            # Whatever the damping was, Y's eigenvalues spread no wider than the factor's did.
            # NumPy's power gives inf where Python's would raise.
            top = float(np.float64(largest) ** -power) + factor_top
        else:
            return 0.0
        return float(top ** (-1 / power)) if top > 0 else 0.0

    @property
    def _iteration_error(self) -> float:
        return ITERATIVE if self.schedule.iterative else 0.0


def rival_powers(power: float) -> list[float]:
    """Return the powers p for which a root that should have `power` may be T^(-1/p)."""
    return [rival for rival in (*POWERS, 2 * power, power / 2) if rival >= 1]


def misfit(
    implied: Floats, factor: Floats, identity: Floats, schedule: RefreshSchedule, top: float = 0.0
) -> float:
    """Return ||Y - T|| / ||T||, where T = c M + s I with c and s as recorded, or as fit best.

    The three arrays are Y, M and I themselves, or each of them times one block of vectors [n, k].
    `top` is the largest eigenvalue of Y.
    """

    def mean_eigenvalue(matrix: Floats) -> float:
        return float(np.vdot(identity, matrix) / np.vdot(identity, identity))

    if schedule.scaled:
        centred = factor - mean_eigenvalue(factor) * identity
        best_scale = ratio(float(np.vdot(centred, implied)), frobenius(centred) ** 2)
        scale = max(0.0, best_scale)
    else:
        scale = 1 / (schedule.kept or 1.0)
    shift = mean_eigenvalue(implied) - scale * mean_eigenvalue(factor)
    if schedule.epsilon is not None:
        recorded = schedule.epsilon + schedule.relative_epsilon * top
        # An optimiser may add less than its epsilon, where the factor needs less.
        shift = min(shift, recorded) if schedule.lags else recorded
    due = scale * factor + max(shift, 0.0) * identity
    return ratio(frobenius(due - implied), frobenius(due))
