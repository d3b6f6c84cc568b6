"""Where `-o` points, what it may replace, and which writer it needs."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from kfac_cli.errors import KfacError, OutputError
from kfac_cli.formats.detect import read_file
from kfac_cli.formats.hdf5.signature import MATLAB_MAGIC, superblock_offset
from kfac_cli.formats.numpy import npy
from kfac_cli.formats.writing import atomic
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import NotNumbers
from kfac_cli.spelling import option
from kfac_cli.text import join, some

STDOUT = "-"
KINDS = {"npy": "npy", "npz": "npz", "safetensors": "safetensors", "h5": "hdf5", "hdf5": "hdf5"}
Items = Iterable[tuple[str, LazyArray | NotNumbers]]


class Destination(NamedTuple):
    path: str
    kind: str
    group: str = ""
    force: bool = False

    @classmethod
    def parse(cls, text: str, force: bool) -> "Destination":
        if text == STDOUT:
            if sys.stdout.isatty():
                raise OutputError(
                    f"{option('output', STDOUT)} writes a binary .npy, so send it to a pipe or a "
                    "file."
                )
            return cls(text, "npy")
        inner = re.fullmatch(r"(.*?\.(?:h5|hdf5)):(.*)", text, re.I | re.S)
        if inner and not os.path.exists(text):
            return cls(inner[1], "hdf5", join(*(p for p in inner[2].split("/") if p != ".")), force)
        kind = KINDS.get(os.path.splitext(text)[1][1:].lower())
        if kind is None:
            raise OutputError(
                f"cannot tell a format from {option('output', text)}. "
                "Use FILE.npy, FILE.npz, FILE.safetensors, FILE.h5 or FILE.h5:NAME."
            )
        return cls(text, kind, "", force)

    def place(self, name: str, single: bool) -> str:
        """Where the result `name` goes. A `single` result takes the name after the colon."""
        return self.group if single and self.group else join(self.group, name)

    def is_file(self, path: str) -> bool:
        return all(map(os.path.isfile, (path, self.path))) and os.path.samefile(path, self.path)

    def check(self, names: Sequence[str], inputs: Iterable[str] = ()) -> None:
        """Refuse, before any work is done, what `write` would have to refuse."""
        if self.kind == "npy" and len(names) != 1:
            raise OutputError(
                f"{option('output', self.path)} holds one array, but the result has {len(names)} "
                f"({some(names)}). Write to FILE.h5, FILE.npz or FILE.safetensors."
            )
        if self.path == STDOUT:
            return
        is_input = any(map(self._is_within, inputs))
        with writing(self.path):
            if self.kind == "hdf5":
                from kfac_cli.formats.hdf5 import write as hdf5_write

                hdf5_write.require_distinct(names)
                if self._adding():
                    hdf5_write.require_free(self.path, names, self.force, is_input)
                    return
            require_writable(self.path, self.force)
            with Handles() as handles:
                held = list(read_file(self.path, handles).tree.leaves()) if is_input else []
            if len(held) > 1 and (lost := set(held) - set(names)):
                raise OutputError(
                    f"{self.path} is also an input, and replacing it would lose "
                    f"{some(sorted(lost))}. Write to another file."
                )

    def write(
        self, names: Sequence[str], items: Items, attributes: Mapping[str, dict[str, Any]]
    ) -> None:
        """Write `items`, one at a time. `attributes` is read after the last of them."""
        with writing(self.path):
            if self.path == STDOUT:
                npy.write(sys.stdout.buffer, items)
                sys.stdout.buffer.flush()
                return
            # Through a symbolic link, so that the link stays one.
            real = os.path.realpath(self.path)
            with atomic.turn(real):
                self.check(names)
                with atomic.replacing(real, keep=self._adding()) as stream:
                    if self.kind == "hdf5":
                        from kfac_cli.formats.hdf5 import write as hdf5_write

                        hdf5_write.write(stream, items, attributes)
                    elif self.kind == "safetensors":
                        from kfac_cli.formats import safetensors

                        text = {k: v for k, v in attributes.get("", {}).items() if type(v) is str}
                        safetensors.write(stream, items, text)
                    elif self.kind == "npz":
                        from kfac_cli.formats.numpy import npz

                        npz.write(stream, items)
                    else:
                        npy.write(stream, items)

    def _adding(self) -> bool:
        if self.kind != "hdf5" or not os.path.isfile(self.path):
            return False
        with open(self.path, "rb") as stream:
            if stream.read(len(MATLAB_MAGIC)) == MATLAB_MAGIC:
                raise OutputError(f"{self.path} is a MATLAB file, which kfac does not write.")
        return superblock_offset(self.path) is not None

    def _is_within(self, source: str) -> bool:
        """Is the destination the file `source`, or a file of the folder `source`?"""
        inside = os.path.realpath(self.path).startswith(os.path.join(os.path.realpath(source), ""))
        return self.is_file(source) or (
            inside and os.path.isfile(self.path) and bool(os.path.getsize(self.path))
        )


def require_writable(path: str, force: bool) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"{path} is a folder or a device. Name a file to write.")
    if os.path.exists(path) and not force:
        raise OutputError(f"{path} already exists. Add {option('force', True)} to replace it.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise OutputError(f"cannot write {path}: the folder {folder} does not exist. Create it.")


@contextmanager
def writing(label: str) -> Iterator[None]:
    """Turn the failures of a disk or of a format's library into one message."""
    try:
        yield
    except KfacError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OutputError(f"cannot write {label}: {reason}. Nothing was changed.") from error
