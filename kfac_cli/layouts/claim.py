"""How a layout takes arrays from the tree."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Block, Entry, Library, Part, Problem
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.model.views import Divided
from kfac_cli.spelling import option
from kfac_cli.text import dims, join

RAW = f"{option('raw', True)} shows the arrays as stored."


@dataclass
class Claim:
    """One place where a library's structure was found."""

    source: str
    root: Node  # where the structure starts
    scope: Node  # whatever else lies under this is only kept beside the curvature
    home: Node  # the names that the layout makes up start with this node's path
    taken: set[Node | str]  # what any claim has taken or named, as one may lie inside another
    problems: list[Problem] = field(default_factory=list)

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
            content.label = label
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

    def layer(self, module: str, a: Entry | None, g: Entry | None) -> Block:
        """A K-FAC layer, G (x) A."""
        return Block(self.name(module), (Part(a, "A"), Part(g, "G")))


class Layout(Protocol):
    def find(self, tree: Node) -> Iterable[Node]: ...

    def read(self, claim: Claim) -> tuple[Library, list[Block]]: ...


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
