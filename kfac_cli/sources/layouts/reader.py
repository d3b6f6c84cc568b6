"""How a layout takes arrays from the tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.layer import Axis, Entry, Layer, Library
from kfac_cli.model.snapshot import Problem
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Divided
from kfac_cli.sources.layouts.models import Model, models_near
from kfac_cli.spelling import option
from kfac_cli.text import dims, join

CORRECTED = "corrected_eigenvalues"
RAW = f"{option('raw', True)} shows the arrays as stored."


@dataclass
class LayoutReader:
    """One place where a library's structure was found."""

    source: str
    root: Node  # where the structure starts
    scope: Node  # whatever else lies under this is only kept beside the curvature
    home: Node  # the names that the layout makes up start with this node's path
    taken: set[Node | str]  # what any reader has taken or named, as one may lie inside another
    names: Sequence[str] | None = None  # of the parameters, if the user gave them
    problems: list[Problem] = field(default_factory=list)
    owners: dict[Node, str] = field(default_factory=dict)  # the layer that each node belongs to
    weight_paths: dict[str, str] = field(default_factory=dict)  # by the path of their states
    parameters: int = 0  # how many its optimiser has

    @cached_property
    def models(self) -> list[Model]:
        return models_near(self.root, self.scope)

    def named(self, count: int) -> Sequence[str] | None:
        """The user's names, if they are for `count` parameters."""
        self.parameters = count
        return self.names if self.names and len(self.names) == count else None

    def name(self, name: str) -> str:
        return join(self.home.path, name)

    def take(
        self, *nodes: Node, name: str | None = None, array: Content | None = None
    ) -> Entry | None:
        """The array at the first of `nodes`, or else `array`, which was made from them all.

        It goes by its path unless it is given a `name`. What is unreadable becomes a problem.
        """
        content = nodes[0].content if array is None else array
        if content is None or nodes[0] in self.taken:
            return None
        self.taken.add(nodes[0])
        label = nodes[0].label if name is None else self.home.label_of(name)
        name, stored = nodes[0].path if name is None else self.name(name), (n.path for n in nodes)
        while name in self.taken:
            name += "~2"
        self.taken.add(name)
        if isinstance(content, LazyArray):
            content.name_as(label)
            return Entry(self.source, name, content, tuple(stored))
        self.problems.append(Problem(name, label, content.reason, tuple(stored)))
        return None

    def square(
        self, *nodes: Node, name: str | None = None, array: Content | None = None
    ) -> Entry | None:
        """As `take`, for what must be a square matrix."""
        array = nodes[0].content if array is None else array
        if isinstance(array, LazyArray) and not (array.size and array.shape == array.shape[:1] * 2):
            array = Unreadable(f"it must be a square matrix, but is {dims(array.shape)}. {RAW}")
        return self.take(*nodes, name=name, array=array)

    def matrices(self, node: Node) -> Entry | None:
        """As `square`, where a stack will do."""
        stack = isinstance(node.content, LazyArray) and is_square(node.content.shape)
        return self.take(node) if stack else self.square(node)

    def layer(
        self, module: str, a: Entry | Axis | None, g: Entry | Axis | None, **more: Any
    ) -> Layer:
        """A K-FAC layer, G (x) A. `more` are further fields of its Layer."""
        a, g = (x if isinstance(x, Axis) else Axis(x) for x in (a, g))
        parts = replace(a, side="A"), replace(g, side="G")
        more.setdefault("model_name", module or None)
        return Layer(self.name(module), parts, **more)


class Layout(Protocol):
    def find(self, tree: Node) -> Iterable[Node]: ...

    def read(self, reader: LayoutReader) -> tuple[Library, list[Layer]]: ...


def per_sample(total: Node | Content, count: Node, place: str = "") -> Content | None:
    """A sum over samples, divided by `count`. `place` is the file that the count belongs in."""
    sums, place = total.content if isinstance(total, Node) else total, place or count.path
    if not isinstance(sums, LazyArray):
        return sums
    if isinstance(count.content, Unreadable):
        return Unreadable(f"its count is in {place}, but {count.content.reason}")
    if not count:
        return Unreadable(
            f"its count is missing from {place}, so its scale is unknown. "
            f"Restore that, or read the sums with {option('raw', True)}."
        )
    if (number := count.number or 0) <= 0:
        return Unreadable(
            f"its count in {place} is no positive number, so no samples were recorded."
        )
    return Divided(sums, number)


def with_absences(blocks: list[Layer]) -> list[Layer]:
    """Marks the layers that lack a basis or corrected eigenvalues where others have theirs."""

    def roles(block: Layer) -> dict[str, bool]:
        bases = {f"Q{part.side}": bool(part.eigenvectors) for part in block.axes}
        return bases | {CORRECTED: bool(block.corrected)}

    usual = {role for block in blocks for role, held in roles(block).items() if held}
    return [
        replace(
            b,
            absent=tuple(
                join(b.name, r) for r, held in roles(b).items() if r in usual and not held
            ),
        )
        for b in blocks
    ]


def whole_number(node: Node) -> int | None:
    return None if (number := node.number) is None or number < 0 else int(number)
