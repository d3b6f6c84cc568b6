"""Checks the keywords that Python callers give, which Typer does for flags."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, SupportsFloat, TypeVar

from kfac_cli.choices import Curvature, DampingMode, FloatType, ResultType, choose
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.spelling import option

P = ParamSpec("P")
T = TypeVar("T")

# The least that each number may be.
NUMBERS = {"damping": 0, "relative_damping": 0, "max_condition": 1, "atol": 0, "rtol": 0, "jobs": 1}
CHOICES = {
    "curvature": Curvature,
    "damping_mode": DampingMode,
    "precision": FloatType,
    "dtype": ResultType,
}
LISTS = "select", "exclude", "ignore"
PATHS = "output", "plot"


def checked_keywords(command: Callable[P, T]) -> Callable[P, T]:
    """`command`, given its keywords in the form that the command line gives them."""

    @functools.wraps(command)
    def call(*sources: P.args, **keywords: P.kwargs) -> T:
        keywords.update({key: _checked(key, value) for key, value in keywords.items()})
        return command(*sources, **keywords)

    return call


def _checked(key: str, value: Any) -> Any:
    if key in LISTS:
        words = (value,) if isinstance(value, str) else value or ()
        if not isinstance(words, list | tuple | set) or not all(isinstance(w, str) for w in words):
            raise InvalidParameterError(
                f"{option(key)} must be one or more strings, not {value!r}."
            )
        return tuple(words)
    if value is None:
        return None
    if key in NUMBERS:
        if not isinstance(value, SupportsFloat):
            raise InvalidParameterError(f"{option(key)} must be a number, not {value!r}.")
        require_range(key, number := float(value), NUMBERS[key])
        return int(number) if key == "jobs" else number
    if key in CHOICES:
        # A framework's own name for a type will do, as in `precision=torch.bfloat16`.
        word = str(getattr(value, "__name__", value)).removeprefix("torch.")
        return str(choose(CHOICES[key], key, word))
    return os.fspath(value) if key in PATHS else value
