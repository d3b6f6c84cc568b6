"""Reads a pickle as data. Nothing that it names is imported or called.

Every class or function that the pickle names becomes a fresh subclass of `Inert`, so "calling" it
only records the arguments.
"""

import io
import pickle
import pickletools
from typing import Any, NamedTuple, Self

from kfac_cli.errors import SourceError


class Inert:
    """The record of an object that the pickle wanted built."""

    origin = ""  # the "module.name" that it stands for
    arguments: tuple[Any, ...]
    state: Any
    entries: list[tuple[Any, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.entries = arguments, None, list(keywords.items())
        return self

    def __call__(self, *arguments: Any) -> "Inert":
        # A method is pickled as a call to getattr, whose result is then called.
        return Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, value: Any) -> None:
        self.entries.append((len(self.entries), value))


class Reference(NamedTuple):
    """A persistent id: something that is kept outside the pickle."""

    key: Any


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.stand_ins: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        origin = f"{module}.{name}"
        if origin not in self.stand_ins:
            self.stand_ins[origin] = type("Inert", (Inert,), {"origin": origin})
        return self.stand_ins[origin]

    def persistent_load(self, key: Any) -> Reference:
        return Reference(key)


def load(data: bytes) -> Any:
    # The unpickler allocates what a length or a memo index asks for, so test those first.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
            raise SourceError("its pickle is damaged. Copy or save it again.")
    return _Unpickler(data).load()
