"""Adds arrays to an HDF5 file. It works on the private copy that `atomic` provides."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any

import h5py
import numpy as np

from kfac_cli.errors import OutputError
from kfac_cli.model.arrays import LazyArray, row_boxes
from kfac_cli.model.tree import NotNumbers
from kfac_cli.output.shield import ShieldedFile, open_shielded
from kfac_cli.sources.formats.binary.elements import NARROW
from kfac_cli.sources.formats.binary.files import File
from kfac_cli.sources.formats.hdf5.guard import idle, open_file
from kfac_cli.spelling import option


def require_distinct(names: Sequence[str]) -> None:
    """A name in HDF5 is a dataset or a group, never both."""
    known = set(names)
    for name in names:
        if {"", "."} & set(name.split("/")):
            raise OutputError(f"HDF5 cannot hold the name {name!r}. Write to a .npz.")
        parent = name
        while parent := parent.rpartition("/")[0]:
            if parent in known:
                raise OutputError(f"HDF5 cannot hold both {parent} and {name}. Write to a .npz.")


def require_free(path: str, names: Iterable[str], force: bool, is_input: bool) -> None:
    """Refuse names that would replace something in the file at `path`, unless `force` is set.

    In an input, even `force` replaces only a dataset with a dataset: a group or a stack holds more
    than the result that would take its place.
    """
    with idle(path), open_file(File.at(path)) as file:
        for name in names:
            if not (taken := _obstacle(file, name)):
                continue
            group = isinstance(file.get(taken), h5py.Group)
            what = f"{path}:{taken} already exists" + (", as a whole group" if group else "")
            if is_input and (group or taken != name):
                raise OutputError(f"{what}, and writing {name} would lose it. Choose another name.")
            if not force:
                raise OutputError(f"{what}. Add {option('force', True)} to replace it.")


def datasets(path: str) -> dict[str, bool]:
    """Return the names of the datasets in the file at `path`, each with whether kfac wrote it."""
    found = {}

    def note(name: str | bytes, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            found[os.fsdecode(name)] = "kfac_version" in node.attrs

    with open_file(File.at(path)) as file:
        file.visititems(note)
    return found


def write(
    stream: IO[bytes],
    items: Iterable[tuple[str, LazyArray | NotNumbers]],
    attributes: Mapping[str, dict[str, Any]],
    obsolete: Callable[[], Iterable[str]] = tuple,
) -> None:
    """Write into `stream`, which is empty or holds an HDF5 file. Taken names are replaced.

    `obsolete` is called after the last item, and gives the datasets that are then removed.
    """
    with open_shielded(stream) as (file, shield):
        for name, array in items:
            if taken := _obstacle(file, name):
                del file[taken]
            _write_dataset(file, name, array, shield)
        for name in obsolete():
            file.pop(name, None)
        for name, values in attributes.items():
            if values:
                node = file[name or "/"] if (name or "/") in file else file.create_group(name)
                # A group that was already there keeps its own.
                node.attrs.update({key: v for key, v in values.items() if key not in node.attrs})


def _obstacle(file: Any, name: str) -> str | None:
    """What stands where `name` would go: the name itself, or a parent that is not a group."""
    parts = name.split("/")
    for depth in range(1, len(parts) + 1):
        path = "/".join(parts[:depth])
        link = file.get(path, getlink=True)
        if link is None:
            return None
        if path != name and isinstance(link, h5py.ExternalLink):
            raise OutputError(f"the output's {path} is a link into {link.filename}. Write there.")
        if path == name or not isinstance(file.get(path), h5py.Group):
            break
    return path


def _write_dataset(
    file: Any, name: str, array: LazyArray | NotNumbers, shield: ShieldedFile
) -> None:
    if isinstance(array, NotNumbers):
        values = np.asarray(array.fetch and array.fetch())
        if values.dtype.kind in "Mm":
            raise OutputError(f"HDF5 cannot hold the dates in {name}. Write to a .npz.")
        file[name] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
        return
    dtype = "float32" if array.dtype in NARROW else array.dtype
    dataset = file.create_dataset(name, array.shape, dtype)
    for box in row_boxes(array.shape, 2**20):
        dataset[box] = array.read(box)
        shield.raise_failure()
