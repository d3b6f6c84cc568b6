"""What was saved, as a tree of arrays and plain values. Formats build it and layouts read it."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kfac_cli.limits import require_count, require_nesting
from kfac_cli.model.arrays import LazyArray, Shape
from kfac_cli.text import join


@dataclass(frozen=True)
class Unreadable:
    """Something that should hold numbers. A `container`, such as a file, may have held any."""

    reason: str
    shape: Shape | None = None
    container: bool = False
    floats: bool = True  # may it hold real floats, and so a NaN that a gate must not miss?


@dataclass(frozen=True)
class NotNumbers:
    """Text or records kept beside the matrices. `fetch` gives the stored value, for copying."""

    what: str
    fetch: Callable[[], Any] | None = None

    @property
    def reason(self) -> str:
        return f"it holds {self.what}, not numbers."


class Origin(NamedTuple):
    """The file, folder or live object that a part of the tree came from."""

    label: str  # how messages name it
    kind: str  # a file's extension, "folder" or MEMORY
    objects: bool = False  # does it hold a program's objects, and not just named arrays?


Content = LazyArray | Unreadable | NotNumbers
MEMORY = "memory"
COMPLEX = "it holds complex numbers, and kfac works on real ones. Save the real part."


SPARSE = Unreadable("it is a sparse matrix, which kfac does not read. Save matrix.toarray().")


def is_sparse_storage(keys: Collection[str]) -> bool:
    """Are these the names under which SciPy and its kin keep the parts of a sparse matrix?"""
    held = set(keys)
    if {"data", "indices", "indptr"} <= held:
        return True
    places = {"row", "col"} <= held or "coords" in held or "offsets" in held
    return places and {"data", "shape"} <= held


def complex_numbers(shape: Shape | None) -> Unreadable:
    return Unreadable(COMPLEX, shape, floats=False)


class Node:
    """A place in the tree. `node["a/b"]` is empty and false where nothing was saved."""

    content: Content | None = None
    value: object = None  # a plain number, string or switch
    attributes: Callable[[], dict[str, Any]] | None = None
    file: Origin | None = None  # where one starts
    kind = ""  # the "module.Class" of the object that it was
    route: tuple[str, ...] = ()  # the keys that were joined into its own, if the format has them
    arrays = 0  # how many lie at or under it

    def __init__(self, key: str = "", parent: "Node | None" = None) -> None:
        self.key, self.saved, self.children = key, True, dict[str, Node]()
        self.path: str = f"{parent.path}/{key}" if parent and parent.depth else key
        self.depth: int = parent.depth + 1 if parent else 0
        # Weak, so that a tree of the caller's tensors lets go of them as soon as it is dropped.
        self._parent = parent and weakref.ref(parent)

    def __bool__(self) -> bool:
        return self.saved

    def __iter__(self) -> Iterator["Node"]:
        return iter(self.children.values())

    def __getitem__(self, path: str | int) -> "Node":
        node = self
        for key in str(path).split("/") if path != "" else ():
            node = node.children.get(key) or node._absent(key)
        return node

    def _absent(self, key: str) -> "Node":
        node = Node(key)
        node.saved, node.path = False, f"{self.path}/{key}" if self.path else key
        return node

    @property
    def parent(self) -> "Node":
        return (self._parent and self._parent()) or self._absent("..")

    @property
    def number(self) -> float | None:
        """Its value if that is one finite number, whether plain or in an array."""
        value = self.value
        if isinstance(self.content, LazyArray) and self.content.size == 1:
            self.content.name_as(self.label)  # so that a damaged one is named
            value = self.content.read().item()
        return float(value) if isinstance(value, int | float) and abs(value) < math.inf else None

    def walk(self) -> Iterator["Node"]:
        """This node and all under it, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children.values())

    def leaves(self) -> dict[str, "Node"]:
        """The nodes that have content, by their path from here."""
        return {self.path_to(node): node for node in self.walk() if node.content is not None}

    def holding(self, *keys: str) -> Iterator["Node"]:
        """The nodes at or under this one that have a child with one of `keys`."""
        return (n for n in self.walk() if n.children and not n.children.keys().isdisjoint(keys))

    def path_to(self, node: "Node") -> str:
        return node.path[len(self.path) + 1 if self.depth else 0 :]

    @property
    def label(self) -> str:
        return self.label_of("")

    def label_of(self, name: str) -> str:
        """`FILE:NAME` for something under this node."""
        return ":".join(filter(None, [self.origin.label, join(self.top.path_to(self), name)]))

    @property
    def top(self) -> "Node":
        """Where the file that it lies in starts."""
        top = self
        while not top.file and top.parent:
            top = top.parent
        return top

    @property
    def origin(self) -> Origin:
        return self.top.file or Origin("", "")

    def make(self, path: str) -> "Node":
        """The node at `path`, made if need be."""
        node = self
        for key in path.split("/") if path else ():
            node = node._child(key)
        return node

    def _child(self, key: str) -> "Node":
        require_nesting(self.depth // 2)  # a folder's levels, and then a file's
        return self.children.get(key) or self.children.setdefault(key, Node(key, self))

    def add(self, path: str, content: Content) -> "Node":
        """Add an array. A name that is taken gets a `~2`, so that neither array is lost."""
        node = self.make(path)
        above, key, copy = node.parent or node, node.key, 1
        while node.content is not None:
            node = above._child(f"{key}~{(copy := copy + 1)}")
        node.content, counted = content, node
        while counted:
            counted.arrays += 1
            require_count(counted.arrays)
            counted = counted.parent
        return node

    def graft(self, other: "Node") -> None:
        """Take in a copy of the tree `other`."""
        node = self if other.content is None else self.add("", other.content)
        node.take_facts(other)
        for child in other:
            self._child(child.key).graft(child)

    def take_facts(self, other: "Node") -> None:
        for fact in vars(other).keys() & {"value", "attributes", "file", "kind", "route"}:
            setattr(self, fact, getattr(other, fact))

    def blank(self) -> "Node":
        """An empty tree whose paths start as this one's do."""
        node = Node(self.key)
        node.path, node.depth = self.path, self.depth
        return node

    def adopt(self, other: "Node") -> None:
        """Take the children of `other`, which began `blank`, in place of its own."""
        self.children = other.children
        for child in self:
            child._parent = weakref.ref(self)
