"""Opens an object in the caller's memory as a Store: an array, a mapping or an optimiser."""

import dataclasses
import enum
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.held import is_holder
from kfac_cli.model.store import Address, Handles, Store
from kfac_cli.model.tree import MEMORY, Content, Origin, Unreadable
from kfac_cli.sources.formats import borrowed
from kfac_cli.sources.formats.binary.files import reading
from kfac_cli.sources.formats.lists import written_out
from kfac_cli.sources.formats.objects import Child, ObjectWalk, Plain


def open_object(source: Any, label: str, handles: Handles) -> Store:
    """Return the tree of `source`, whose arrays have the names that they would have if saved.

    `label` is how messages name it. A single array gets the name "array".
    """
    with reading(label):
        # A number, or lists of numbers, are one array. A tuple is a collection, such as (A, G).
        array = None if isinstance(source, tuple) else written_out(source, least_axes=0)
        walk = ObjectWalk(_leaf, _children, _kind, attributes=_attributes)
        tree = walk.tree(source if array is None else array)
    if not (tree.arrays or tree.children or isinstance(source, Mapping | list | tuple)):
        raise InvalidParameterError(
            "a source is a path, an array, a mapping or list of arrays, or an object with "
            f"state_dict(), not {type(source).__name__}."
        )
    store = Store(Address(label, ""), handles, lone=tree.content is not None)
    if store.lone:
        top = store.tree.make("array")
        top.graft(tree)
    else:
        store.tree = tree
        top = tree
    top.file = Origin(label, MEMORY, objects=True)
    return store


def live_array(values: Any) -> Content | None:
    """Return `values` as a lazy array, or why it cannot be read, or None if it is no array.

    Nothing is copied until it is read.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        return borrowed.from_torch(values.detach(), torch)
    jax = sys.modules.get("jax")
    if jax and isinstance(values, jax.Array):
        return borrowed.from_jax(values, jax)
    if isinstance(values, np.ma.MaskedArray):
        return Unreadable("it is a masked array. Give array.filled().", values.shape)
    if hasattr(type(values), "toarray"):
        return Unreadable("it is a sparse matrix. Give matrix.toarray().", values.shape)
    if hasattr(type(values), "__array__"):
        return borrowed.from_numpy(np.asarray(values))
    return None


def _leaf(value: Any) -> Content | Plain | None:
    """Return the array or the plain value that `value` stands for, or None if it is neither."""
    if isinstance(value, np.generic):
        item = value.item()
        return item if isinstance(item, Plain) else None
    if isinstance(value, enum.Enum):
        return _enum_name(value)
    # A matrix that is typed in may well be of whole numbers, which a saved list seldom is.
    if isinstance(value, list) and value and isinstance(value[0], list):
        typed_in = written_out(value, least_axes=2)
        if typed_in is not None:
            return live_array(typed_in)
    return live_array(value)


def _kind(value: Any) -> str:
    """Return the "module.Class" of `value`."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _children(value: Any) -> Iterable[Child]:
    """Return the state, the items or the attributes of `value`, each with its key."""
    if isinstance(value, type | ModuleType | FunctionType | MethodType):
        return ()
    if is_holder(value):
        return list(value.kfac_source().arrays.items())
    if callable(getattr(type(value), "state_dict", None)):
        return [("", value.state_dict())]
    if isinstance(value, Mapping):
        items = enumerate(value.items())
        return [(_key_name(key, position), child) for position, (key, child) in items]
    if isinstance(value, list | tuple | set | frozenset):
        keys = getattr(value, "_fields", range(len(value)))  # a NamedTuple has names
        return zip(keys, value, strict=True)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names]
    return list(getattr(value, "__dict__", {}).items())


def _attributes(value: Any) -> Mapping[str, Mapping[str, Any]]:
    """Return the attributes of what lies under `value`, by path."""
    return value.kfac_source().attributes if is_holder(value) else {}


def _key_name(key: Any, position: int) -> str:
    """Return a mapping's `key` as it would be named if it were saved and read.

    A key with no name to show, such as a parameter, goes by its `position`.
    """
    if isinstance(key, enum.Enum):
        return _enum_name(key)
    if isinstance(key, tuple):
        return ".".join(_key_name(component, position) for component in key)
    if isinstance(key, Plain | np.generic | bytes | None):
        return str(key)
    return str(position)


def _enum_name(member: enum.Enum) -> str:
    """Return the member's value if that is text, and else its name."""
    return member.value if isinstance(member.value, str) else member.name
