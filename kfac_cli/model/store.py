"""An open source, and the handles that it owns."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from kfac_cli.model.tree import Node

T = TypeVar("T")


class Address(NamedTuple):
    text: str  # as the user wrote it
    path: str
    name: str = ""  # of an array or a group inside
    matched: tuple[str, ...] | None = None  # what a glob's wildcards stood for


class Handles:
    """Open files and the like, made on first use and closed together."""

    def __init__(self) -> None:
        self._lock, self._held = threading.RLock(), defaultdict[object, dict[Hashable, Any]](dict)

    def get(self, make: Callable[..., T], *arguments: Hashable, keep: int | None = None) -> T:
        """`make(*arguments)`, made once. Past the last `keep`, one lasts only while it is used."""
        with self._lock:
            held = self._held[make]
            made: T = held.pop(arguments) if arguments in held else make(*arguments)
            held[arguments] = made
            if keep and len(held) > keep:
                del held[next(iter(held))]
            return made

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._held:
            for made in self._held.popitem()[1].values():
                if hasattr(made, "close"):
                    made.close()


class Stray(NamedTuple):
    """A file in a folder that is no array file."""

    name: str
    path: str
    reason: str


@dataclass
class Store:
    """Its arrays can be read until its `with` block ends."""

    address: Address
    handles: Handles
    tree: Node = field(default_factory=Node)
    lone: bool = False  # one nameless array
    strays: list[Stray] = field(default_factory=list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.handles.__exit__()
