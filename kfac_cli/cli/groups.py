"""Turns declared options into Typer's parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kfac_cli.options.declare import REQUIRED, Option, Options

Command = Callable[..., int]


def expand(command: Command) -> Command:
    """Return `command` as Typer wants it: a parameter for each option of each of its groups.

    A group is a parameter whose type derives from `Options`. It is built again from the flags.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[Options]] = {}
    for parameter in inspect.signature(command).parameters.values():
        kind = parameter.annotation
        if isinstance(kind, type) and issubclass(kind, Options):
            groups[parameter.name] = kind
            parameters += [_parameter(option) for option in kind.declared()]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def call(**values: Any) -> int:
        for name, group in groups.items():
            flags = {option.name: values.pop(option.name) for option in group.declared()}
            values[name] = group(**flags)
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
