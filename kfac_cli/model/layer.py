"""The one model of a layer or a parameter: its weight, and the curvature along each of its axes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, NamedTuple, Self

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.laws import Laws
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.views import Member

Side = Literal["A", "G"]
# A triangle is stored whole, or as its rows end to end. Some axes keep only its diagonal.
Packing = Literal["square", "rows", "diagonal"]
# The fields of an Axis that hold what a library derives from the covariance.
DERIVED_FIELDS = "eigenvectors", "eigenvalues", "inverse", "triangle"


class Role(Enum):
    """What an array's place in a checkpoint says of it."""

    WEIGHT = auto()
    STATE = auto()  # an optimiser's
    SETTING = auto()  # an optimiser's, such as its learning rate
    CONSTANT = auto()  # a mask or a trainer's bookkeeping, where Inf is meant
    UNKNOWN = auto()


@dataclass(frozen=True, eq=False)
class Entry:
    """An array as kfac names and scales it."""

    source: str
    name: str
    array: LazyArray
    stored: tuple[str, ...]  # the paths in the Store that it was made from, its own first
    stack: "Entry | None" = None
    index: int = 0  # in `stack`
    role: Role = Role.UNKNOWN
    model_name: str | None = None  # the module or parameter of the user's model that it belongs to

    @property
    def key(self) -> tuple[str, str]:
        """Its source and name, which identify its row in a report."""
        return self.source, self.name

    @property
    def whole(self) -> "Entry":
        """The stack that it is a member of, or else itself."""
        return self.stack or self

    def member(self, index: int) -> "Entry":
        """Return the matrix [n, n] at `index` of this stack [k, n, n]."""
        array = Member(self.array, index)
        return replace(self, name=f"{self.name}/{index}", array=array, stack=self, index=index)


class Library(NamedTuple):
    """The library that saved a layer, and how it damps."""

    name: str
    action: str  # what was done to the stored arrays, for the report
    mode: DampingMode = DampingMode.FACTOR
    damping: float | None = None
    least_shift: float = 0.0  # that pi damping gives a factor
    scale: float = 1.0  # what it multiplies G (x) A by, before it adds the damping
    relative: bool = False  # its users give it a damping relative to the mean eigenvalue


@dataclass(frozen=True, eq=False)
class Axis:
    """The curvature along one axis of a weight. K-FAC calls its two `A` and `G`.

    The arrays are [n, n], or [n] for the eigenvalues, and all may have a leading axis as stacks.
    """

    covariance: Entry | None = None
    side: Side | None = None
    eigenvectors: Entry | None = None  # in columns
    eigenvalues: Entry | None = None
    inverse: Entry | None = None  # the damped covariance to the power `exponent`
    exponent: float | None = None
    triangle: Entry | None = None  # PSGD's Q, where Q^T Q is applied
    packing: Packing = "square"
    damping: float | None = None  # recorded for this factor alone

    @property
    def diagonal(self) -> Entry | None:
        """The covariance, if it is diagonal and is stored as a vector [n]."""
        if self.covariance and self.covariance.array.ndim == 1:
            return self.covariance
        return None

    @property
    def derived_by_field(self) -> dict[str, Entry]:
        """The derived arrays that it has, by the name of their field."""
        entries = {name: getattr(self, name) for name in DERIVED_FIELDS}
        return {name: entry for name, entry in entries.items() if entry}

    @property
    def derived(self) -> list[Entry]:
        """The derived arrays that it has."""
        return list(self.derived_by_field.values())

    def mapped(self, change: Callable[[Entry], Entry | None]) -> Self:
        """Return this axis with each of its arrays changed, or dropped where that gives None."""
        covariance = change(self.covariance) if self.covariance else None
        derived = {name: change(entry) for name, entry in self.derived_by_field.items()}
        return replace(self, covariance=covariance, **derived)  # type: ignore[arg-type]


class Bound(Enum):
    """How far a parameter's first moment m is known to be held by its other arrays.

    Where m averages the gradient and v its square, m^2 <= B v, with B given by the two betas.
    """

    BY_ENTRY = auto()  # Adam: it holds in every entry
    IN_SUM = auto()  # SOAP: m and v are in different bases, so it holds for their sums
    BY_TRACE = auto()  # Shampoo: it holds with a factor's trace in place of the sum of v
    UNKNOWN = auto()  # m may average something else, such as a gradient that is already scaled


@dataclass(frozen=True, eq=False)
class Moments:
    """What an optimiser keeps for a parameter, apart from its curvature."""

    first: Entry | None = None  # a running mean or sum of the gradient
    second: Entry | None = None  # one of its square
    squares: tuple[Entry, ...] = ()  # further arrays that cannot be negative
    master: Entry | None = None  # the weight itself, in a wider type
    counter: Entry | None = None  # the count of steps, where that is an array
    rest: tuple[Entry, ...] = ()  # arrays of which nothing is known
    # The next three say more of arrays that are also among those above.
    peak: Entry | None = None  # Adamax's decaying maximum of the gradient's size
    like_weight: tuple[Entry, ...] = ()  # those that are known to have the weight's shape
    reduced: tuple[Entry, ...] = ()  # and those that have it with a length of 1 along one axis
    absent: str | None = None  # the path of an array that its optimiser always keeps, and it lacks
    bound: Bound = Bound.UNKNOWN
    betas: tuple[float, float] | None = None  # the decays of the first and the second moment
    epsilon: float | None = None  # where it is known to be added to the root of the second

    @property
    def judged(self) -> list[Entry]:
        """The arrays whose meaning is known."""
        entries = (self.first, self.second, *self.squares, self.master)
        return [entry for entry in entries if entry]

    def epsilon_level(self, steps: int | None) -> float:
        """Return the stored second moment whose root is epsilon, or 0 if that is not known.

        The optimiser divides it by 1 - beta2^steps first, since it starts from zero.
        """
        if not (self.epsilon and self.betas and steps):
            return 0.0
        return float(self.epsilon**2 * (1 - self.betas[1] ** steps))


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of K-FAC's, or one parameter of an optimiser's. A layout builds it, once."""

    name: str
    axes: tuple[Axis, ...]
    library: Library | None = None
    corrected: Entry | None = None  # an eigenvalue for each entry of the weight
    model_name: str | None = None  # its name in the user's model
    schedule: RefreshSchedule = field(default_factory=RefreshSchedule)
    laws: Laws = field(default_factory=Laws)
    absent: tuple[str, ...] = ()  # the names of arrays that it should have, as its fellows do
    unscaled: bool = False  # `corrected` is a sum whose count is lost
    owner: str = ""  # shared by the pieces that an optimiser cuts one parameter into
    summed_in: str | None = None  # the type of its factors' terms, if that is not their own
    weight: Entry | None = None  # its saved weight, which is not among its `entries`
    moments: Moments | None = None  # None in K-FAC, and for a parameter that has no state
    group: str = ""  # the path of the optimiser's parameter group that it is in
    settings: Mapping[str, float] = field(default_factory=dict)  # such as its learning rate
    presumed: bool = False  # only its shape says that it is a factor, so it may be a weight
    is_weight: bool = False  # it is square, and yet its name or its company says it is a weight
    is_norm: bool = False  # its one factor is a norm layer's stack F, with a member a channel
    # Half a layer is one layer with the half in another source that has the same `mate`.
    mate: Hashable = None

    @property
    def entries(self) -> list[Entry]:
        """All its curvature: the covariances, then the derived arrays."""
        return self.covariances + self.derived

    @property
    def covariances(self) -> list[Entry]:
        """Its factors, in the order of its axes."""
        return [axis.covariance for axis in self.axes if axis.covariance]

    @property
    def derived(self) -> list[Entry]:
        """Its bases, eigenvalues and roots, then its corrected eigenvalues."""
        entries = [entry for axis in self.axes for entry in axis.derived]
        if self.corrected:
            entries.append(self.corrected)
        return entries

    @property
    def mode(self) -> DampingMode:
        """How its library damps it."""
        return self.library.mode if self.library else DampingMode.FACTOR

    @property
    def sides(self) -> dict[Side, Entry]:
        """Those of K-FAC's A and G that it has."""
        return {axis.side: axis.covariance for axis in self.axes if axis.side and axis.covariance}

    @property
    def a(self) -> Entry:
        """The covariance of its inputs, [in, in]. It must have one."""
        return self.sides["A"]

    @property
    def g(self) -> Entry:
        """The covariance of its output gradients, [out, out]. It must have one."""
        return self.sides["G"]

    @property
    def is_layer(self) -> bool:
        """Whether it is K-FAC's G (x) A, and not an optimiser's parameter."""
        return any(axis.side for axis in self.axes)

    @property
    def weight_axes(self) -> tuple[Axis, ...]:
        """Its axes in the order of those of `corrected`, which for K-FAC is [out, in]."""
        return self.axes[::-1] if self.is_layer else self.axes

    def mapped(self, change: Callable[[Entry], Entry | None]) -> Self:
        """Return this layer with each of its `entries` changed, or dropped for None."""
        axes = tuple(axis.mapped(change) for axis in self.axes)
        corrected = change(self.corrected) if self.corrected else None
        return replace(self, axes=axes, corrected=corrected)

    def without_arrays(self) -> Self:
        """Return its names, schedule and settings alone, which outlive the file that it lies in."""
        return replace(self, axes=(), corrected=None, weight=None, moments=None)

    def members(self) -> list["Layer"]:
        """Return a layer for each matrix of its stacks of covariances, or else itself alone."""
        if not self.covariances or self.covariances[0].array.ndim < 3:
            return [self]
        return [self._member(k) for k in range(self.covariances[0].array.shape[0])]

    def _member(self, index: int) -> "Layer":
        axes = tuple(
            replace(axis, covariance=axis.covariance.member(index)) if axis.covariance else axis
            for axis in self.axes
        )
        return replace(self, axes=axes, name=f"{self.name}/{index}")
