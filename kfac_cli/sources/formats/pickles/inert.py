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
    arguments: tuple[Any, ...]  # those that it was called with
    state: Any  # what its `__setstate__` would have been given: usually its attributes
    entries: list[tuple[Any, Any]]  # its keyword arguments and its items, by key or position

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.entries = list(keywords.items())
        return self

    def __call__(self, *arguments: Any) -> "Inert":
        # A method is pickled as a call to getattr, whose result is then called.
        return Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, value: Any) -> None:
        """Record an item of a list or a set, under its position."""
        self.entries.append((len(self.entries), value))

    add = append


class Reference(NamedTuple):
    """A persistent id: something that is kept outside the pickle."""

    key: Any


class Unpickled(NamedTuple):
    """What one pickle holds."""

    value: Any  # built-in values and containers, with an Inert in place of any other object
    references: list[Reference]  # what it keeps outside the pickle


class _FrameTooLongError(ValueError):
    """A frame of the pickle declares more bytes than there are."""


class _Unpickler(pickle.Unpickler):
    """An unpickler that answers every name with a subclass of Inert."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, encoding="latin1")
        self.references: list[Reference] = []
        self.stand_ins: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        """Return the stand-in for `module.name`. Nothing is imported."""
        origin = f"{module}.{name}"
        if origin not in self.stand_ins:
            self.stand_ins[origin] = type("Inert", (Inert,), {"origin": origin})
        return self.stand_ins[origin]

    def persistent_load(self, key: Any) -> Any:
        """Return a Reference to what the pickle keeps outside itself under `key`, and list it."""
        # PyTorch's older format saves a module's class with its source code, which is not needed.
        if isinstance(key, tuple) and key[:1] == ("module",):
            return key[1]
        reference = Reference(key)
        self.references.append(reference)
        return reference


def load(stream: io.BytesIO) -> Unpickled:
    """Return the pickle that `stream` is at, and leave the stream at its end."""
    start = stream.tell()
    end = _require_sound(stream)
    stream.seek(start)
    unpickler = _Unpickler(stream)
    value = unpickler.load()
    stream.seek(end)
    return Unpickled(value, unpickler.references)


def _require_sound(stream: io.BytesIO) -> int:
    """Return where the pickle that `stream` is at ends. Raise SourceError if it is broken."""
    start = stream.tell()
    size = stream.seek(0, io.SEEK_END)
    stream.seek(start)
    try:
        _scan_opcodes(stream, size)
    except ValueError as error:
        ran_out = stream.tell() >= size or isinstance(error, _FrameTooLongError)
        fault = "truncated" if ran_out else "damaged"
        message = f"its pickle is {fault}. Copy or save it again."
        stream.seek(start)
        # The oldest protocols have no mark, so a text file can start as one of them does.
        if start == 0 and stream.read(1) != pickle.PROTO:
            raise OtherFormatError(message) from error
        raise SourceError(message) from error
    return stream.tell()


def _scan_opcodes(stream: io.BytesIO, size: int) -> None:
    """Step through one pickle, and raise ValueError at a length or an index that is impossible.

    The unpickler allocates whatever those ask for, so they are tested before it runs.
    """
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream), start=1):
        # joblib puts an array's bytes amid the pickle, where they would look like damage.
        if isinstance(argument, str) and argument.partition(" ")[0] == JOBLIB_MODULE:
            raise SourceError(JOBLIB)
        if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > count:
            raise ValueError("a memo index exceeds the number of objects so far")
        if opcode.name == "FRAME" and int(argument or 0) > size:
            raise _FrameTooLongError


def name_of(record: Any) -> str:
    """Return the name, less its module, of the class or function that `record` is or was made by.

    Return "" for a built-in value.
    """
    return str(getattr(record, "origin", "")).rpartition(".")[2]


def as_bytes(data: Any) -> bytes:
    """Return the bytes that `data` stands for in a pickle of any protocol.

    Protocol 2, which `torch.save` uses, writes bytes as a call that encodes a string.
    """
    if isinstance(data, Inert):
        data = data.arguments[0] if data.arguments else b""
    if isinstance(data, str):
        return data.encode("latin1")
    if isinstance(data, bytes):
        return data
    return bytes(memoryview(data))
