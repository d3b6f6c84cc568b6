"""The tree of an inert pickle."""

from collections.abc import Callable, Iterable
from typing import Any

from kfac_cli.model.arrays import UNNAMED, InMemory
from kfac_cli.model.tree import SPARSE, Content, Node, Unreadable
from kfac_cli.sources.formats.lists import written_out
from kfac_cli.sources.formats.objects import Child, ObjectWalk, Plain
from kfac_cli.sources.formats.pickles import ndarrays
from kfac_cli.sources.formats.pickles.inert import Inert, Reference, name_of
from kfac_cli.sources.formats.pickles.tensors import Storage, Tensors

SPARSE_PACKAGES = "scipy.sparse.", "sparse.", "jax.experimental.sparse.", "cupyx.scipy.sparse."
SCALARS = str, int, float, bytes, type(None)


def tree_of(saved: Any, storage: Callable[[Any], Storage]) -> Node:
    """Return the tree of `saved`, which is a value that `inert.load` gave.

    `storage` returns the bytes for a record that stands in the place of a PyTorch storage.
    """
    # The whole pickle and an object array's items are data, so any list of numbers there is too.
    ids_of_data = {id(saved)}

    def leaf(value: Any) -> Content | Plain | None:
        if isinstance(value, Reference) or name_of(value) == "_load_from_bytes":
            return storage(value).whole()
        if not isinstance(value, Inert):
            return _list_as_array(value) if id(value) in ids_of_data else None
        if _is_sparse(value):
            return SPARSE
        objects = ndarrays.object_array(value)
        if objects and objects.items and objects.shape:
            ids_of_data.update(id(item) for item in objects.items)
            return _objects_as_array(objects)
        if value.origin.startswith(("numpy.", "jax.")):
            return ndarrays.rebuilt(value)
        if _is_stdlib_float_array(value):
            return Unreadable("it is an array.array. Save np.asarray of it.")
        if value.origin.startswith("torch."):
            return tensors.rebuilt(name_of(value), value.arguments)
        return None

    tensors = Tensors(storage, leaf)
    return ObjectWalk(leaf, _children, _kind, ndarrays.unwrap_scalar).tree(saved)


def _list_as_array(value: Any) -> Content | None:
    """Return the array that nested lists of numbers spell, or None if `value` is no such list."""
    array = written_out(value, least_axes=1, number=ndarrays.unwrap_scalar)
    return None if array is None else InMemory(array, UNNAMED)


def _objects_as_array(objects: ndarrays.ObjectArray) -> Content | None:
    """Return an object array as a numeric one, or None unless each item is one number."""
    flat = written_out(objects.items, least_axes=1, number=ndarrays.unwrap_scalar)
    if flat is None or flat.ndim != 1:
        return None
    return InMemory(flat.reshape(objects.shape), UNNAMED)


def _is_sparse(record: Inert) -> bool:
    """Return whether `record` is a sparse matrix of one of SPARSE_PACKAGES."""
    maker = record
    # The oldest protocols name an object's class in an argument of the function that makes it.
    if name_of(record) == "_reconstructor" and record.arguments:
        maker = record.arguments[0]
    return str(getattr(maker, "origin", "")).startswith(SPARSE_PACKAGES)


def _is_stdlib_float_array(record: Inert) -> bool:
    """Return whether `record` is an `array.array` of floats or doubles."""
    if not record.origin.startswith("array."):
        return False
    # The type code is the first argument or the second, depending on the protocol.
    return any(str(argument) in ("f", "d") for argument in record.arguments[:2])


def _kind(value: Any) -> str:
    """Return the "module.Class" of a pickled object, and "" for a built-in container."""
    return value.origin if isinstance(value, Inert) else ""


def _children(value: Any) -> Iterable[Child]:
    """Return what lies inside a container or a pickled object, each with its key."""
    if isinstance(value, dict):
        return _named(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    if not isinstance(value, Inert):
        return ()
    objects = ndarrays.object_array(value)
    if objects is None:
        return _fields(value)
    if objects.shape:
        return enumerate(objects.items)
    return [("", objects.items[0])]


def _fields(record: Inert) -> list[Child]:
    """Return an object's items, its attributes and the arguments that it was made from."""
    children = _named(record.entries)
    state = record.state
    # An object with __slots__ pickles its state as a pair of dicts.
    if isinstance(state, tuple) and all(isinstance(half, dict | None) for half in state):
        children.extend(("", half) for half in state)
    else:
        children.append(("", state))
    arguments = record.arguments
    wraps_a_container = len(arguments) == 1 and isinstance(arguments[0], dict | list | tuple)
    if wraps_a_container:
        children.append(("", arguments[0]))
    else:
        children.extend(enumerate(arguments))
    return children


def _named(items: Iterable[tuple[Any, Any]]) -> list[Child]:
    """Return the (key, value) `items` with each key as text."""
    return [(_key_name(key, position), value) for position, (key, value) in enumerate(items)]


def _key_name(key: Any, position: int) -> str:
    """Return a mapping's `key` as text, with a tuple's items joined by dots."""
    components = key if isinstance(key, tuple) else (key,)
    values = [_plain_key(component) for component in components]
    if all(isinstance(value, SCALARS) for value in values):
        return ".".join(map(str, values))
    # Some optimisers key their state by module or by parameter, which have no name to show.
    return str(position)


def _plain_key(key: Any) -> Any:
    """Return the value of a NumPy scalar or of an enum's member. Return any other key as it is."""
    if not isinstance(key, Inert) or key.state or key.entries:
        return key
    # An enum's member is saved as `Kind(value)` or `getattr(Kind, name)`.
    if name_of(key) == "getattr" or len(key.arguments) == 1:
        return key.arguments[-1]
    return ndarrays.unwrap_scalar(key)
