"""Where `-o` points, what it may replace, and which writer it needs."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, NamedTuple

from kfac_cli.errors import KfacError, OutputError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.tree import NotNumbers
from kfac_cli.output import atomic
from kfac_cli.output.inputs import (
    holds_arrays,
    is_input,
    is_part_of,
    is_same_file,
    require_nothing_lost,
)
from kfac_cli.sources.formats.hdf5.signature import MATLAB_MAGIC, superblock_offset
from kfac_cli.sources.formats.numpy import npy
from kfac_cli.spelling import option
from kfac_cli.text import join, some

STDOUT = "-"
KIND_OF_EXTENSION = {
    ".npy": "npy",
    ".npz": "npz",
    ".safetensors": "safetensors",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
}
INSIDE_HDF5 = re.compile(r"(?P<path>.*?\.(?:h5|hdf5)):(?P<group>.*)", re.I | re.S)
WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

# What is to be written, each under its name in the file.
Items = Iterable[tuple[str, LazyArray | NotNumbers]]
# The attributes of each name in the file. Those of the file itself go by the empty name.
Attributes = Mapping[str, dict[str, Any]]


class Destination(NamedTuple):
    """A file that arrays are written to. An HDF5 file is added to, and any other is replaced."""

    path: str
    kind: str  # one of the values of KIND_OF_EXTENSION
    group: str = ""  # the NAME of FILE.h5:NAME
    force: bool = False  # what is already there may be replaced

    @classmethod
    def parse(cls, text: str, force: bool) -> "Destination":
        """Return the destination that `text` names: FILE, FILE.h5:NAME, or `-` for standard output.

        Raise OutputError if it names no format that kfac writes.
        """
        if not text:
            raise OutputError(f"{option('output')} is empty. Check the variable that gives it.")
        if text == STDOUT:
            if sys.stdout.isatty():
                raise OutputError(
                    f"{option('output', STDOUT)} writes a binary .npy, so send it to a pipe or a "
                    "file."
                )
            return cls(text, "npy")

        inside = INSIDE_HDF5.fullmatch(text)
        if inside and not os.path.exists(text):
            keys = [key for key in inside["group"].split("/") if key != "."]
            return cls(inside["path"], "hdf5", join(*keys), force)
        _, extension = os.path.splitext(text)
        kind = KIND_OF_EXTENSION.get(extension.lower())
        if kind is None:
            raise OutputError(
                f"cannot tell a format from {option('output', text)}. "
                "Use FILE.npy, FILE.npz, FILE.safetensors, FILE.h5 or FILE.h5:NAME."
            )
        return cls(text, kind, force=force)

    def place(self, name: str, single: bool) -> str:
        """Return the result's `name` in the file. A `single` result takes the group's own name."""
        if single and self.group:
            return self.group
        return join(self.group, name)

    def is_file(self, path: str) -> bool:
        """Return whether the destination exists, and is the file at `path` under any name."""
        return is_same_file(path, self.path)

    def check(self, names: Sequence[str], inputs: Mapping[str, bool] = {}) -> None:
        """Raise OutputError, before any work is done, if `write` would have to refuse `names`.

        `inputs` are the paths that are read, each with whether only a part of an array is.
        """
        self._require_format_holds(names)
        if self.path == STDOUT:
            return
        overlapping = {
            source: partial for source, partial in inputs.items() if is_part_of(self.path, source)
        }
        with writing(self.path):
            _require_permission(self.path)
            if self.kind == "hdf5":
                from kfac_cli.output import hdf5

                hdf5.require_distinct(names)
                if self._adds_to_hdf5():
                    hdf5.require_free(self.path, names, self.force, is_input=bool(overlapping))
                    return
            require_writable(self.path, self.force)
            if overlapping:
                require_nothing_lost(self.path, names, overlapping)

    def write(
        self,
        names: Sequence[str],
        items: Items,
        attributes: Attributes,
        obsolete: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """Write `items`, whose names are among `names`, one at a time and all or none.

        For an HDF5 file, `attributes` is read after the last item, and `obsolete` is then called
        for the names to remove.
        """
        with writing(self.path):
            if self.path == STDOUT:
                npy.write(sys.stdout.buffer, items)
                sys.stdout.buffer.flush()
                return
            # Through a symbolic link, so that the link stays one.
            real_path = os.path.realpath(self.path)
            with atomic.turn(real_path):
                # Another writer may have had its turn since the first check.
                self.check(names)
                with atomic.replacing(real_path, self._lock_for_adding(real_path)) as stream:
                    self._write_format(stream, items, attributes, obsolete)

    def datasets(self) -> dict[str, bool]:
        """Return what an HDF5 file that is added to holds, each with whether kfac wrote it."""
        with writing(self.path):
            if not self._adds_to_hdf5():
                return {}
            from kfac_cli.output import hdf5

            return hdf5.datasets(self.path)

    def _require_format_holds(self, names: Sequence[str]) -> None:
        """Raise OutputError if the format cannot hold that many arrays, or one of their names."""
        if self.kind == "npy" and len(names) != 1:
            raise OutputError(
                f"{option('output', self.path)} holds one array, but the result has {len(names)} "
                f"({some(names)}). Write to FILE.h5, FILE.npz or FILE.safetensors."
            )
        for name in names:
            is_reserved = self.kind == "safetensors" and name == "__metadata__"
            would_be_cut_short = self.kind in ("npz", "hdf5") and "\0" in name
            if is_reserved or would_be_cut_short:
                raise OutputError(f"{self.path} cannot hold the name {name!r}. Use another format.")

    def _write_format(
        self,
        stream: IO[bytes],
        items: Items,
        attributes: Attributes,
        obsolete: Callable[[], Iterable[str]],
    ) -> None:
        """Write `items` to `stream` in the destination's format."""
        if self.kind == "hdf5":
            from kfac_cli.output import hdf5

            hdf5.write(stream, items, attributes, obsolete)
        elif self.kind == "safetensors":
            from kfac_cli.sources.formats import safetensors

            # It has attributes only for the whole file, and only of text.
            of_file = attributes.get("", {})
            metadata = {key: value for key, value in of_file.items() if type(value) is str}
            safetensors.write(stream, items, metadata)
        elif self.kind == "npz":
            from kfac_cli.sources.formats.numpy import npz

            npz.write(stream, items)
        else:
            npy.write(stream, items)

    def _lock_for_adding(self, real_path: str) -> AbstractContextManager[None] | None:
        """Return a context that keeps other programs from an HDF5 file, if one is added to."""
        if not self._adds_to_hdf5():
            return None
        from kfac_cli.sources.formats.hdf5.guard import idle

        return idle(real_path)

    def _adds_to_hdf5(self) -> bool:
        """Return whether the destination is an HDF5 file that exists. Refuse one of MATLAB's."""
        if self.kind != "hdf5" or not os.path.isfile(self.path):
            return False
        with open(self.path, "rb") as stream:
            if stream.read(len(MATLAB_MAGIC)) == MATLAB_MAGIC:
                raise OutputError(f"{self.path} is a MATLAB file, which kfac does not write.")
        return superblock_offset(self.path) is not None


def require_writable(path: str, force: bool) -> None:
    """Raise OutputError unless a file can be made at `path`. Replacing one needs `force`."""
    _require_permission(path)
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise OutputError(f"{path} is a folder or a device. Name a file to write.")
        if not force:
            raise OutputError(f"{path} already exists. Add {option('force', True)} to replace it.")
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        raise OutputError(f"cannot write {path}: the folder {folder} does not exist. Create it.")


def _require_permission(path: str) -> None:
    """Raise OutputError for a read-only file, which a rename would replace without complaint."""
    if not os.path.isfile(path):
        return
    # To the superuser, `access` says that any file is writable.
    is_marked_writable = os.stat(path).st_mode & WRITE_PERMISSIONS
    if not (is_marked_writable and os.access(path, os.W_OK)):
        raise OutputError(f"{path} is read-only. Write to another file.")


def require_not_input(path: str, inputs: Iterable[object]) -> None:
    """Raise OutputError if a page or a picture at `path` would replace an input, under any name.

    `inputs` are a command's sources and the other files that it reads. Those that are no paths
    are ignored. Links inside a source can lead anywhere, so any file of arrays counts as an input.
    """
    if not os.path.isfile(path):
        return
    if is_input(path, inputs):
        reason = "is an input"
    elif holds_arrays(path):
        reason = "holds arrays"
    else:
        return
    if os.path.islink(path):
        reason += f", by its link to {os.path.realpath(path)}"
    raise OutputError(f"{path} {reason}, so it is never replaced. Choose another name.")


@contextmanager
def writing(label: str) -> Iterator[None]:
    """Turn a failure of the disk or of a format's library into an OutputError about `label`."""
    try:
        yield
    except KfacError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OutputError(f"cannot write {label}: {reason}. Nothing was changed.") from error
