"""Converts well-formed option values without Typer's validator.

Typer validates with pydantic, whose import takes as long as NumPy's. Our options are only text,
numbers, switches and enums, so their own types can convert them. Anything that is missing or
malformed still goes to Typer, which words the error.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import UnionType
from typing import Any, get_args, get_origin

from typer.core import TyperCommand, TyperGroup


class QuickCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _shortcut(self, ctx)
        return super().parse_args(ctx, args)


class QuickGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _shortcut(self, ctx)
        return super().parse_args(ctx, args)


def _shortcut(command: Any, ctx: Any) -> None:
    annotations = getattr(command.callback, "__annotations__", {})
    for parameter in command.get_params(ctx):
        kind = None if parameter.callback else get_args(annotations[parameter.name])[0]
        slow = partial(type(parameter).process_value, parameter)
        parameter.process_value = partial(_convert, kind, parameter.required, slow)


def _convert(kind: Any, required: bool, slow: Callable[..., Any], ctx: Any, value: Any) -> Any:
    if value is None or value in ((), []):
        return slow(ctx, value) if required else value
    if isinstance(kind, UnionType):
        kind = get_args(kind)[0]  # the other member is None
    with suppress(ValueError):
        if kind:
            return (get_origin(kind) or kind)(value)
    return slow(ctx, value)
