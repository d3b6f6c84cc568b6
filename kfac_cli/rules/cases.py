"""What the rules look at, and the shape of a rule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.core.spectra.damping import Layer, Shifts
from kfac_cli.core.spectra.measurements import Conditioning, Measurements
from kfac_cli.core.survey import BadValues
from kfac_cli.model.result import Severity
from kfac_cli.rules.settings import Settings


@dataclass
class Case:
    source: str
    name: str
    settings: Settings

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
class FactorCase(Case):
    measured: Measurements
    weight: bool
    stacked: bool
    # Under pi and exact damping, what is inverted is the layer and not each factor.
    judged_as_layer: bool = False

    @property
    def damped(self) -> Conditioning:
        return self.measured.damped(self.settings.damping or 0.0)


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
    def layer(self) -> Layer:
        return Layer(self.a.measured, self.g.measured)

    @property
    def damped(self) -> Conditioning:
        if self.settings.mode is DampingMode.FACTOR:
            shifts = Shifts(self.a.settings.damping or 0.0, self.g.settings.damping or 0.0)
        else:
            shifts = self.layer.shifts(self.settings.damping or 0.0, self.settings.mode)
        return self.layer.damped(shifts)


class Hit(NamedTuple):
    """A rule firing. `remedy` and `severity` replace the rule's own where they are given."""

    evidence: str
    cause: str
    remedy: str | None = None
    severity: Severity | None = None
    damping: float | None = None


class Rule(ABC):
    name: str
    severity: Severity
    remedy: str
    sees_weights = False

    @abstractmethod
    def test(self, case: Case) -> Hit | None:
        """The evidence and likely cause, if the rule fires on `case`."""
