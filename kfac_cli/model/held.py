"""Arrays in memory that stand in for a file which `kfac` would have written."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeGuard


class Held(NamedTuple):
    """What an HDF5 file would hold. Names are paths, such as `fc1/A`."""

    label: str  # reports call it `<label>`
    arrays: Mapping[str, Any]
    # Those of each array or group. The file's own go by the empty name.
    attributes: Mapping[str, Mapping[str, Any]]


class Holder(Protocol):
    """An object that is read as the file it stands for, such as a command's result."""

    def kfac_source(self) -> Held:
        """Return its arrays and attributes. Raise a KfacError if it has none to give."""


def is_holder(value: object) -> TypeGuard[Holder]:
    """Return whether `value` is a Holder. Its type is asked, so none of its own code runs."""
    return callable(getattr(type(value), "kfac_source", None))
