"""What the rules of `check` look at: an array or a layer, with what was measured of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.state import MeasuredState
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry, Layer, Moments
from kfac_cli.numerics.derived.verdicts import Verdict
from kfac_cli.numerics.finite import BadValues
from kfac_cli.numerics.spectra.damping import KroneckerProduct, Shifts, working_damping
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements
from kfac_cli.numerics.spectra.profile import Profile
from kfac_cli.options.settings import Settings
from kfac_cli.report.content import RowKey


class Company(Enum):
    """What else in its source is not finite, beside an array that holds NaN or Inf."""

    ALONE = auto()  # no other array that was read
    IDLE_EXPERT = auto()  # only experts' scales, as it is one, and other experts' are finite
    SPREAD = auto()  # other arrays too


@dataclass(kw_only=True, eq=False)
class Case:
    """Something that is judged, with the settings that hold for it."""

    source: str
    name: str
    settings: Settings
    layer: Layer | None = None  # the one that it is, or is a part of
    company: Company = Company.ALONE  # set if it holds NaN or Inf

    @property
    def key(self) -> RowKey:
        """Its source and name."""
        return self.source, self.name

    @property
    def model_name(self) -> str | None:
        """The module or parameter of the user's model that it belongs to."""
        return self.layer.model_name if self.layer else None

    @property
    def in_optimiser(self) -> bool:
        """Whether it is Shampoo's or the like, built from a parameter's gradients with no hooks."""
        return bool(self.layer and self.layer.schedule.lags and not self.layer.is_layer)

    @property
    def row_keys(self) -> list[RowKey]:
        """The rows that a finding on it counts against."""
        return [self.key]


@dataclass(kw_only=True, eq=False)
class ArrayCase(Case):
    """An array that is no curvature, and is only searched for NaN and Inf."""

    dtype: str
    bad: BadValues
    is_setting: bool = False  # an optimiser's, such as its learning rate
    quiet: bool = False  # it gets a row only if it fails
    owner: str | None = None  # its `model_name`, since it is in no layer

    @property
    def model_name(self) -> str | None:
        return self.owner


@dataclass(kw_only=True, eq=False)
class WeightCase(Case):
    """A matrix that stood where a factor might, and is probably a weight."""

    profile: Profile


@dataclass(kw_only=True, eq=False)
class DerivedCase(Case):
    """A basis, eigenvalues or a root, after it was held against its factor."""

    role: str  # a field of Axis, or "corrected"
    array: LazyArray
    verdict: Verdict
    sound_factors: bool  # it has factors beside it, and they are finite


@dataclass(kw_only=True, eq=False)
class MissingCase(Case):
    """A layer that lacks arrays which its fellows have."""

    absent: tuple[str, ...]


@dataclass(kw_only=True, eq=False)
class ParameterCase(Case):
    """An optimiser's parameter, or a piece of one. Only its selected arrays are in `moments`."""

    layer: Layer
    moments: Moments
    measured: MeasuredState
    traces: Mapping[Entry, float]  # of its factors, where they are finite
    # Whether most other parameters of its group have a first, and a second, moment that is not 0.
    peers_have_first: bool = False
    peers_have_second: bool = False
    # Whether it is the first parameter of an Adam whose moments are all zero, well into a run.
    stands_for_wiped: bool = False
    # Whether the user's list of names is what pairs its state with its weight.
    has_given_name: bool = False


@dataclass(kw_only=True, eq=False)
class StatelessCase(Case):
    """The parameters of one group that have no state."""

    stateless: Sequence[Layer]
    group_size: int
    # The run's step, if it is past 0 and the optimiser has betas but no state for any parameter.
    emptied_at: int | None = None


@dataclass(kw_only=True, eq=False)
class DampedCase(Case, ABC):
    """Curvature that an optimiser may damp and invert."""

    @property
    @abstractmethod
    def sides(self) -> list["MatrixCase"]:
        """The matrices whose Kronecker product it is: A and G, or itself alone."""

    @property
    @abstractmethod
    def mean_eigenvalue(self) -> float:
        """Its trace over its width, which a relative damping is a share of."""

    @property
    @abstractmethod
    def damped(self) -> Conditioning:
        """Its conditioning once its damping is added."""

    @abstractmethod
    def under(self, damping: Damping) -> Conditioning:
        """Return the conditioning that it would have with `damping` in place of its own."""

    @property
    @abstractmethod
    def is_inverted(self) -> bool:
        """Whether this is what the optimiser inverts: a factor, or else a whole layer."""

    @abstractmethod
    def working_damping(self, relative: bool) -> Damping | None:
        """Return a round damping that makes it positive definite, if one of that kind does."""

    @property
    def damping(self) -> float:
        """L, which is 0 where no damping is known."""
        return (self.settings.damping or NO_DAMPING).shift(self.mean_eigenvalue)

    @property
    def rank(self) -> int | None:
        """How many of its eigenvalues are beyond rounding, or None if they were not counted."""
        rank = 1
        for side in self.sides:
            if side.measured.rank is None:
                return None
            rank *= side.measured.rank
        return rank

    @property
    def is_left_to_zero(self) -> bool:
        """Whether a matrix of it is empty, so that any other finding would only repeat `zero`."""
        return any(side.is_empty and "zero" not in side.settings.ignore for side in self.sides)


@dataclass(kw_only=True, eq=False)
class MatrixCase(DampedCase):
    """A matrix M [n, n] that is damped as M + L I."""

    measured: Measurements

    @property
    def profile(self) -> Profile:
        """What one pass over M gave."""
        return self.measured.profile

    @property
    def is_empty(self) -> bool:
        """Whether M is all zeros, and so is any whole that it is a part of."""
        return not self.profile.frobenius

    @property
    def sides(self) -> list["MatrixCase"]:
        return [self]

    @property
    def mean_eigenvalue(self) -> float:
        return self.profile.mean_eigenvalue

    @cached_property
    def damped(self) -> Conditioning:
        return self.measured.damped(self.damping)

    def under(self, damping: Damping) -> Conditioning:
        return self.measured.under(damping)

    @property
    def is_inverted(self) -> bool:
        return True

    def working_damping(self, relative: bool) -> Damping | None:
        return working_damping(self.measured, relative)


@dataclass(kw_only=True, eq=False)
class FactorCase(MatrixCase):
    """One covariance."""

    stacked: bool  # it is one of several that make up a whole
    # Under pi and exact damping and EK-FAC, what is inverted is the layer and not each factor.
    judged_as_layer: bool = False
    within: "LayerCase | None" = field(default=None, repr=False)
    in_empty_stack: bool = False  # every member of its stack is all zeros
    samples: int | None = None  # the count saved beside it, if that may account for a fault
    excused: bool = False  # it is all zeros, and the checkpoint shows why that is healthy

    @property
    def is_empty(self) -> bool:
        return not self.profile.frobenius and (self.in_empty_stack or not self.stacked)

    @property
    def is_inverted(self) -> bool:
        return not self.judged_as_layer


@dataclass(kw_only=True, eq=False)
class CorrectedCase(MatrixCase):
    """A layer under EK-FAC, whose matrix is the diagonal one of its corrected eigenvalues."""

    members: list[Case]  # its factors and its corrected eigenvalues

    @property
    def row_keys(self) -> list[RowKey]:
        return [member.key for member in self.members]


@dataclass(kw_only=True, eq=False)
class StackCase(Case):
    """A whole stack [k, n, n], of which every member was measured."""

    members: list[FactorCase]

    @property
    def row_keys(self) -> list[RowKey]:
        return [member.key for member in self.members]


@dataclass(kw_only=True, eq=False)
class LayerCase(DampedCase):
    """A layer G (x) A whose factors are both symmetric and finite."""

    a: FactorCase
    g: FactorCase

    @property
    def row_keys(self) -> list[RowKey]:
        return [self.a.key, self.g.key]

    @property
    def sides(self) -> list[MatrixCase]:
        return [self.a, self.g]

    @property
    def product(self) -> KroneckerProduct:
        """G (x) A, as the measurements of its factors."""
        return KroneckerProduct(self.a.measured, self.g.measured)

    @property
    def mean_eigenvalue(self) -> float:
        return self.product.mean_eigenvalue

    @property
    def shifts(self) -> Shifts:
        """What its damping adds to A, to G and to their product."""
        if self.settings.mode is DampingMode.FACTOR:
            return Shifts(self.a.damping, self.g.damping)
        return self._shifts_under(Damping(self.damping))

    def _shifts_under(self, damping: Damping) -> Shifts:
        library = self.layer.library if self.layer else None
        least = library.least_shift if library else 0.0
        return self.product.shifts(damping, self.settings.mode, least)

    def under(self, damping: Damping) -> Conditioning:
        return self.product.damped(self._shifts_under(damping))

    @cached_property
    def damped(self) -> Conditioning:
        return self.product.damped(self.shifts)

    @property
    def is_inverted(self) -> bool:
        return self.settings.mode is not DampingMode.FACTOR

    def working_damping(self, relative: bool) -> Damping | None:
        return self.product.working_damping(self.settings.mode, relative)
