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

# How many entries are copied at a time, so that a large array is never in memory whole.
ENTRIES_AT_ONCE = 2**20


def require_distinct(names: Sequence[str]) -> None:
    """Raise OutputError unless HDF5 can hold all of `names`. None may be another's group."""
    known = set(names)
    for name in names:
        keys = name.split("/")
        if "" in keys or "." in keys:
            raise OutputError(f"HDF5 cannot hold the name {name!r}. Write to a .npz.")
        for depth in reversed(range(1, len(keys))):
            parent = "/".join(keys[:depth])
            if parent in known:
                raise OutputError(f"HDF5 cannot hold both {parent} and {name}. Write to a .npz.")


def require_free(path: str, names: Iterable[str], force: bool, is_input: bool) -> None:
    """Refuse names that would replace something in the file at `path`, unless `force` is set.

    In an input, even `force` replaces only a dataset with a dataset: a group or a stack holds more
    than the result that would take its place.
    """
    with idle(path), open_file(File.at(path)) as file:
        for name in names:
            obstacle = _obstacle(file, name)
            if obstacle is None:
                continue
            is_group = isinstance(file.get(obstacle), h5py.Group)
            problem = f"{path}:{obstacle} already exists"
            if is_group:
                problem += ", as a whole group"
            if is_input and (is_group or obstacle != name):
                raise OutputError(
                    f"{problem}, and writing {name} would lose it. Choose another name."
                )
            if not force:
                raise OutputError(f"{problem}. Add {option('force', True)} to replace it.")


def datasets(path: str) -> dict[str, bool]:
    """Return the names of the datasets in the file at `path`, each with whether kfac wrote it."""
    written_by_kfac = {}

    def record(name: str | bytes, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            written_by_kfac[os.fsdecode(name)] = "kfac_version" in node.attrs

    with open_file(File.at(path)) as file:
        file.visititems(record)
    return written_by_kfac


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
        for name, content in items:
            if obstacle := _obstacle(file, name):
                del file[obstacle]
            if isinstance(content, NotNumbers):
                _write_text(file, name, content)
            else:
                _write_array(file, name, content, shield)
        for name in obsolete():
            file.pop(name, None)
        for name, values in attributes.items():
            if values:
                _add_attributes(file, name or "/", values)


def _obstacle(file: Any, name: str) -> str | None:
    """Return what stands in the way of `name`, if anything: itself, or a parent that is no group.

    Raise OutputError if a parent is a link into another file.
    """
    keys = name.split("/")
    for depth in range(1, len(keys)):
        parent = "/".join(keys[:depth])
        link = file.get(parent, getlink=True)
        if link is None:
            return None
        if isinstance(link, h5py.ExternalLink):
            raise OutputError(f"the output's {parent} is a link into {link.filename}. Write there.")
        if not isinstance(file.get(parent), h5py.Group):
            return parent
    return None if file.get(name, getlink=True) is None else name


def _write_array(file: Any, name: str, array: LazyArray, shield: ShieldedFile) -> None:
    """Write `array` some rows at a time. A narrow float that HDF5 lacks is widened to float32."""
    dtype = "float32" if array.dtype in NARROW else array.dtype
    dataset = file.create_dataset(name, array.shape, dtype)
    for box in row_boxes(array.shape, ENTRIES_AT_ONCE):
        dataset[box] = array.read(box)
        shield.raise_failure()


def _write_text(file: Any, name: str, text: NotNumbers) -> None:
    """Copy strings or records as they were stored. Raise OutputError for dates."""
    values = np.asarray(text.fetch() if text.fetch else None)
    if np.issubdtype(values.dtype, np.datetime64) or np.issubdtype(values.dtype, np.timedelta64):
        raise OutputError(f"HDF5 cannot hold the dates in {name}. Write to a .npz.")
    if np.issubdtype(values.dtype, np.str_):
        values = values.astype(h5py.string_dtype())
    file[name] = values


def _add_attributes(file: Any, name: str, values: Mapping[str, Any]) -> None:
    """Give `values` to the dataset or group `name`, which is made a group if it is missing."""
    node = file[name] if name in file else file.create_group(name)
    # A group that was already there keeps its own.
    node.attrs.update({key: value for key, value in values.items() if key not in node.attrs})
