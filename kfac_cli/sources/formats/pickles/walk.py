"""The tree of an inert pickle."""

from collections.abc import Callable, Iterable
from typing import Any

from kfac_cli.model.arrays import UNNAMED, InMemory
from kfac_cli.model.tree import SPARSE, Content, Node, Unreadable
from kfac_cli.sources.formats.objects import ObjectWalk, Plain, written_out
from kfac_cli.sources.formats.pickles import ndarrays
from kfac_cli.sources.formats.pickles.inert import Inert, Reference, name_of
from kfac_cli.sources.formats.pickles.tensors import Storage, Tensors

SPARSE_PACKAGES = "scipy.sparse.", "sparse.", "jax.experimental.sparse.", "cupyx.scipy.sparse."
SCALARS = str, int, float, bytes, type(None)


def tree_of(saved: Any, storage: Callable[[Any], Storage]) -> Node:
    """`storage` gives the bytes of what stands in the place of a PyTorch storage."""

    def leaf(node: Any) -> Content | Plain | None:
        if isinstance(node, Reference) or name_of(node) == "_load_from_bytes":
            return storage(node).whole()
        if not isinstance(node, Inert):
            return _written_array(node) if id(node) in data else None
        origin = node.origin
        if _is_sparse(node):
            return SPARSE
        if origin.startswith("numpy.") and (items := ndarrays.items(node)) and node.state[1]:
            data.update(id(item) for item in items)
            if (flat := written_out(items, 1, _number)) is not None and flat.ndim == 1:
                return InMemory(flat.reshape(node.state[1]), UNNAMED)
        if origin.startswith(("numpy.", "jax.")):
            return ndarrays.leaf(node)
        if origin.startswith("array.") and {"f", "d"} & {*map(str, node.arguments[:2])}:
            return Unreadable("it is an array.array. Save np.asarray of it.")
        return tensors.rebuilt(name_of(node), node.arguments) if origin[:6] == "torch." else None

    # The whole pickle and an object array's items are data, so any list of numbers there is too.
    data = {id(saved)}
    tensors = Tensors(storage, leaf)
    return ObjectWalk(leaf, _children, _kind, _number).tree(saved)


def _written_array(node: Any) -> Content | None:
    array = written_out(node, 1, _number)
    return None if array is None else InMemory(array, UNNAMED)


def _number(item: Any) -> Any:
    """The value of a NumPy scalar. Anything else stays as it is."""
    is_scalar = isinstance(item, Inert) and item.origin.startswith("numpy.")
    return ndarrays.leaf(item) if is_scalar and name_of(item) == "scalar" else item


def _is_sparse(node: Inert) -> bool:
    """The oldest protocols name an object's class in an argument of the function that makes it."""
    maker = node.arguments[0] if name_of(node) == "_reconstructor" and node.arguments else node
    return str(getattr(maker, "origin", "")).startswith(SPARSE_PACKAGES)


def _kind(node: Any) -> str:
    return node.origin if isinstance(node, Inert) else ""


def _children(node: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(node, dict):
        return [(_key(key, i), child) for i, (key, child) in enumerate(node.items())]
    if isinstance(node, list | tuple | set | frozenset):
        return enumerate(node)
    if not isinstance(node, Inert):
        return ()
    if node.origin.startswith("numpy.") and (items := ndarrays.items(node)) is not None:
        return enumerate(items) if node.state[1] else [("", items[0])]
    # An object with __slots__ pickles its state as a pair of dicts.
    paired = isinstance(node.state, tuple) and all(isinstance(s, dict | None) for s in node.state)
    wrapped = len(node.arguments) == 1 and isinstance(node.arguments[0], dict | list | tuple)
    return [
        *((_key(key, i), child) for i, (key, child) in enumerate(node.entries)),
        *(("", state) for state in (node.state if paired else [node.state])),
        *([("", node.arguments[0])] if wrapped else enumerate(node.arguments)),
    ]


def _key(key: Any, position: int) -> str:
    parts = [_plain(part) for part in (key if isinstance(key, tuple) else [key])]
    # Some optimisers key their state by module or by parameter, which have no name to show.
    return (
        ".".join(map(str, parts)) if all(isinstance(p, SCALARS) for p in parts) else str(position)
    )


def _plain(key: Any) -> Any:
    """The value of a NumPy scalar. An enum is saved as `Kind(value)` or `getattr(Kind, name)`."""
    if not isinstance(key, Inert) or key.state or key.entries:
        return key
    if key.origin.startswith("numpy.") and name_of(key) == "scalar":
        return ndarrays.leaf(key)
    member = name_of(key) == "getattr" or len(key.arguments) == 1
    return key.arguments[-1] if member else key
