"""What a layout is, and how it takes arrays from the tree. `docs/layouts.md` has an example."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.layer import Axis, Entry, Layer, Library, Side
from kfac_cli.model.snapshot import Problem
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Divided
from kfac_cli.sources.layouts.models import Model, models_near
from kfac_cli.spelling import option
from kfac_cli.text import dims, join

# What kfac calls EK-FAC's eigenvalues within a layer.
CORRECTED = "corrected_eigenvalues"
RAW_ADVICE = f"{option('raw', True)} shows the arrays as stored."


class Layout(Protocol):
    """How one library saves its curvature. A module with these two functions is a Layout."""

    def find(self, tree: Node) -> Iterable[Node]:
        """Yield each node at or under `tree` where the library's structure starts."""

    def read(self, reader: "LayoutReader") -> tuple[Library, list[Layer]]:
        """Return the library, and the layers that lie under `reader.root`."""


@dataclass
class Taken:
    """What the readers of a source have used. They share it, as one may lie inside another."""

    nodes: set[Node] = field(default_factory=set)
    names: set[str] = field(default_factory=set)

    def unique_name(self, name: str) -> str:
        """Reserve and return `name`, with `~2` added for as long as it is in use."""
        while name in self.names:
            name += "~2"
        self.names.add(name)
        return name


@dataclass
class LayoutReader:
    """Makes entries and layers from one place where a library's structure was found."""

    source: str
    root: Node  # where the structure starts
    scope: Node  # whatever else lies under this is auxiliary to the curvature
    home: Node  # the names that the layout makes up start with this node's path
    taken: Taken
    user_names: Sequence[str] | None = None  # of the parameters, if the user gave them

    # The rest is filled in while the layout reads.
    problems: list[Problem] = field(default_factory=list)
    model_names: dict[Node, str] = field(default_factory=dict)  # the parameter of each node
    weight_paths: dict[str, str] = field(default_factory=dict)  # by the path of their states
    parameter_count: int = 0

    @cached_property
    def models(self) -> list[Model]:
        """Return the models whose state dicts are saved with this structure."""
        return models_near(self.root, self.scope)

    def names_for(self, count: int) -> Sequence[str] | None:
        """Record that there are `count` parameters, and return the user's names if they fit."""
        self.parameter_count = count
        if self.user_names and len(self.user_names) == count:
            return self.user_names
        return None

    def full_name(self, name: str) -> str:
        """Return a name that the layout made up, such as `fc1/A`, as the whole source knows it."""
        return join(self.home.path, name)

    def take(
        self, *nodes: Node, name: str | None = None, array: Content | None = None
    ) -> Entry | None:
        """Return an entry for the array at the first of `nodes`, or for `array` if that is given.

        `nodes` are all that `array` was made from. The entry goes by the first one's path, unless
        it is given a `name`. The result is None if there is no array, if it is already taken, or if
        it is unreadable. The last of these is recorded in `problems`.
        """
        node = nodes[0]
        content = node.content if array is None else array
        if content is None or node in self.taken.nodes:
            return None
        self.taken.nodes.add(node)

        if name is None:
            label = node.label
            unique_name = self.taken.unique_name(node.path)
        else:
            label = self.home.label_of(name)
            unique_name = self.taken.unique_name(self.full_name(name))
        stored = tuple(each.path for each in nodes)

        if not isinstance(content, LazyArray):
            self.problems.append(Problem(unique_name, label, content.reason, stored))
            return None
        content.name_as(label)
        return Entry(self.source, unique_name, content, stored)

    def square(
        self, *nodes: Node, name: str | None = None, array: Content | None = None
    ) -> Entry | None:
        """Return an entry as `take` does, where any shape but [n, n] is a problem."""
        content = nodes[0].content if array is None else array
        if isinstance(content, LazyArray) and not (content.ndim == 2 and is_square(content.shape)):
            shape = dims(content.shape)
            content = Unreadable(f"it must be a square matrix, but is {shape}. {RAW_ADVICE}")
        return self.take(*nodes, name=name, array=content)

    def matrices(self, node: Node) -> Entry | None:
        """Return an entry as `square` does, where a stack [k, n, n] is allowed too."""
        if isinstance(node.content, LazyArray) and is_square(node.content.shape):
            return self.take(node)
        return self.square(node)

    def layer(
        self, module: str, a: Entry | Axis | None, g: Entry | Axis | None, **fields: Any
    ) -> Layer:
        """Return the K-FAC layer G (x) A of `module`. `fields` are further fields of the Layer.

        Each side is its factor alone, or an Axis that also has what is derived from it.
        """
        fields.setdefault("model_name", module or None)
        return Layer(self.full_name(module), (_as_side(a, "A"), _as_side(g, "G")), **fields)


def _as_side(given: Entry | Axis | None, side: Side) -> Axis:
    if isinstance(given, Axis):
        return replace(given, side=side)
    return Axis(given, side)


def per_sample(total: Node | Content, count: Node, count_file: str = "") -> Content | None:
    """Return the sum `total` divided by the number at `count`, or Unreadable if that is unusable.

    `count_file` is how messages name the count's place, where its path would not do.
    A `total` that is no readable array is returned as it is.
    """
    sums = total.content if isinstance(total, Node) else total
    if not isinstance(sums, LazyArray):
        return sums

    place = count_file or count.path
    if isinstance(count.content, Unreadable):
        return Unreadable(f"its count is in {place}, but {count.content.reason}")
    if not count:
        return Unreadable(
            f"its count is missing from {place}, so its scale is unknown. "
            f"Restore that, or read the sums with {option('raw', True)}."
        )
    samples = count.number
    if samples is None or samples <= 0:
        return Unreadable(
            f"its count in {place} is no positive number, so no samples were recorded."
        )
    return Divided(sums, samples)
