"""A task on its way to another process, where it opens its files anew and closes them after."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from kfac_cli.model.store import Handles


def pack(task: Callable[[], Any]) -> bytes:
    """Return `task` pickled, with a token in place of this process's open files."""

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return "handles" if isinstance(value, Handles) else None

    packed = io.BytesIO()
    Packer(packed, pickle.HIGHEST_PROTOCOL).dump(task)
    return packed.getvalue()


def run(packed: bytes) -> Any:
    """Run a task that `pack` made, with open files of its own, and return its result."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Handles:
            return handles

    with Handles() as handles:
        task = Unpacker(io.BytesIO(packed)).load()
        return task()
