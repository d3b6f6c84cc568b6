"""What is known of a matrix's eigenvalues, and its condition and status under a damping."""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Floats
from kfac_cli.model.damping import Damping
from kfac_cli.numerics.spectra.features import Inertia
from kfac_cli.numerics.spectra.profile import Profile

# A smallest and a largest value.
Bracket = tuple[float, float]


class Status(StrEnum):
    """How fit a matrix is to be inverted. The worst comes first."""

    NON_FINITE = "non-finite"  # it holds NaN or Inf
    INDEFINITE = "indefinite"  # an eigenvalue is negative beyond rounding
    SINGULAR = "singular"  # float64 cannot see its smallest eigenvalue as positive
    NEAR_SINGULAR = "near-singular"  # its smallest eigenvalue is within the noise floor
    OK = "ok"


class Conditioning(NamedTuple):
    """The condition number and status of a damped matrix or layer.

    `low` and `high` are its smallest and largest eigenvalue, or None if it has no real ones.
    """

    condition: float
    status: Status
    low: float | None = None
    high: float | None = None

    @property
    def invertible(self) -> bool:
        """Whether it is positive definite, as far as float64 can tell."""
        return self.status in (Status.OK, Status.NEAR_SINGULAR)


class Measurements(NamedTuple):
    """What is known of a matrix. It is small, so that it can travel from a worker."""

    profile: Profile
    # Of a symmetric matrix, undamped: its smallest and largest eigenvalue.
    extremes: Bracket | None = None
    # All of them, ascending. They are there if they were asked for, or if it is indefinite.
    eigenvalues: Floats | None = None
    # Ascending, for a matrix that is not symmetric, with the damping given to `measure`.
    singular_values: Floats | None = None
    # The extremes of such a matrix's symmetric part, if they show a negative eigenvalue.
    negative: Bracket | None = None
    # If this is set, each extreme is known only to lie between it and `extremes`, the outer bounds.
    inner: Bracket | None = None
    # Counted whatever the features' scales, if that was asked for and all eigenvalues are known.
    inertia: Inertia | None = None
    # Set if it has a negative eigenvalue beyond rounding, within the floor that its large features
    # raise. It is the floor on the scale of the others.
    hidden_floor: float | None = None

    @classmethod
    def of(cls, profile: Profile, eigenvalues: Floats) -> "Measurements":
        """Return the measurements of a symmetric matrix, from its ascending `eigenvalues` [n]."""
        return cls(profile, (float(eigenvalues[0]), float(eigenvalues[-1])), eigenvalues)

    @property
    def rank(self) -> int | None:
        """How many eigenvalues are positive beyond rounding, if they were counted."""
        return self.inertia.positive if self.inertia else None

    @property
    def negative_floor(self) -> float:
        """How far below zero rounding can have moved an eigenvalue."""
        return self.profile.floor if self.hidden_floor is None else self.hidden_floor

    def under(self, damping: Damping) -> Conditioning:
        """Return the conditioning of M + L I, for the L that `damping` gives this matrix."""
        return self.damped(damping.shift(self.profile.mean_eigenvalue))

    def damped(self, shift: float = 0.0) -> Conditioning:
        """Return the conditioning of M + shift * I.

        The condition number is the largest singular value over the smallest. Singular values
        cannot be shifted, so a matrix that is not symmetric must have been measured with `shift`.
        """
        if self.extremes:
            return self._by_eigenvalues(self.extremes, shift)
        if self.singular_values is not None:
            return self._by_singular_values(self.singular_values, shift)
        return Conditioning(math.nan, Status.NON_FINITE)

    def _by_eigenvalues(self, extremes: Bracket, shift: float) -> Conditioning:
        """Return the conditioning of a symmetric M + shift * I, from M's extreme eigenvalues."""
        low = extremes[0] + shift
        high = extremes[1] + shift
        nearest_zero = abs(low)
        if low < 0 and self.eigenvalues is not None:
            nearest_zero = float(np.abs(self.eigenvalues + shift).min())
        status = self._status(low)
        if status is Status.SINGULAR:
            return Conditioning(math.inf, status, low, high)
        return Conditioning(self._condition(max(-low, high), nearest_zero), status, low, high)

    def _by_singular_values(self, values: Floats, shift: float) -> Conditioning:
        """Return the conditioning of M + shift * I, from its own ascending singular `values`."""
        smallest = float(values[0])
        condition = self._condition(float(values[-1]), smallest)
        if self.negative:
            low, high = self.negative
            if low + shift < -self.profile.floor:
                return Conditioning(condition, Status.INDEFINITE, low + shift, high + shift)
        return Conditioning(condition, self._status(smallest))

    def _condition(self, largest: float, smallest: float) -> float:
        """Return largest / smallest, or inf where the smallest is float64's rounding alone."""
        return largest / smallest if smallest > self.profile.resolution else math.inf

    def _status(self, smallest: float) -> Status:
        """Return the status that goes with this `smallest` damped eigenvalue."""
        if smallest < -self.negative_floor:
            return Status.INDEFINITE
        if smallest <= self.profile.resolution:
            return Status.SINGULAR
        if smallest <= self.profile.floor:
            return Status.NEAR_SINGULAR
        return Status.OK
