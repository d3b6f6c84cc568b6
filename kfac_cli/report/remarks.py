"""What a command says beside its rows: messages, the layouts that it found, and what it skipped."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kfac_cli.errors import KfacError


class Message(NamedTuple):
    """A line for standard error. An `error` makes the report incomplete."""

    kind: Literal["note", "warning", "error"]
    text: str


class Recognised(NamedTuple):
    """A library's layout that was found in a source, and what was done to its arrays."""

    source: str
    layout: str
    action: str

    def __str__(self) -> str:
        return f"{self.source}: {self.layout} layout, {self.action}"


class Skipped(NamedTuple):
    """An array, or with no `name` a whole file, that was found and not judged."""

    source: str
    name: str | None
    reason: str


# A KfacError is trouble with a whole source, which Python callers get as an exception.
Remark = Message | Recognised | Skipped | KfacError


def as_message(remark: Remark) -> Message | None:
    """Return the line that `remark` puts on standard error, or None if it puts none."""
    if isinstance(remark, KfacError):
        return Message("error", remark.text)
    return remark if isinstance(remark, Message) else None


def troubled(remarks: Sequence[Remark]) -> bool:
    """Return whether any of `remarks` is an error, so that the command exits 2."""
    messages = map(as_message, remarks)
    return any(message and message.kind == "error" for message in messages)
