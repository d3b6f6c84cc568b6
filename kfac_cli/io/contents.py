"""What a format's reader returns, and the stand-ins for things that cannot be read as numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kfac_cli.arrays import Array, Box, LazyArray
from kfac_cli.errors import KfacError, SourceError
from kfac_cli.limits import require_count

Attributes = Callable[[], dict[str, Any]]

COMPLEX = "it holds complex numbers, and kfac works on real ones. Save the real part."


@dataclass
class Contents:
    """Everything in a file or a folder, by its path there. A lone array has the empty name."""

    arrays: dict[str, LazyArray] = field(default_factory=dict)
    # A checkpoint's plain values, such as a damping; None for anything that is not a scalar.
    values: dict[str, object] = field(default_factory=dict)
    attributes: dict[str, Attributes] = field(default_factory=dict)
    # A folder's files: the name that each goes by, and its extension.
    files: dict[str, str] = field(default_factory=dict)
    # Are the names only the positions of arrays that were appended to one file?
    appended: bool = False

    def add(self, name: str, array: LazyArray) -> None:
        """Add an array. A name that is taken gets a `~2`, so that neither array is lost."""
        require_count(len(self.arrays) + 1)
        unique, copy = name, 1
        while unique in self.arrays:
            copy += 1
            unique = f"{name}~{copy}"
        self.arrays[unique] = array


class Unreadable(LazyArray):
    """Something that should hold numbers but cannot be read. Using it is an error."""

    def __init__(
        self, reason: str, shape: Sequence[int] | None = None, container: bool = False
    ) -> None:
        """A `container`, such as a file or a link, may have had any arrays under its name."""
        super().__init__(shape or (), "unreadable")
        self.container = container
        self.reason, self.shape_known = reason, shape is not None

    def error(self) -> SourceError:
        return SourceError(f"{self.label}: {self.reason}")

    def _read(self, box: Box) -> Array:
        raise self.error()


class NotNumbers(Unreadable):
    """Text or records kept beside the matrices. It is passed over unless it is asked for."""

    def __init__(self, what: str, fetch: Callable[[], Any] | None = None) -> None:
        super().__init__(f"it holds {what}, not numbers.")
        self.fetch = fetch  # gives the stored value, for copying

    def plain(self) -> Array:
        """The value as an array that needs no pickle."""
        assert self.fetch is not None
        values = np.asarray(self.fetch())
        return np.array(values.tolist()) if values.dtype.kind == "O" else values


def truncated(expected: int, found: int) -> SourceError:
    return SourceError(
        f"it is truncated: expected {expected} bytes but found {found}. "
        "Copy it again, or wait until it has been written."
    )


def cause(error: Exception) -> str:
    """Why reading failed, as the end of a sentence that starts with the file's name."""
    if isinstance(error, KfacError):
        return str(error)
    if isinstance(error, OSError) and error.strerror and error.errno:
        return f"it cannot be read: {error.strerror}."
    detail = str(error.args[0] if len(error.args) == 1 else error)[:200] or type(error).__name__
    return f"it is damaged and cannot be read ({detail}). Copy or save it again."


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Put `label` on whatever goes wrong. Parsers raise nearly any type on damaged bytes."""
    try:
        yield
    except Exception as error:
        raise SourceError(f"{label}: {cause(error)}") from error
