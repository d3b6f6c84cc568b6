"""Turns nested objects into a tree, whether they are pickled or alive."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kfac_cli.limits import MAX_ARRAYS, require_nesting
from kfac_cli.model.tree import Content, Node, Unreadable
from kfac_cli.sources.formats.binary.files import cause
from kfac_cli.sources.formats.lists import list_content

Plain = str | int | float
# A key and the object under it. A position is an int, and the empty key adds nothing to the path.
Child = tuple[str | int, Any]
# An object without arrays is listed under its further names only if it holds this few others. That
# covers settings which several groups share, and keeps a web of shared lists from taking for ever.
SMALL = 64


@dataclass
class ObjectWalk:
    """Names each array by the keys, positions and attributes that lead to it.

    A format supplies the first five fields, which say what its objects are.
    """

    # Returns the array or the plain value that an object stands for, or None for a container.
    leaf: Callable[[Any], Content | Plain | None]
    # Returns what a container holds.
    children: Callable[[Any], Iterable[Child]]
    # Returns a container's "module.Class".
    kind: Callable[[Any], str] = lambda _: ""
    # Returns the plain number that an item of a list stands for.
    number: Callable[[Any], Any] = lambda item: item
    # Returns the attributes of what lies under a container, by path, as an HDF5 file has them.
    attributes: Callable[[Any], Mapping[str, Mapping[str, Any]]] = lambda _: {}
    # By id, the objects not to enter. They are kept alive, so that no other gets the same id.
    barred: dict[int, Any] = field(default_factory=dict)
    visits: int = 0

    def tree(self, saved: Any) -> Node:
        """Return the tree of `saved` and all that it holds. A cycle is followed only once."""
        root = Node()
        self._visit(saved, root, depth=0)
        return root

    def _visit(self, saved: Any, node: Node, depth: int) -> None:
        """Put `saved` into the tree at `node`."""
        self.visits += 1
        if id(saved) in self.barred:
            return
        require_nesting(depth)
        leaf = self._as_leaf(saved, node.path)
        if isinstance(leaf, Plain):
            node.value = leaf
        elif leaf is not None:
            node.add("", leaf)
        else:
            self._enter(saved, node, depth)

    def _as_leaf(self, saved: Any, path: str) -> Content | Plain | None:
        """Return the array or the plain value that `saved` counts as, or None for a container."""
        if isinstance(saved, Plain):
            return saved
        try:
            leaf = self.leaf(saved)
            if leaf is None and isinstance(saved, list | tuple):
                return list_content(saved, path, self.number)
        except Exception as error:
            return Unreadable(cause(error))
        return leaf

    def _enter(self, container: Any, node: Node, depth: int) -> None:
        """Put the children of `container` under `node`."""
        node.kind = node.kind or self.kind(container)
        arrays_before = node.arrays
        visits_before = self.visits
        self.barred[id(container)] = container
        for key, child in self.children(container):
            # A vast list of plain values would otherwise take a node for each.
            if isinstance(key, int) and key > MAX_ARRAYS and isinstance(child, Plain):
                continue
            self._visit(child, node.make(str(key)), depth + 1)
        for path, attributes in self.attributes(container).items():
            node.make(path).attributes = partial(dict, attributes)
        has_arrays = node.arrays > arrays_before
        is_small = self.visits - visits_before <= SMALL
        if has_arrays or is_small:
            del self.barred[id(container)]
