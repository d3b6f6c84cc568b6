"""Module hooks that stay behind when the model is copied or saved."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any


class Hook:
    """Calls `function`. In a copy of the model it does nothing, and goes with the original."""

    def __init__(self, function: Callable[..., Any], handles: list[Any]) -> None:
        self.function = function
        self.handles = handles
        self.handle: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        # A handle that is copied along with its module is a handle for the module's copy.
        self.handles.append(copy.deepcopy(self.handle, memo))
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved model must load without kfac. Of Python's own functions, this one takes any
        # arguments and does nothing with them.
        return partial, (sys.audit, "kfac_cli.hook")


def attach(register: Callable[..., Any], function: Callable[..., Any], handles: list[Any]) -> None:
    """Hook `function` to a module through `register`, and add what removes it to `handles`."""
    hook = Hook(function, handles)
    hook.handle = register(hook, with_kwargs=True)
    handles.append(hook.handle)


def _ignore(*_: Any) -> None:
    """Stand in for a hook in a copy of the model."""
