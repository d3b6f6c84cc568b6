"""Turns declared options into Typer's parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args

import typer

from kfac_cli.options.declare import REQUIRED, Option, Options

Command = Callable[..., int]


class Group(NamedTuple):
    """In `Annotated[T, Group(f)]`: f's parameters become options, and its result the value."""

    build: Callable[..., Any]


def expand(command: Command) -> Command:
    """Return `command` as Typer wants it: a parameter for each option of each of its groups.

    A group is a parameter whose type derives from `Options`. It is built again from the flags.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Callable[..., Any], list[str]]] = {}
    for parameter in inspect.signature(command).parameters.values():
        kind = parameter.annotation
        group = next((x for x in get_args(kind) if isinstance(x, Group)), None)
        if isinstance(kind, type) and issubclass(kind, Options):
            members = [_parameter(option) for option in kind.declared()]
            groups[parameter.name] = kind, [member.name for member in members]
        elif group:
            members = list(inspect.signature(group.build).parameters.values())
            groups[parameter.name] = group.build, [member.name for member in members]
        else:
            members = [parameter]
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @functools.wraps(command)
    def call(**values: Any) -> int:
        for name, (build, keys) in groups.items():
            values[name] = build(**{key: values.pop(key) for key in keys})
        return command(**values)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _parameter(option: Option) -> inspect.Parameter:
    """Return the parameter from which Typer makes the flag for `option`."""
    declaration = option.declaration
    flags = declaration.flags or [f"--{option.key}"]
    if option.kind is bool and option.default is None:
        # A config may set it, so the command line must be able to unset it.
        flags = [f"--{option.key}/--no-{option.key}"]
    kind: Any = list[str] if option.kind is list else option.kind
    default = None if option.kind is list else option.default
    if default is None:
        kind = kind | None
    flag = typer.Option(*flags, metavar=declaration.metavar, help=declaration.help)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is REQUIRED else default,
        annotation=Annotated[kind, flag],
    )


def keywords(*groups: Any, **more: Any) -> dict[str, Any]:
    """The groups' options and `more`, for a function that Python users call too."""
    return {key: value for group in groups for key, value in group._asdict().items()} | more
