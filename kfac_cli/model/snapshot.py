"""What a source holds, with a role for each array. Each stored array has exactly one place here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.model.arrays import Shape
from kfac_cli.model.layer import Entry, Layer, Library
from kfac_cli.model.recording import recorded_arrays
from kfac_cli.model.records import Records
from kfac_cli.model.store import Address, Stray
from kfac_cli.model.tree import NotNumbers
from kfac_cli.text import count, dims, natural, some

# How many arrays a message names when it says what a source holds.
MOST_LISTED = 12

# Plain values by name, under what keeps them: "param_groups", or a library's name.
SavedSettings = dict[str, dict[str, Any]]


class Problem(NamedTuple):
    """An array, a file or a link that cannot be read."""

    name: str
    label: str  # how messages name it, as FILE:NAME
    reason: str
    stored: tuple[str, ...]  # the paths in the Store that it stands for, its own first
    shape: Shape | None = None
    container: bool = False  # it may have had any arrays under its name
    auxiliary: bool = False  # it is kept with a library's curvature, and is no part of it
    floats: bool = True  # it may hold real floats
    file: str = ""  # its path, if it is a whole file of a folder

    @property
    def message(self) -> str:
        """Return the sentence that says what cannot be read, and why."""
        return f"{self.label}: {self.reason}"


class Text(NamedTuple):
    """Something stored that is no array of numbers, such as a string."""

    name: str
    label: str
    content: NotNumbers
    stored: tuple[str, ...]
    auxiliary: bool = False

    @property
    def message(self) -> str:
        """Return the sentence that says what it holds in place of numbers."""
        return f"{self.label}: {self.content.reason}"


@dataclass(frozen=True)
class Snapshot:
    """One source, as every command sees it. An array's values are read only when they are needed.

    Each stored array is in just one of `layers`, `others`, `auxiliary`, `texts` and `problems`.
    """

    address: Address
    libraries: tuple[Library, ...] = ()  # those whose layouts were found
    layers: tuple[Layer, ...] = ()
    others: tuple[Entry, ...] = ()  # plain arrays that are no curvature
    auxiliary: tuple[Entry, ...] = ()  # what is kept with a library's curvature, such as the model
    # The model's parameters, biases included, by name. Those of two models that share a name go by
    # their paths. Each is also in `others`, `auxiliary` or `layers`.
    weights: Mapping[str, Entry] = field(default_factory=dict)
    # Every parameter of every optimiser, or each piece of one. Those with curvature are also in
    # `layers`. Their moments are also in `others` or `auxiliary`.
    parameters: tuple[Layer, ...] = ()
    texts: tuple[Text, ...] = ()
    problems: tuple[Problem, ...] = ()
    # For each path that has attributes, a function that reads them.
    attributes: Mapping[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    strays: tuple[Stray, ...] = ()  # the files of a folder that are in no format that kfac reads
    notes: tuple[str, ...] = ()  # what the user should know of how the source was read
    named: bool = False  # the address names one array
    partial: bool = False  # the address names a part of a stored array
    has_given_names: bool = False  # the user listed the names of the optimiser's parameters
    step: int | None = None  # as the training loop recorded it
    # Reads the loss, the settings and the like that the training loop recorded.
    records: Callable[[], Records] = Records
    # Reads the settings that an optimiser or a library saved.
    settings: Callable[[], SavedSettings] = dict

    @property
    def source(self) -> str:
        """Return what reports call this source."""
        return self.address.text

    @cached_property
    def arrays(self) -> list[Entry]:
        """Return the layers' arrays and the `others`, in natural order."""
        curvature = [entry for layer in self.layers for entry in layer.entries]
        return sorted([*curvature, *self.others], key=lambda entry: natural(entry.name))

    @cached_property
    def applied(self) -> set[Entry]:
        """Return the derived arrays that a library's layout gave, such as its inverses."""
        from_libraries = [layer for layer in self.layers if layer.library]
        return {entry for layer in from_libraries for entry in layer.derived}

    @property
    def subjects(self) -> list[Entry | Problem]:
        """Return `arrays`, and the problems that would be among them if they could be read."""
        unreadable = [problem for problem in self.problems if not problem.auxiliary]
        return [*self.arrays, *unreadable]

    @cached_property
    def is_recording(self) -> bool:
        """Return whether it holds recorded modules, and no curvature."""
        return not self.layers and bool(recorded_arrays(entry.name for entry in self.others))

    def relative(self, name: str) -> str:
        """Return `name` as seen from the group that the address names: `A` for `fc1/A` in `fc1`.

        If the address names one array, that goes by the last part of its name.
        """
        if not self.address.name:
            return name
        if self.named:
            return name.rpartition("/")[2]
        return name.removeprefix(f"{self.address.name}/")

    def single(self) -> Entry:
        """Return the source's only array, or raise SourceError if it has no such readable one."""
        subjects = self.subjects
        if len(subjects) != 1:
            raise SourceError(
                f"{self.source} holds {self.listing()}, but one array is needed. "
                f"Name it as {self.address.path}:NAME."
            )
        return readable(subjects[0])

    def listing(self) -> str:
        """Return what the source holds, for a message: "2 arrays: fc1/A (3x3), fc1/G (2x2)"."""
        items: list[Entry | Problem | Text] = [*self.subjects]
        if not items:
            items = [*self.auxiliary, *self.problems, *self.texts]
        if not items:
            return "no arrays"
        descriptions = [_name_and_shape(item) for item in items]
        return f"{count(len(items), 'array')}: {some(descriptions, MOST_LISTED)}"


def readable(subject: Entry | Problem) -> Entry:
    """Return `subject` if it is an array, and raise its SourceError if it is a Problem."""
    if isinstance(subject, Problem):
        raise SourceError(subject.message)
    return subject


def _name_and_shape(item: Entry | Problem | Text) -> str:
    if isinstance(item, Entry):
        return f"{item.name} ({dims(item.array.shape)})"
    return item.name
