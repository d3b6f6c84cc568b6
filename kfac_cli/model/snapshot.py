"""What a source holds, with a role for each array. Each stored array has exactly one place here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import Shape
from kfac_cli.model.layer import Entry, Layer, Library
from kfac_cli.model.store import Address, Stray
from kfac_cli.model.tree import NotNumbers
from kfac_cli.text import count, dims, natural, some


class Problem(NamedTuple):
    """An array, a file or a link that cannot be read."""

    name: str
    label: str
    reason: str
    stored: tuple[str, ...]
    shape: Shape | None = None
    container: bool = False  # it may have had any arrays under its name
    auxiliary: bool = False  # it is kept with a library's curvature, and is no part of it
    floats: bool = True  # may it hold real floats?
    file: str = ""  # its path, if it is a whole file of a folder

    @property
    def message(self) -> str:
        return f"{self.label}: {self.reason}"


class Text(NamedTuple):
    """What is no array of numbers."""

    name: str
    label: str
    content: NotNumbers
    stored: tuple[str, ...]
    auxiliary: bool = False

    @property
    def message(self) -> str:
        return f"{self.label}: {self.content.reason}"


@dataclass(frozen=True)
class Snapshot:
    address: Address
    libraries: tuple[Library, ...] = ()
    layers: tuple[Layer, ...] = ()
    others: tuple[Entry, ...] = ()  # plain arrays that are no curvature
    auxiliary: tuple[Entry, ...] = ()  # what is kept with a library's curvature, such as the model
    # The model's weights by parameter name. Each is also in `others`, `auxiliary` or `layers`.
    weights: Mapping[str, Entry] = field(default_factory=dict)
    texts: tuple[Text, ...] = ()
    problems: tuple[Problem, ...] = ()
    attributes: Mapping[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    strays: tuple[Stray, ...] = ()
    notes: tuple[str, ...] = ()
    named: bool = False  # the address names one array
    partial: bool = False  # the address names a part of a stored array
    step: int | None = None  # as the training loop recorded it

    @property
    def source(self) -> str:
        return self.address.text

    @cached_property
    def arrays(self) -> list[Entry]:
        """The curvature and the plain arrays, in natural order."""
        entries = [*(entry for block in self.layers for entry in block.entries), *self.others]
        return sorted(entries, key=lambda entry: natural(entry.name))

    @cached_property
    def applied(self) -> set[Entry]:
        """The derived arrays that a library's layout gave."""
        return {entry for block in self.layers if block.library for entry in block.derived}

    @property
    def subjects(self) -> list[Entry | Problem]:
        """`arrays`, and those that would be among them if they could be read."""
        return [*self.arrays, *(problem for problem in self.problems if not problem.auxiliary)]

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
        held: list[Entry | Problem | Text] = [*self.auxiliary, *self.problems, *self.texts]
        found = [
            f"{x.name} ({dims(x.array.shape)})" if isinstance(x, Entry) else x.name
            for x in self.subjects or held
        ]
        return f"{count(len(found), 'array')}: {some(found, 12)}" if found else "no arrays"


def readable(subject: Entry | Problem) -> Entry:
    if isinstance(subject, Problem):
        raise SourceError(subject.message)
    return subject
