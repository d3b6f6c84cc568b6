"""Turns nested objects into a tree, whether they are pickled or alive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kfac_cli.formats.binary.files import cause
from kfac_cli.limits import MAX_ARRAYS, require_nesting
from kfac_cli.model.tree import Content, Node, Unreadable

Plain = str | int | float
# An object without arrays is listed under its further names only if it has this few parts. That
# covers settings which several groups share, and keeps a web of shared lists from taking for ever.
SMALL = 64


@dataclass
class ObjectWalk:
    """Names each array by the keys, positions and attributes that lead to it."""

    # The array or the plain value that an object stands for, if any.
    leaf: Callable[[Any], Content | Plain | None]
    # (key, child) pairs. A position is an int, and the empty key adds nothing to the path.
    children: Callable[[Any], Iterable[tuple[str | int, Any]]]
    kind: Callable[[Any], str] = lambda _: ""
    # By id, the objects not to enter. They are held, so that no other gets the same id.
    barred: dict[int, Any] = field(default_factory=dict)
    visits: int = 0

    def tree(self, saved: Any) -> Node:
        self._visit(saved, root := Node(), 0)
        return root

    def _visit(self, saved: Any, node: Node, depth: int) -> None:
        self.visits += 1
        if id(saved) in self.barred:
            return
        require_nesting(depth)
        try:
            found = saved if isinstance(saved, Plain) else self.leaf(saved)
        except Exception as error:
            found = Unreadable(cause(error))
        if isinstance(found, Plain):
            node.value = found
        elif found is not None:
            node.add("", found)
        else:
            node.kind = node.kind or self.kind(saved)
            arrays, visits, self.barred[id(saved)] = node.arrays, self.visits, saved
            for key, child in self.children(saved):
                if not (isinstance(key, int) and key > MAX_ARRAYS and isinstance(child, Plain)):
                    self._visit(child, node.make(str(key)), depth + 1)
            if node.arrays > arrays or self.visits - visits <= SMALL:
                del self.barred[id(saved)]
