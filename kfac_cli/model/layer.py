"""Curvature with a role for each array: a Layer for each layer, and a Axis for each of its axes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Self

from kfac_cli.choices import DampingMode
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.views import Member

Side = Literal["A", "G"]
# A triangle is stored whole, or as its rows end to end. Some axes keep only its diagonal.
Packing = Literal["square", "rows", "diagonal"]


class Role(Enum):
    """What an array's place in a checkpoint says of it."""

    WEIGHT = auto()
    STATE = auto()  # an optimiser's
    CONSTANT = auto()  # a mask or a setting, where Inf is meant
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
        return self.source, self.name

    @property
    def whole(self) -> "Entry":
        return self.stack or self

    def member(self, index: int) -> "Entry":
        name, array = f"{self.name}/{index}", Member(self.array, index)
        return replace(self, name=name, array=array, stack=self, index=index)


class Library(NamedTuple):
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
        return self.covariance if self.covariance and self.covariance.array.ndim == 1 else None

    @property
    def derived(self) -> list[Entry]:
        return [x for x in (self.eigenvectors, self.eigenvalues, self.inverse, self.triangle) if x]


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer or parameter."""

    name: str
    axes: tuple[Axis, ...]
    library: Library | None = None
    corrected: Entry | None = None  # an eigenvalue for each entry of the weight
    model_name: str | None = None  # its name in the user's model
    schedule: RefreshSchedule = field(default_factory=RefreshSchedule)
    absent: tuple[str, ...] = ()  # the names of arrays that it should have, as its fellows do
    unscaled: bool = False  # `corrected` is a sum whose count is lost
    owner: str = ""  # shared by the blocks that an optimiser cuts one parameter into
    summed_in: str | None = None  # the type of its factors' terms, if that is not their own
    weight: Entry | None = None  # its saved weight, which is not among its `entries`
    settings: Mapping[str, float] = field(default_factory=dict)  # such as its learning rate
    presumed: bool = False  # only its shape says that it is a factor, so it may be a weight
    is_weight: bool = False  # it is square, and yet its name or its company says it is a weight
    # Half a layer is one layer with the half in another source that has the same `mate`.
    mate: Hashable = None

    @property
    def entries(self) -> list[Entry]:
        return self.covariances + self.derived

    @property
    def covariances(self) -> list[Entry]:
        return [part.covariance for part in self.axes if part.covariance]

    @property
    def derived(self) -> list[Entry]:
        last = [self.corrected] if self.corrected else []
        return [entry for part in self.axes for entry in part.derived] + last

    @property
    def mode(self) -> DampingMode:
        return self.library.mode if self.library else DampingMode.FACTOR

    @property
    def sides(self) -> dict[Side, Entry]:
        return {part.side: part.covariance for part in self.axes if part.side and part.covariance}

    @property
    def is_layer(self) -> bool:
        """Is it K-FAC's G (x) A, and not an optimiser's parameter?"""
        return any(part.side for part in self.axes)

    @property
    def weight_axes(self) -> tuple[Axis, ...]:
        """The parts in the order of the axes of `corrected`, which for a layer is [out, in]."""
        return self.axes[::-1] if self.is_layer else self.axes

    def mapped(self, change: Callable[[Entry], Entry | None]) -> Self:
        """This block with each of its entries changed, or dropped for None."""

        def changed(holder: Any) -> dict[str, Any]:
            arrays = {role: x for role, x in vars(holder).items() if isinstance(x, Entry)}
            return {role: change(x) for role, x in arrays.items() if role != "weight"}

        parts = tuple(replace(part, **changed(part)) for part in self.axes)
        return replace(self, axes=parts, **changed(self))

    def members(self) -> list["Layer"]:
        """A block for each matrix of its stacks of covariances, or else itself."""
        depth = self.covariances[0].array.shape[:-2] if self.covariances else ()
        return [self._member(k) for k in range(depth[0])] if depth else [self]

    def _member(self, k: int) -> "Layer":
        parts = (replace(p, covariance=p.covariance and p.covariance.member(k)) for p in self.axes)
        return replace(self, axes=tuple(parts), name=f"{self.name}/{k}")
