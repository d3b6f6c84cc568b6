"""Declares an option once, for the command line, the config file and Python.

An option is a field of a frozen dataclass that derives from `Options`:

    @dataclass(frozen=True, kw_only=True)
    class Limiting(Options):
        max_condition: float | None = declare(None, "The limit.", metavar="K", least=1)

That gives the flag `--max-condition K` and the keyword `max_condition`, and with `config=` the
key `max-condition`. A command's options are a class that inherits from the groups that it takes.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum, StrEnum, auto
from types import UnionType
from typing import Any, NamedTuple, SupportsFloat, Union, get_args, get_origin

from kfac_cli.choices import choose
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.spelling import option

FilePath = str | os.PathLike[str]
# In place of a default, for an option that must be given.
REQUIRED = MISSING


class InConfig(Enum):
    """Where in a config file an option may stand."""

    NOWHERE = auto()
    PER_RUN = auto()  # in [tool.kfac]
    PER_ARRAY = auto()  # there, and in an override for some arrays


class Declaration(NamedTuple):
    """What is known of an option, apart from its name, type and default."""

    help: str
    metavar: str | None
    flags: Sequence[str]  # its spellings on the command line, if it has more than one
    least: float | None  # the smallest that a number may be
    config: InConfig


def declare(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    flags: Sequence[str] = (),
    least: float | None = None,
    config: InConfig = InConfig.NOWHERE,
) -> Any:
    """Return the dataclass field for an option. The keywords are those of `Declaration`."""
    declaration = Declaration(help, metavar, flags, least, config)
    return field(default=default, metadata={"declaration": declaration})


class Option(NamedTuple):
    """One declared option."""

    name: str
    # bool, int, float, str, a StrEnum, or `list` for one that may be repeated.
    kind: type
    default: Any
    declaration: Declaration
    takes_mapping: bool = False  # in place of the list, from Python

    @property
    def key(self) -> str:
        """Its name in a config file, and in its flag."""
        return self.name.replace("_", "-")

    def checked(self, value: Any) -> Any:
        """Return `value` in the option's own type, or raise InvalidParameterError."""
        if value is None:
            return self.default
        if self.kind is list:
            return self._words(value)
        if self.kind in (int, float):
            return self._number(value)
        if self.kind is bool:
            return bool(value)
        if issubclass(self.kind, StrEnum):
            # A framework's own name for a type will do, as in `precision=torch.bfloat16`.
            word = str(getattr(value, "__name__", value)).removeprefix("torch.")
            return choose(self.kind, self.name, word)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _words(self, value: Any) -> tuple[str, ...] | Mapping[str, str]:
        """Return a repeatable option's strings as a tuple, or its mapping if it takes one."""
        if isinstance(value, str):
            return (value,)
        if isinstance(value, Mapping) and self.takes_mapping:
            return value
        if isinstance(value, list | tuple | set) and all(isinstance(x, str) for x in value):
            return tuple(value)
        raise InvalidParameterError(
            f"{option(self.name)} must be one or more strings, not {value!r}."
        )

    def _number(self, value: Any) -> float:
        """Return `value` as the option's int or float. Raise if it is none, or out of range."""
        if not isinstance(value, SupportsFloat):
            raise InvalidParameterError(f"{option(self.name)} must be a number, not {value!r}.")
        number = float(value)
        if self.declaration.least is not None:
            require_range(self.name, number, self.declaration.least)
        if self.kind is float:
            return number
        if not number.is_integer():
            raise InvalidParameterError(f"{option(self.name)} must be a whole number, not {value}.")
        return int(number)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. Each value is checked when the group is made, whoever makes it."""

    def __post_init__(self) -> None:
        for declared in self.declared():
            value = declared.checked(getattr(self, declared.name))
            object.__setattr__(self, declared.name, value)

    @classmethod
    def declared(cls) -> list[Option]:
        """Return the group's options: its own first, then its bases' in the order given."""
        names = [name for base in cls.__mro__ for name in vars(base).get("__annotations__", ())]
        ordered = sorted(fields(cls), key=lambda field: names.index(field.name))
        return [_option(field) for field in ordered]


def _option(field: Field[Any]) -> Option:
    """Return the option that a dataclass field declares."""
    takes_mapping = any(get_origin(member) is Mapping for member in get_args(field.type))
    declaration = field.metadata["declaration"]
    return Option(field.name, _kind(field), field.default, declaration, takes_mapping)


def _kind(field: Field[Any]) -> type:
    """Return the type that the command line gives: the first one that the annotation names."""
    annotation: Any = field.type
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    return list if get_origin(annotation) is Sequence else annotation
