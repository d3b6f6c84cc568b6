"""Two arrays that differ, with what the hints ask of them worked out once."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kfac_cli.model.arrays import Floats, InMemory, LazyArray, upper_tiles
from kfac_cli.model.views import Member
from kfac_cli.numerics.differences.comparison import Agreement, Comparison, Tolerance
from kfac_cli.numerics.norms import frobenius, skew_norm
from kfac_cli.numerics.precision import RTOL, coarsest, float_type, noise_floor

# Above this many entries only the hints that stream are tried: the rest hold both arrays whole,
# and some take eigenvalues.
MAX_WIDTH = 4096
# The most of the difference that a hint may leave unexplained.
REST = 0.1


class Context(NamedTuple):
    """What the two sources say of a pair."""

    side: str | None = None  # A or G, if it is a layer's factor
    partner: LazyArray | None = None  # the other factor of expected's layer
    counts: tuple[float, float] | None = None  # what each is a sum divided by


def too_large(array: LazyArray) -> bool:
    return array.size > MAX_WIDTH**2


@dataclass
class ArrayPair:
    actual: LazyArray
    expected: LazyArray
    comparison: Comparison
    verdict: Agreement
    context: Context

    @property
    def precision(self) -> str:
        return float_type(coarsest([self.actual.dtype, self.expected.dtype]))

    @property
    def integers(self) -> bool:
        return not {self.actual.dtype, self.expected.dtype} & RTOL.keys()

    @property
    def rtol(self) -> float:
        """The user's tolerance may be tighter than any hint could be fitted to."""
        return max(self.comparison.tolerance.rtol, RTOL[self.precision])

    @cached_property
    def held(self) -> bool:
        """Can the two be held whole, with as many entries each, all of them finite?"""
        if not 1 < self.actual.size == self.expected.size or too_large(self.actual):
            return False
        return 0 < self.norm < math.inf and 0 < self.distance < math.inf

    @property
    def alike(self) -> bool:
        return self.actual.shape == self.expected.shape and self.held

    @cached_property
    def a(self) -> Floats:
        return self.actual.load()

    @cached_property
    def e(self) -> Floats:
        return self.expected.load()

    @cached_property
    def norm(self) -> float:
        return frobenius(self.e)

    @cached_property
    def distance(self) -> float:
        """|a - e|, or |e| for arrays of two shapes."""
        if self.actual.shape != self.expected.shape:
            return self.norm
        return (
            (self.verdict.relative_error or 0.0) * self.norm
            if self.plain
            else frobenius(self.a - self.e)
        )

    @property
    def plain(self) -> bool:
        """Is `verdict` of the two as they stand, with no scale or NaN taken out?"""
        return not (self.comparison.up_to_scale or self.comparison.equal_nan)

    @cached_property
    def same_norm(self) -> bool:
        return abs(frobenius(self.a) - self.norm) <= self.rtol * self.norm

    @cached_property
    def symmetric(self) -> bool:
        if self.a.ndim != 2 or len(self.a) != self.a.shape[1]:
            return False
        return all(
            math.hypot(*(skew_norm(m[i, j], m[j, i]) for i, j in upper_tiles(len(m))))
            <= self.rtol * frobenius(m)
            for m in (self.a, self.e)
        )

    def floor(self, matrix: Floats) -> float:
        return noise_floor(matrix, frobenius(matrix), self.precision)

    def fits(self, candidate: Floats, target: Floats | None = None, rtol: float = 0.0) -> bool:
        """Does `candidate` pass for actual, or for `target`, and leave little to explain?"""
        target = self.a if target is None else target
        tolerance = Tolerance(self.comparison.tolerance.atol, max(rtol, self.rtol))
        return (
            candidate.shape == target.shape
            and frobenius(candidate - target) <= REST * self.distance
            and Comparison(tolerance).judge(InMemory(candidate), InMemory(target)).passed
        )

    @cached_property
    def members(self) -> list["ArrayPair"]:
        """Itself if it is of two matrices, or those members of two stacks that differ."""
        if self.actual.ndim != 3:
            return [self] * (self.actual.ndim == 2)
        sides = [(Member(self.actual, k), Member(self.expected, k)) for k in range(len(self.a))]
        pairs = [
            ArrayPair(*x, self.comparison, self.comparison.judge(*x), self.context) for x in sides
        ]
        return [pair for pair in pairs if not pair.verdict.passed]


Hint = Callable[[ArrayPair], str | None]


def of_matrices(hint: Hint) -> Hint:
    """`hint`, for matrices of one shape, and for stacks if it fits each member that differs."""

    @functools.wraps(hint)
    def tried(pair: ArrayPair) -> str | None:
        causes = []
        for member in pair.members if pair.actual.ndim > 1 and pair.alike else ():
            if not member.alike or (cause := hint(member)) is None:
                return None
            causes.append(cause)
        if len(set(causes)) > 1:
            return f"in the first member that differs, {causes[0]}"
        return causes[0] if causes else None

    return tried
