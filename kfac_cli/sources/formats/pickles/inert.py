"""Reads a pickle as data. Nothing that it names is imported or called.

Every class or function that the pickle names becomes a fresh subclass of `Inert`, so "calling" it
only records the arguments.
"""

import io
import pickle
import pickletools
from typing import Any, NamedTuple, Self

from kfac_cli.errors import SourceError
from kfac_cli.sources.formats.binary.files import OtherFormatError
from kfac_cli.sources.formats.foreign import JOBLIB, JOBLIB_MODULE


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

    add = append


class Reference(NamedTuple):
    """A persistent id: something that is kept outside the pickle."""

    key: Any


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, encoding="latin1")
        self.references: list[Reference] = []
        self.stand_ins: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        origin = f"{module}.{name}"
        if origin not in self.stand_ins:
            self.stand_ins[origin] = type("Inert", (Inert,), {"origin": origin})
        return self.stand_ins[origin]

    def persistent_load(self, key: Any) -> Any:
        # PyTorch's older format saves a module's class with its source code, which is not needed.
        if isinstance(key, tuple) and key[:1] == ("module",):
            return key[1]
        self.references.append(Reference(key))
        return self.references[-1]


def load(stream: io.BytesIO) -> tuple[Any, list[Reference]]:
    """The next object in `stream`, and what it keeps outside its pickle."""
    start, size = stream.tell(), stream.seek(0, io.SEEK_END)
    stream.seek(start)
    # The unpickler allocates what a length or a memo index asks for, so test those first.
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            # joblib puts an array's bytes amid the pickle, where they would look like damage.
            if isinstance(argument, str) and argument.partition(" ")[0] == JOBLIB_MODULE:
                raise SourceError(JOBLIB)
            most = {"PUT": count + 1, "LONG_BINPUT": count + 1, "FRAME": size}.get(opcode.name)
            if most is not None and int(argument or 0) > most:
                raise ValueError(opcode.name)
    except ValueError as error:
        fault = "truncated" if stream.tell() >= size or error.args == ("FRAME",) else "damaged"
        stream.seek(start)
        # The oldest protocols have no mark, so a text file can start as one of them does.
        kind = SourceError if start or stream.read(1) == pickle.PROTO else OtherFormatError
        raise kind(f"its pickle is {fault}. Copy or save it again.") from error
    end = stream.tell()
    stream.seek(start)
    saved = (unpickler := _Unpickler(stream)).load()
    stream.seek(end)
    return saved, unpickler.references


def name_of(node: Any) -> str:
    """The last part of the name of a class or a function, or of the one that made an object."""
    return str(getattr(node, "origin", "")).rpartition(".")[2]


def as_bytes(data: Any) -> bytes:
    """Protocol 2, which `torch.save` uses, writes bytes as a call that encodes a string."""
    if isinstance(data, Inert):
        data = data.arguments[0] if data.arguments else b""
    if isinstance(data, str):
        return data.encode("latin1")
    return data if isinstance(data, bytes) else bytes(memoryview(data))
