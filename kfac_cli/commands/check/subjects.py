"""What the rules look at, and the shape of a rule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Layer
from kfac_cli.numerics.derived.verdicts import Verdict
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.spectra.damping import KroneckerProduct, Shifts
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements
from kfac_cli.options.settings import Settings
from kfac_cli.report.content import Severity


@dataclass
class Case:
    source: str
    name: str
    settings: Settings
    block: Layer | None = field(default=None, kw_only=True)
    layer: str | None = field(default=None, kw_only=True)  # its name in the user's model

    @property
    def in_optimiser(self) -> bool:
        """Is it Shampoo's or the like, built from a parameter's gradients with no hooks?"""
        return bool(self.block and self.block.schedule.lags and not self.block.is_layer)

    @property
    def parts(self) -> list["Case"]:
        """The cases whose rows a finding on this one counts against."""
        return [self]


@dataclass
class ArrayCase(Case):
    """An array that is not a factor."""

    dtype: str
    bad: BadValues
    quiet: bool  # it gets a row only if it fails


@dataclass
class DerivedCase(Case):
    role: str  # a field of Axis, or "corrected"
    array: LazyArray
    verdict: Verdict
    sound_factors: bool  # it has factors beside it, and they are finite


@dataclass
class MissingCase(Case):
    absent: tuple[str, ...]
    whole: bool  # none of its factors is there


@dataclass
class MatrixCase(Case):
    """Something that is damped as M + L I."""

    measured: Measurements

    @cached_property
    def damping(self) -> float:
        return (self.settings.damping or NO_DAMPING).shift(self.measured.profile.mean_eigenvalue)

    @cached_property
    def damped(self) -> Conditioning:
        return self.measured.damped(self.damping)

    @property
    def sides(self) -> list["MatrixCase"]:
        return [self]

    @property
    def rank(self) -> int | None:
        return self.measured.rank


@dataclass
class FactorCase(MatrixCase):
    weight: bool
    stacked: bool  # it is one of several that make up a whole
    # Under pi and exact damping and EK-FAC, what is inverted is the layer and not each factor.
    judged_as_layer: bool = False
    within: "LayerCase | None" = field(default=None, repr=False, compare=False)


@dataclass
class CorrectedCase(MatrixCase):
    """A layer under EK-FAC, whose matrix is the diagonal one of its corrected eigenvalues."""

    members: list[Case]

    @property
    def parts(self) -> list[Case]:
        return self.members


@dataclass
class StackCase(Case):
    members: list[FactorCase]

    @property
    def parts(self) -> list[Case]:
        return list(self.members)


@dataclass
class LayerCase(Case):
    """A layer whose factors are both symmetric and finite."""

    a: FactorCase
    g: FactorCase

    @property
    def parts(self) -> list[Case]:
        return [self.a, self.g]

    @property
    def sides(self) -> list[MatrixCase]:
        return [self.a, self.g]

    @property
    def product(self) -> KroneckerProduct:
        return KroneckerProduct(self.a.measured, self.g.measured)

    @cached_property
    def damping(self) -> float:
        return (self.settings.damping or NO_DAMPING).shift(self.product.mean_eigenvalue)

    @property
    def shifts(self) -> Shifts:
        if self.settings.mode is DampingMode.FACTOR:
            return Shifts(self.a.damping, self.g.damping)
        library = self.block and self.block.library
        return self.product.shifts(
            Damping(self.damping), self.settings.mode, library.least_shift if library else 0.0
        )

    @cached_property
    def damped(self) -> Conditioning:
        return self.product.damped(self.shifts)

    @property
    def rank(self) -> int | None:
        return None if self.a.rank is None or self.g.rank is None else self.a.rank * self.g.rank


def inverted(case: Case) -> MatrixCase | LayerCase | None:
    """`case`, if it is what the optimiser inverts: a factor, or else a layer."""
    if isinstance(case, LayerCase):
        return None if case.settings.mode is DampingMode.FACTOR else case
    if isinstance(case, FactorCase) and case.judged_as_layer:
        return None
    return case if isinstance(case, MatrixCase) else None


class Hit(NamedTuple):
    """A rule firing. `remedy` and `severity` replace the rule's own where they are given."""

    evidence: str
    cause: str
    remedy: str | None = None
    severity: Severity | None = None
    damping: float | None = None
    relative_damping: float | None = None
    rank: int | None = None
    gravity: float = 0.0  # of one rule's findings, the gravest comes first


class Rule(ABC):
    name: str
    severity: Severity
    remedy = ""
    sees_weights = False

    @abstractmethod
    def test(self, case: Case) -> Hit | None:
        """The evidence and likely cause, if the rule fires on `case`."""
