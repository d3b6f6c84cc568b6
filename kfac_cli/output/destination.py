"""Where `-o` points, what it may replace, and which writer it needs."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from kfac_cli.errors import KfacError, OutputError, SourceError
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Node, NotNumbers
from kfac_cli.output import atomic
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.formats.binary.files import OtherFormatError
from kfac_cli.sources.formats.detect import Listing, read_file
from kfac_cli.sources.formats.hdf5.signature import MATLAB_MAGIC, superblock_offset
from kfac_cli.sources.formats.numpy import npy
from kfac_cli.spelling import option
from kfac_cli.text import join, some

STDOUT = "-"
REPORT_EXTENSIONS = ".html", ".htm", ".png", ".svg", ".pdf"
KINDS = {"npy": "npy", "npz": "npz", "safetensors": "safetensors", "h5": "hdf5", "hdf5": "hdf5"}
Items = Iterable[tuple[str, LazyArray | NotNumbers]]


class Destination(NamedTuple):
    path: str
    kind: str
    group: str = ""
    force: bool = False

    @classmethod
    def parse(cls, text: str, force: bool) -> "Destination":
        if not text:
            raise OutputError(f"{option('output')} is empty. Check the variable that gives it.")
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

    def check(self, names: Sequence[str], inputs: Mapping[str, bool] = {}) -> None:
        """Refuse, before any work is done, what `write` would have to refuse.

        `inputs` are the paths that are read, each with whether only a part of an array is.
        """
        if self.kind == "npy" and len(names) != 1:
            raise OutputError(
                f"{option('output', self.path)} holds one array, but the result has {len(names)} "
                f"({some(names)}). Write to FILE.h5, FILE.npz or FILE.safetensors."
            )
        if self.path == STDOUT:
            return
        reserved = {"__metadata__"} if self.kind == "safetensors" else set()
        for name in names:
            if name in reserved or ("\0" in name and self.kind in ("npz", "hdf5")):
                raise OutputError(f"{self.path} cannot hold the name {name!r}. Use another format.")
        within = [path for path in inputs if self._is_within(path)]
        is_input = bool(within)
        with writing(self.path):
            _require_permission(self.path)
            if self.kind == "hdf5":
                from kfac_cli.output import hdf5 as hdf5_write

                hdf5_write.require_distinct(names)
                if self._adding():
                    hdf5_write.require_free(self.path, names, self.force, is_input)
                    return
            require_writable(self.path, self.force)
            with Handles() as handles:
                listing = read_file(self.path, handles) if is_input else Listing(Node())
            held = list(listing.tree.leaves())
            if listing.objects:
                raise OutputError(
                    f"{self.path} is also an input, and replacing it would lose the objects and "
                    "settings that are saved with its arrays. Write to another file."
                )
            if any(inputs[path] for path in within):
                raise OutputError(
                    f"{self.path} is also an input, and replacing it would lose the rest of the "
                    "stack. Write to another file."
                )
            if len(held) > 1 and (lost := set(held) - set(names)):
                raise OutputError(
                    f"{self.path} is also an input, and replacing it would lose "
                    f"{some(sorted(lost))}. Write to another file."
                )

    def write(
        self,
        names: Sequence[str],
        items: Items,
        attributes: Mapping[str, dict[str, Any]],
        obsolete: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """Write `items`, one at a time.

        After the last, `attributes` is read, and `obsolete` gives the names to remove from an HDF5
        file.
        """
        with writing(self.path):
            if self.path == STDOUT:
                npy.write(sys.stdout.buffer, items)
                sys.stdout.buffer.flush()
                return
            # Through a symbolic link, so that the link stays one.
            real = os.path.realpath(self.path)
            with atomic.turn(real):
                self.check(names)
                with atomic.replacing(real, self._kept(real)) as stream:
                    if self.kind == "hdf5":
                        from kfac_cli.output import hdf5 as hdf5_write

                        hdf5_write.write(stream, items, attributes, obsolete)
                    elif self.kind == "safetensors":
                        from kfac_cli.sources.formats import safetensors

                        text = {k: v for k, v in attributes.get("", {}).items() if type(v) is str}
                        safetensors.write(stream, items, text)
                    elif self.kind == "npz":
                        from kfac_cli.sources.formats.numpy import npz

                        npz.write(stream, items)
                    else:
                        npy.write(stream, items)

    def datasets(self) -> dict[str, bool]:
        """Return what an HDF5 file that is added to holds, each with whether kfac wrote it."""
        with writing(self.path):
            if not self._adding():
                return {}
            from kfac_cli.output import hdf5 as hdf5_write

            return hdf5_write.datasets(self.path)

    def _kept(self, real: str) -> AbstractContextManager[None] | None:
        if not self._adding():
            return None
        from kfac_cli.sources.formats.hdf5.guard import idle

        return idle(real)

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


def _require_permission(path: str) -> None:
    """A rename needs no leave of the file that it replaces, so that is asked for here."""
    if os.path.isfile(path) and not (os.access(path, os.W_OK) and os.stat(path).st_mode & 0o222):
        raise OutputError(f"{path} is read-only. Write to another file.")


def require_writable(path: str, force: bool) -> None:
    _require_permission(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"{path} is a folder or a device. Name a file to write.")
    if os.path.exists(path) and not force:
        raise OutputError(f"{path} already exists. Add {option('force', True)} to replace it.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise OutputError(f"cannot write {path}: the folder {folder} does not exist. Create it.")


def require_not_input(path: str, inputs: Iterable[object]) -> None:
    """Refuse to put a page or a picture in the place of an input, under any of its names.

    `inputs` are a command's sources and the other files that it reads. Those that are no paths
    are ignored. Links inside a source can lead anywhere, so any file of arrays counts as an input.
    """
    if not os.path.isfile(path):
        return
    if any(_is_read_through(path, given) for given in _input_paths(inputs)):
        what = "is an input"
    elif _holds_arrays(path):
        what = "holds arrays"
    else:
        return
    real = os.path.realpath(path)
    link = f", by its link to {real}" if os.path.islink(path) else ""
    raise OutputError(f"{path} {what}{link}, so it is never replaced. Choose another name.")


def _input_paths(inputs: Iterable[object]) -> Iterator[str]:
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            # A source that is missing is reported when it is opened.
            with suppress(SourceError):
                yield from (address.path for address in resolve(os.fspath(given)))


def _is_read_through(path: str, given: str) -> bool:
    """Is the file `path` the input `given`, or a part of that folder other than a report?"""
    if not os.path.isdir(given):
        return os.path.exists(given) and os.path.samefile(path, given)
    real = os.path.realpath(path)
    inside = real.startswith(os.path.join(os.path.realpath(given), ""))
    return inside and not real.lower().endswith(REPORT_EXTENSIONS)


def _holds_arrays(path: str) -> bool:
    """Is the file in a format that kfac reads, whether it is whole or damaged?"""
    with Handles() as handles:
        try:
            read_file(path, handles)
        except OtherFormatError:
            return False
        except Exception:
            return True
    return True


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
