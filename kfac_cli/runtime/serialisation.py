"""A task on its way to another process, where it opens its files anew and closes them after."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from kfac_cli.model.store import Handles


def pack(task: Callable[[], Any]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, held: Any) -> str | None:
            return "handles" if isinstance(held, Handles) else None

    Packer(parcel := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(task)
    return parcel.getvalue()


def run(parcel: bytes) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Handles:
            return handles

    with Handles() as handles:
        return Unpacker(io.BytesIO(parcel)).load()()
