"""Option groups, which Typer lacks: a set of options is declared once and used by many commands."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

Command = Callable[..., int]


class Group(NamedTuple):
    """In `Annotated[T, Group(f)]`: f's parameters become options, and its result the value."""

    build: Callable[..., Any]


def expand(command: Command) -> Command:
    """`command`, with each group among its parameters replaced by that group's options."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Group, list[str]]] = {}
    for parameter in inspect.signature(command).parameters.values():
        group = next((x for x in get_args(parameter.annotation) if isinstance(x, Group)), None)
        members = list(inspect.signature(group.build).parameters.values()) if group else [parameter]
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]
        if group:
            groups[parameter.name] = group, [member.name for member in members]

    @functools.wraps(command)
    def call(**values: Any) -> int:
        for name, (group, keys) in groups.items():
            values[name] = group.build(**{key: values.pop(key) for key in keys})
        return command(**values)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def keywords(*groups: Any, **more: Any) -> dict[str, Any]:
    """The groups' options and `more`, for a function that Python users call too."""
    return {key: value for group in groups for key, value in group._asdict().items()} | more
