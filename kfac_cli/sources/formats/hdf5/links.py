"""Follows HDF5's links and virtual datasets. The library would lock the files that they lead to."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_nesting
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.files import File, KeptOpen
from kfac_cli.sources.formats.hdf5.guard import opened
from kfac_cli.spelling import option

# The library gives up on a chain of links at this length too.
MOST_LINKS = 16


class Place(NamedTuple):
    """An h5py group or dataset, with the file that it really lies in and its path there."""

    node: Any
    file: File
    name: str


def root_of(file: File, handles: Handles) -> Place:
    """Return the root group of `file`."""
    with KeptOpen(handles, file).open():
        return Place(opened(handles, file)["/"], file, "")


def follow(group: Place, key: str, handles: Handles, depth: int = 0) -> Place:
    """Return what the link `key` in `group` leads to. Raise SourceError if it is dangling.

    `depth` is the number of soft or external links that led to this one.
    """
    links = group.node.id.links
    encoded_key = os.fsencode(key)
    link_type = links.get_info(encoded_key).type
    if link_type == h5py.h5l.TYPE_HARD:
        return Place(group.node[encoded_key], group.file, f"{group.name}/{key}")
    if link_type == h5py.h5l.TYPE_EXTERNAL:
        file_name, path = map(os.fsdecode, links.get_val(encoded_key))
        target = f"{file_name}:{path}"
    else:
        file_name = None
        path = os.fsdecode(links.get_val(encoded_key))
        target = path
    try:
        if file_name is not None:
            start = root_of(_referred_file(group.file, file_name), handles)
        elif path.startswith("/"):
            start = root_of(group.file, handles)
        else:
            start = group
        return _descend(start, path, handles, depth + 1)
    except (LookupError, RuntimeError, OSError, AttributeError, SourceError):
        raise SourceError(
            f"it is a dangling link: its target {target} cannot be opened. "
            f"Restore the target, or leave this name out with {option('exclude')}."
        ) from None


def _descend(start: Place, path: str, handles: Handles, depth: int) -> Place:
    """Return what lies at `path` under `start`, which `depth` links have led to."""
    if depth > MOST_LINKS:
        raise LookupError(path)
    place = start
    for key in path.split("/"):
        if key not in ("", "."):
            place = follow(place, key, handles, depth)
    return place


def virtual_sources(dataset: Place, handles: Handles, depth: int = 0) -> Iterator[File]:
    """Yield the files behind a virtual `dataset`, and none for an ordinary one.

    Raise SourceError if one is gone, since the library would read zeros in its place.
    """
    if not dataset.node.is_virtual:
        return
    require_nesting(depth)
    if dataset.node.file.driver == "fileobj":  # the library then has no path to start from
        raise SourceError(
            "it refers to another file, which cannot be followed while this one is open, or "
            "marked as open for writing. Close it, or run `h5clear -s` on a copy."
        )
    references = {(entry.file_name, entry.dset_name) for entry in dataset.node.virtual_sources()}
    for file_name, path in references:
        try:
            file = dataset.file if file_name == "." else _referred_file(dataset.file, file_name)
            source = _descend(root_of(file, handles), path, handles, depth=0)
        except (LookupError, RuntimeError, FileNotFoundError):
            source = None
        if source is None or not isinstance(source.node, h5py.Dataset):
            raise SourceError(
                f"it is a virtual dataset whose source {file_name}:{path} is missing. "
                "Put that file back beside this one."
            )
        yield source.file
        yield from virtual_sources(source, handles, depth + 1)


def _referred_file(file: File, name: str) -> File:
    """Return the file that `file` refers to as `name`, sought where the library itself looks."""
    own_folder = os.path.dirname(file.path)
    working_folder = ""
    real_folder = os.path.dirname(os.path.realpath(file.path))
    for candidate in (name, os.path.basename(name)):
        for folder in (own_folder, working_folder, real_folder):
            path = os.path.join(folder, candidate)
            if os.path.isfile(path):
                return File.at(path)
    # This raises the system's own error for the likeliest place.
    return File.at(os.path.join(own_folder, name))
