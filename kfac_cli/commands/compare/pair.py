"""Two arrays that differ, with what the hints ask of them worked out once."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kfac_cli.model.arrays import Floats, InMemory, LazyArray, upper_tiles
from kfac_cli.model.views import Member
from kfac_cli.numerics.differences.comparison import Agreement, Comparison, Tolerance
from kfac_cli.numerics.norms import frobenius, skew_norm
from kfac_cli.numerics.precision import RTOL, coarsest, float_type, noise_floor

# Above the entries of a matrix this wide, only the hints that stream are tried: the rest hold both
# arrays whole, and some take eigenvalues.
MAX_WIDTH = 4096
# The largest share of the difference that a hint may leave unexplained.
UNEXPLAINED = 0.1
# A direction counts if it stands this many times above the noise floor.
RESOLVED = 10
# What a hint points at must be this many times what it leaves. Sampling noise has no such gap.
GAP = 30


class Counts(NamedTuple):
    """The numbers of samples that the two sides' sums were divided by."""

    actual: float
    expected: float


class BatchSize(NamedTuple):
    """The batch that `factors` made a factor from."""

    examples: float
    samples: float  # the examples times their positions


class Context(NamedTuple):
    """What the two sources say of a pair."""

    side: str | None = None  # A or G, if it is a layer's factor
    partner: LazyArray | None = None  # the other factor of expected's layer
    counts: Counts | None = None
    batch: BatchSize | None = None


def too_large(array: LazyArray) -> bool:
    """Return whether `array` is too large for the hints that hold it whole."""
    return array.size > MAX_WIDTH**2


@dataclass
class ArrayPair:
    """Two arrays that failed `comparison` with `verdict`. Each is loaded only if a hint asks."""

    actual: LazyArray
    expected: LazyArray
    comparison: Comparison
    verdict: Agreement
    context: Context

    @property
    def precision(self) -> str:
        """The coarser of the two float types."""
        return float_type(coarsest([self.actual.dtype, self.expected.dtype]))

    @property
    def integers(self) -> bool:
        """Whether neither array holds floats."""
        return self.actual.dtype not in RTOL and self.expected.dtype not in RTOL

    @property
    def rtol(self) -> float:
        """The tolerance that hints are held to. The user's may be too tight to fit any to."""
        return max(self.comparison.tolerance.rtol, RTOL[self.precision])

    @property
    def negligible(self) -> float:
        """The relative size of what a hint may take for nothing.

        A pair may fail by barely more than `rtol`, and only a share of that may stay unexplained.
        """
        return UNEXPLAINED * self.rtol

    @cached_property
    def loadable(self) -> bool:
        """Whether the two can be held whole, with as many entries each, all of them finite."""
        if not 1 < self.actual.size == self.expected.size or too_large(self.actual):
            return False
        return 0 < self.norm < math.inf and 0 < self.distance < math.inf

    @property
    def alike(self) -> bool:
        """Whether the two are `loadable` and of one shape."""
        return self.actual.shape == self.expected.shape and self.loadable

    @cached_property
    def actual_values(self) -> Floats:
        """All of actual, in float64."""
        return self.actual.load()

    @cached_property
    def expected_values(self) -> Floats:
        """All of expected, in float64."""
        return self.expected.load()

    @cached_property
    def norm(self) -> float:
        """||expected||_F."""
        return frobenius(self.expected_values)

    @cached_property
    def distance(self) -> float:
        """||actual - expected||_F, or ||expected||_F for arrays of two shapes."""
        if self.actual.shape != self.expected.shape:
            return self.norm
        if self.comparison.up_to_scale or self.comparison.equal_nan:
            # The verdict's error is what was left once a scale or NaN had been taken out.
            return frobenius(self.actual_values - self.expected_values)
        return (self.verdict.relative_error or 0.0) * self.norm

    @cached_property
    def same_norm(self) -> bool:
        """Whether the two Frobenius norms agree, as they do after a reordering or a rotation."""
        return abs(frobenius(self.actual_values) - self.norm) <= self.rtol * self.norm

    @cached_property
    def symmetric(self) -> bool:
        """Whether both, which must be `alike`, are symmetric matrices to `rtol`."""
        shape = self.actual.shape
        if len(shape) != 2 or shape[0] != shape[1]:
            return False
        return self._is_symmetric(self.actual_values) and self._is_symmetric(self.expected_values)

    def _is_symmetric(self, matrix: Floats) -> bool:
        skews = [skew_norm(matrix[i, j], matrix[j, i]) for i, j in upper_tiles(len(matrix))]
        return math.hypot(*skews) <= self.rtol * frobenius(matrix)

    def floor(self, matrix: Floats) -> float:
        """Return the size under which an eigenvalue of `matrix` is lost in the pair's rounding."""
        return noise_floor(matrix, frobenius(matrix), self.precision)

    def fits(self, candidate: Floats, target: Floats | None = None, rtol: float = 0.0) -> bool:
        """Return whether `candidate` passes for `target`, and leaves little to explain.

        `target` is actual unless it is given. `rtol` can only loosen the pair's tolerance.
        """
        if target is None:
            target = self.actual_values
        tolerance = Tolerance(self.comparison.tolerance.atol, max(rtol, self.rtol))
        return (
            candidate.shape == target.shape
            and frobenius(candidate - target) <= UNEXPLAINED * self.distance
            and Comparison(tolerance).judge(InMemory(candidate), InMemory(target)).passed
        )

    @cached_property
    def differing_matrices(self) -> list["ArrayPair"]:
        """Itself if it is of two matrices, or those members of two stacks [k, m, n] that differ."""
        if self.actual.ndim == 2:
            return [self]
        if self.actual.ndim != 3:
            return []
        pairs = []
        for index in range(self.actual.shape[0]):
            actual = Member(self.actual, index)
            expected = Member(self.expected, index)
            verdict = self.comparison.judge(actual, expected)
            if not verdict.passed:
                pairs.append(ArrayPair(actual, expected, self.comparison, verdict, self.context))
        return pairs
