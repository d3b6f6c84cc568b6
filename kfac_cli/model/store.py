"""An open source, and the handles that it owns."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from kfac_cli.model.tree import Node

T = TypeVar("T")


class Address(NamedTuple):
    """Where a source lies: `run.h5:layers/fc` has the path `run.h5` and the name `layers/fc`."""

    text: str  # as the user wrote it
    path: str
    name: str = ""  # of an array or a group inside
    matched: tuple[str, ...] | None = None  # what a glob's wildcards stood for


class Bundle(NamedTuple):
    """Some of a folder's files and subfolders, which are opened as if it held no others."""

    folder: str
    # What the arrays of each go by, by its path from `folder`. One whose name is empty is opened
    # as it would be alone, and the others are then only its records.
    names: Mapping[str, str]


class Handles:
    """A cache of open files and the like, which are closed together when its `with` block ends."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # For each function, its results by their arguments, the most recently used last.
        self._caches: defaultdict[object, dict[Hashable, Any]] = defaultdict(dict)

    def get(self, make: Callable[..., T], *arguments: Hashable, keep: int | None = None) -> T:
        """Return `make(*arguments)`, which is called only if its result is not in the cache.

        With `keep`, only so many of `make`'s most recently used results stay in the cache. An
        older one is dropped but not closed, since another thread may still be using it.
        """
        with self._lock:
            cache = self._caches[make]
            handle: T = cache.pop(arguments) if arguments in cache else make(*arguments)
            cache[arguments] = handle
            if keep and len(cache) > keep:
                oldest = next(iter(cache))
                del cache[oldest]
            return handle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._caches:
            _make, cache = self._caches.popitem()
            for handle in cache.values():
                if hasattr(handle, "close"):
                    handle.close()


class Stray(NamedTuple):
    """A file in a folder that is no array file."""

    name: str  # what its arrays would have been listed under
    path: str
    reason: str  # why it was passed over


@dataclass
class Store:
    """An open file, folder or live object. Its arrays can be read until its `with` block ends."""

    address: Address
    handles: Handles
    tree: Node = field(default_factory=Node)
    lone: bool = False  # does it hold just one nameless array?
    strays: list[Stray] = field(default_factory=list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.handles.__exit__()
