"""PyTorch's zip checkpoints: `<name>/data.pkl`, and each storage's bytes in `<name>/data/<key>`."""

from collections.abc import Iterable
from typing import Any

from kfac_cli.arrays import LazyArray
from kfac_cli.io import inert_pickle
from kfac_cli.io.archive import ZipMember
from kfac_cli.io.contents import Contents, Unreadable, cause
from kfac_cli.io.inert_pickle import Inert, Reference
from kfac_cli.io.tensors import Tensors
from kfac_cli.limits import require_header, require_nesting
from kfac_cli.text import join

SCALARS = str, int, float, bytes, type(None)


def root(members: list[ZipMember]) -> str | None:
    """The folder that holds the checkpoint's records, if the archive is a checkpoint."""
    names = (m.name for m in members if m.name.partition("/")[2] == "data.pkl")
    return next((name.removesuffix("data.pkl") for name in names), None)


def read(members: list[ZipMember], folder: str) -> Contents:
    # PyTorch can be told to write no checksums, and does not test them when it loads.
    records = {m.name.removeprefix(folder): m._replace(checked=False) for m in members}
    require_header(records["data.pkl"].size)
    walk = _Walk(Tensors(records))
    walk.visit(inert_pickle.load(records["data.pkl"].read()), "", 0)
    return walk.found


class _Walk:
    """Names each tensor by the keys, indices and attributes that lead to it."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.found = tensors, Contents()
        self.ancestors: set[int] = set()
        self.barren: set[int] = set()

    def visit(self, node: Any, path: str, depth: int) -> None:
        if id(node) in self.ancestors or id(node) in self.barren:
            return
        require_nesting(depth)
        if isinstance(node, Inert) and (array := self._array(node)) is not None:
            self.found.add(path, array)
            return
        before = len(self.found.arrays)
        self.ancestors.add(id(node))
        for key, child in _children(node):
            if key is not None and not isinstance(key, int):
                self.found.values[join(path, key)] = self.tensors.scalar(child)
            if not isinstance(child, SCALARS):
                self.visit(child, path if key is None else join(path, str(key)), depth + 1)
        self.ancestors.remove(id(node))
        # A shared object is listed under each of its names, but only if it holds an array.
        if len(self.found.arrays) == before:
            self.barren.add(id(node))

    def _array(self, node: Inert) -> LazyArray | None:
        try:
            return self.tensors.array(node)
        except Exception as error:
            return Unreadable(cause(error))


def _children(node: Any) -> Iterable[tuple[str | int | None, Any]]:
    """(key, child) pairs. A position is an int, and None adds nothing to the path."""
    if isinstance(node, dict):
        return [(_key(key, i), child) for i, (key, child) in enumerate(node.items())]
    if isinstance(node, list | tuple | set | frozenset) and not isinstance(node, Reference):
        return enumerate(node)
    if not isinstance(node, Inert):
        return ()
    # An object with __slots__ pickles its state as a pair of dicts.
    paired = isinstance(node.state, tuple) and all(isinstance(s, dict | None) for s in node.state)
    wrapped = len(node.arguments) == 1 and isinstance(node.arguments[0], dict | list | tuple)
    return [
        *((_key(key, i), child) for i, (key, child) in enumerate(node.entries)),
        *((None, state) for state in (node.state if paired else [node.state])),
        *([(None, node.arguments[0])] if wrapped else enumerate(node.arguments)),
    ]


def _key(key: Any, position: int) -> str:
    if isinstance(key, tuple) and all(isinstance(part, SCALARS) for part in key):
        return ".".join(map(str, key))
    # Some optimisers key their state by module or by parameter, which have no name to show.
    return str(key) if isinstance(key, SCALARS) else str(position)
