"""What a source holds, with a role for each array. Each stored array has exactly one place here."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from kfac_cli.choices import DampingMode
from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.model.store import Address, Stray
from kfac_cli.model.tree import NotNumbers
from kfac_cli.model.views import Member
from kfac_cli.text import count, dims, natural, some

Side = Literal["A", "G"]


class Nature(Enum):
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
    nature: Nature = Nature.UNKNOWN
    alias: str = ""  # another name that selects it

    @property
    def key(self) -> tuple[str, str]:
        return self.source, self.name

    @property
    def whole(self) -> "Entry":
        return self.stack or self

    def member(self, index: int) -> "Entry":
        name, array = f"{self.name}/{index}", Member(self.array, index)
        return replace(self, name=name, array=array, stack=self, index=index)


class Problem(NamedTuple):
    """An array, a file or a link that cannot be read."""

    name: str
    label: str
    reason: str
    stored: tuple[str, ...]
    shape: Shape | None = None
    container: bool = False  # it may have had any arrays under its name
    beside: bool = False  # it is kept with a library's curvature, and is no part of it
    floats: bool = True  # may it hold real floats?
    file: str = ""  # its path, if it is a whole file of a folder
    alias: str = ""

    @property
    def message(self) -> str:
        return f"{self.label}: {self.reason}"


class Text(NamedTuple):
    """What is no array of numbers."""

    name: str
    label: str
    content: NotNumbers
    stored: tuple[str, ...]
    beside: bool = False
    alias: str = ""

    @property
    def message(self) -> str:
        return f"{self.label}: {self.content.reason}"


class Library(NamedTuple):
    name: str
    action: str  # what was done to the stored arrays, for the report
    mode: DampingMode = DampingMode.FACTOR
    damping: float | None = None


@dataclass(frozen=True, eq=False)
class Part:
    """The curvature along one axis of a weight. K-FAC calls its two `A` and `G`."""

    covariance: Entry | None = None
    side: Side | None = None

    @property
    def entries(self) -> list[Entry]:
        return [self.covariance] if self.covariance else []


@dataclass(frozen=True, eq=False)
class Block:
    """One layer or parameter."""

    name: str
    parts: tuple[Part, ...]
    library: Library | None = None
    presumed: bool = False  # only its shape says that it is a factor, so it may be a weight
    weight: bool = False  # it is square, and yet its name or its company says that it is a weight
    # Half a layer is one layer with the half in another source that has the same `mate`.
    mate: Hashable = None

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in self.parts for entry in part.entries]

    @property
    def covariances(self) -> list[Entry]:
        return [part.covariance for part in self.parts if part.covariance]

    @property
    def mode(self) -> DampingMode:
        return self.library.mode if self.library else DampingMode.FACTOR

    @property
    def sides(self) -> dict[Side, Entry]:
        return {part.side: part.covariance for part in self.parts if part.side and part.covariance}

    def mapped(self, change: Callable[[Entry], Entry | None]) -> Self:
        """This block with each of its entries changed, or dropped for None."""

        def changed(holder: Any) -> dict[str, Any]:
            return {role: change(x) for role, x in vars(holder).items() if isinstance(x, Entry)}

        parts = tuple(replace(part, **changed(part)) for part in self.parts)
        return replace(self, parts=parts, **changed(self))

    def members(self) -> list["Block"]:
        """A block for each matrix of its stacks, or else itself."""
        depth = self.covariances[0].array.shape[:-2] if self.covariances else ()
        return [self._member(k) for k in range(depth[0])] if depth else [self]

    def _member(self, k: int) -> "Block":
        return replace(self.mapped(lambda entry: entry.member(k)), name=f"{self.name}/{k}")


@dataclass(frozen=True)
class Snapshot:
    address: Address
    libraries: tuple[Library, ...] = ()
    blocks: tuple[Block, ...] = ()
    others: tuple[Entry, ...] = ()  # plain arrays that are no curvature
    beside: tuple[Entry, ...] = ()  # what is kept with a library's curvature, such as the model
    texts: tuple[Text, ...] = ()
    problems: tuple[Problem, ...] = ()
    attributes: Mapping[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    strays: tuple[Stray, ...] = ()
    notes: tuple[str, ...] = ()
    named: bool = False  # the address names one array
    partial: bool = False  # the address names a part of a stored array

    @property
    def source(self) -> str:
        return self.address.text

    @cached_property
    def arrays(self) -> list[Entry]:
        """The curvature and the plain arrays, in natural order."""
        entries = [*(entry for block in self.blocks for entry in block.entries), *self.others]
        return sorted(entries, key=lambda entry: natural(entry.name))

    @property
    def subjects(self) -> list[Entry | Problem]:
        """`arrays`, and those that would be among them if they could be read."""
        return [*self.arrays, *(problem for problem in self.problems if not problem.beside)]

    def relative(self, name: str) -> str:
        """`name` as seen from the group that the address names."""
        if self.named and self.address.name:
            return name.rpartition("/")[2]
        return name.removeprefix(f"{self.address.name}/") if self.address.name else name

    def single(self) -> Entry:
        """The one array that this source must hold."""
        if len(self.subjects) != 1:
            raise SourceError(
                f"{self.source} holds {self.listing()}, but one array is needed. "
                f"Name it as {self.address.path}:NAME."
            )
        return readable(self.subjects[0])

    def listing(self) -> str:
        held: list[Entry | Problem | Text] = [*self.beside, *self.problems, *self.texts]
        found = [
            f"{x.name} ({dims(x.array.shape)})" if isinstance(x, Entry) else x.name
            for x in self.subjects or held
        ]
        return f"{count(len(found), 'array')}: {some(found, 12)}" if found else "no arrays"


def readable(subject: Entry | Problem) -> Entry:
    if isinstance(subject, Problem):
        raise SourceError(subject.message)
    return subject
