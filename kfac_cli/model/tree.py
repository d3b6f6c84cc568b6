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
    """Something that should hold numbers, but cannot be read."""

    reason: str  # a sentence that follows the array's name
    shape: Shape | None = None
    container: bool = False  # is it a file or a group, which may have held any arrays?
    floats: bool = True  # may it hold real floats, and so a NaN that a gate must not miss?


@dataclass(frozen=True)
class NotNumbers:
    """Text or records that were saved with the matrices."""

    what: str  # such as "text"
    fetch: Callable[[], Any] | None = None  # returns the stored value, so that it can be copied

    @property
    def reason(self) -> str:
        """Return why it is not judged, as a sentence that follows its name."""
        return f"it holds {self.what}, not numbers."


class Origin(NamedTuple):
    """The file, folder or live object that a branch of the tree came from."""

    label: str  # how messages name it
    kind: str  # a file's extension, "folder" or MEMORY
    objects: bool = False  # does it hold a program's objects, and not just named arrays?


Content = LazyArray | Unreadable | NotNumbers
MEMORY = "memory"
COMPLEX = "it holds complex numbers, and kfac works on real ones. Save the real part."
SPARSE = Unreadable("it is a sparse matrix, which kfac does not read. Save matrix.toarray().")
# The fields of a Node that describe it, and do not depend on where in a tree it lies.
_FACTS = frozenset({"value", "attributes", "file", "kind", "route"})


def is_sparse_storage(keys: Collection[str]) -> bool:
    """Return whether `keys` name the arrays in which SciPy and its kin keep a sparse matrix."""
    names = set(keys)
    if {"data", "indices", "indptr"} <= names:
        return True
    has_coordinates = {"row", "col"} <= names or "coords" in names or "offsets" in names
    return has_coordinates and {"data", "shape"} <= names


def complex_numbers(shape: Shape | None) -> Unreadable:
    """Return what stands in the tree for a complex array of `shape`."""
    return Unreadable(COMPLEX, shape, floats=False)


class Node:
    """A place in the tree, which may hold an array, a plain value or further nodes.

    Iterating over it gives its children. `node["a/b"]` never raises: where nothing was saved,
    it returns an empty node that is false.
    """

    content: Content | None = None
    value: object = None  # a plain number, string or switch
    attributes: Callable[[], dict[str, Any]] | None = None  # reads HDF5's or safetensors' metadata
    file: Origin | None = None  # set on the node at which a file starts
    kind = ""  # the "module.Class" of the object that it was
    route: tuple[str, ...] = ()  # the keys that were joined into its own, if the format has them
    arrays = 0  # how many lie at or under it

    def __init__(self, key: str = "", parent: "Node | None" = None) -> None:
        self.key = key
        self.saved = True
        self.children: dict[str, Node] = {}
        self.path: str = key
        self.depth: int = 0
        # Weak, so that a tree of the caller's tensors lets go of them as soon as it is dropped.
        self._parent: weakref.ref[Node] | None = None
        if parent:
            self._parent = weakref.ref(parent)
            self.depth = parent.depth + 1
            if parent.depth:
                self.path = f"{parent.path}/{key}"

    def __bool__(self) -> bool:
        return self.saved

    def __iter__(self) -> Iterator["Node"]:
        return iter(self.children.values())

    def __getitem__(self, path: str | int) -> "Node":
        if path == "":
            return self
        node = self
        for key in str(path).split("/"):
            node = node.children.get(key) or node._absent(key)
        return node

    def _absent(self, key: str) -> "Node":
        """Return the false node that stands for a child which was not saved."""
        node = Node(key)
        node.saved = False
        if self.path:
            node.path = f"{self.path}/{key}"
        return node

    @property
    def parent(self) -> "Node":
        """Return the node above, which is a false one at the root."""
        parent = self._parent() if self._parent else None
        return parent or self._absent("..")

    @property
    def number(self) -> float | None:
        """Return its value if that is one finite number, plain or in an array, and else None."""
        value = self.value
        if isinstance(self.content, LazyArray) and self.content.size == 1:
            self.content.name_as(self.label)  # so that a damaged one is named
            value = self.content.read().item()
        if isinstance(value, int | float) and abs(value) < math.inf:
            return float(value)
        return None

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all under it, parents first."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children.values()))

    def leaves(self) -> dict[str, "Node"]:
        """Return the nodes at or under this one that have content, by their path from here."""
        return {self.path_to(node): node for node in self.walk() if node.content is not None}

    def holding(self, *keys: str) -> Iterator["Node"]:
        """Yield the nodes at or under this one that have a child with one of `keys`."""
        for node in self.walk():
            if node.children and not node.children.keys().isdisjoint(keys):
                yield node

    def path_to(self, node: "Node") -> str:
        """Return the path from here to `node`, which lies at or under this one."""
        if not self.depth:
            return node.path
        return node.path[len(self.path) + 1 :]

    @property
    def label(self) -> str:
        """Return how messages name this node: `FILE:NAME`."""
        return self.label_of("")

    def label_of(self, name: str) -> str:
        """Return `FILE:NAME` for what lies at the path `name` under this node."""
        file = self.origin.label
        path_in_file = join(self.top.path_to(self), name)
        if file and path_in_file:
            return f"{file}:{path_in_file}"
        return file or path_in_file

    @property
    def top(self) -> "Node":
        """Return the node at which this one's file starts, or else the root."""
        top = self
        while not top.file and top.parent:
            top = top.parent
        return top

    @property
    def origin(self) -> Origin:
        """Return the file, folder or live object that this node came from."""
        return self.top.file or Origin("", "")

    def make(self, path: str) -> "Node":
        """Return the node at `path`, and create it and those above it if need be."""
        if not path:
            return self
        node = self
        for key in path.split("/"):
            node = node._child(key)
        return node

    def _child(self, key: str) -> "Node":
        """Return the child `key`, and create it if need be."""
        # The limit on nesting holds once for a folder's levels, and again for a file's.
        require_nesting(self.depth // 2)
        if key not in self.children:
            self.children[key] = Node(key, self)
        return self.children[key]

    def add(self, path: str, content: Content) -> "Node":
        """Put `content` at `path` and return its node.

        A name that is taken gets `~2`, `~3` and so on, so that neither array is lost.
        """
        wanted = self.make(path)
        node = wanted
        copy_number = 1
        while node.content is not None:
            copy_number += 1
            group = wanted.parent or wanted
            node = group._child(f"{wanted.key}~{copy_number}")
        node.content = content
        node._count_new_array()
        return node

    def _count_new_array(self) -> None:
        """Add one to `arrays` here and in every node above."""
        node = self
        while node:
            node.arrays += 1
            require_count(node.arrays)
            node = node.parent

    def graft(self, other: "Node") -> None:
        """Copy the tree `other` into this one, with its root at this node."""
        node = self if other.content is None else self.add("", other.content)
        node.take_facts(other)
        for child in other:
            self._child(child.key).graft(child)

    def take_facts(self, other: "Node") -> None:
        """Copy whichever of `value`, `attributes`, `file`, `kind` and `route` `other` has set."""
        for fact in vars(other).keys() & _FACTS:
            setattr(self, fact, getattr(other, fact))

    def blank(self) -> "Node":
        """Return an empty tree whose paths start as this one's do."""
        node = Node(self.key)
        node.path = self.path
        node.depth = self.depth
        return node

    def adopt(self, other: "Node") -> None:
        """Replace this node's children with those of `other`, which `blank` returned."""
        self.children = other.children
        for child in self:
            child._parent = weakref.ref(self)
