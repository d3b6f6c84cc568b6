"""Lists an HDF5 file. Every link is followed, which h5py's own `visit` does not do."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import h5py
import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_count, require_nesting
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import (
    SPARSE,
    Content,
    Node,
    NotNumbers,
    Unreadable,
    complex_numbers,
    is_sparse_storage,
)
from kfac_cli.model.views import Permuted
from kfac_cli.sources.formats.binary.elements import UNTYPED_BYTE, Element
from kfac_cli.sources.formats.binary.files import File, KeptOpen, cause
from kfac_cli.sources.formats.binary.strided import require_shape
from kfac_cli.sources.formats.hdf5.datasets import lazy_array
from kfac_cli.sources.formats.hdf5.guard import opened
from kfac_cli.sources.formats.hdf5.metadata import attributes, fetch, portable
from kfac_cli.spelling import option

# The library gives up on a chain of links at this length too.
MOST_LINKS = 16


class _Place(NamedTuple):
    """A group or a dataset, with the file that it really lies in and its path there."""

    node: Any
    file: File
    name: str


def read(file: File, handles: Handles, matlab: bool) -> Node:
    tree, walk = Node(), _Walk(handles, matlab)
    walk.visit(walk.root(file), tree, [])
    return tree


class _Walk:
    def __init__(self, handles: Handles, matlab: bool) -> None:
        self.handles, self.matlab, self.links = handles, matlab, 0

    def root(self, file: File) -> _Place:
        with KeptOpen(self.handles, file).open():
            return _Place(opened(self.handles, file)["/"], file, "")

    def visit(self, group: _Place, into: Node, ancestors: list[Any]) -> None:
        require_nesting(len(ancestors))
        into.attributes = partial(attributes, self.handles, group.file, group.name or "/")
        ancestors = [*ancestors, group.node.id]
        require_count(len(group.node))
        for key in map(os.fsdecode, group.node):
            self.links += 1
            require_count(self.links // 2)
            try:
                place = self._follow(group, key, 0)
                content = self._content(place)
            except Exception as error:
                into.add(key, Unreadable(cause(error), container=True))
                continue
            if content is not None:
                into.add(key, content).attributes = partial(attributes, self.handles, *place[1:])
            elif isinstance(place.node, h5py.Group) and place.node.id not in ancestors:
                self.visit(place, into.make(key), ancestors)

    def _follow(self, group: _Place, key: str, depth: int) -> _Place:
        """Links are followed here, since the library would lock the files that they lead to."""
        links, raw = group.node.id.links, os.fsencode(key)
        kind = links.get_info(raw).type
        if kind == h5py.h5l.TYPE_HARD:
            return _Place(group.node[raw], group.file, f"{group.name}/{key}")
        external = kind == h5py.h5l.TYPE_EXTERNAL
        *other, path = map(os.fsdecode, links.get_val(raw) if external else [links.get_val(raw)])
        try:
            if external or path.startswith("/"):
                group = self.root(_beside(group.file, *other) if external else group.file)
            return self._descend(group, path, depth + 1)
        except (LookupError, RuntimeError, OSError, AttributeError, SourceError):
            raise SourceError(
                f"it is a dangling link: its target {':'.join([*other, path])} cannot be opened. "
                f"Restore the target, or leave this name out with {option('exclude')}."
            ) from None

    def _descend(self, place: _Place, path: str, depth: int) -> _Place:
        if depth > MOST_LINKS:
            raise LookupError(path)
        for key in path.split("/"):
            place = place if key in ("", ".") else self._follow(place, key, depth)
        return place

    def _content(self, place: _Place) -> Content | None:
        dataset = place.node
        if not isinstance(dataset, h5py.Dataset):
            if "MATLAB_sparse" in dataset.attrs:
                return Unreadable("it is a sparse matrix. Save full() of it.")
            is_group = isinstance(dataset, h5py.Group)
            return SPARSE if is_group and is_sparse_storage(dataset) else None
        dtype, shape = dataset.dtype.base, dataset.shape
        matlab = self.matlab or h5py.h5a.exists(dataset.id, b"MATLAB_class")
        if shape is None:
            return NotNumbers("nothing")
        if dtype.kind == "c" or dtype.names == ("real", "imag"):
            return complex_numbers(shape)
        if matlab and dataset.attrs.get("MATLAB_class") in (b"char", "char"):
            return NotNumbers("text")
        if matlab and dataset.attrs.get("MATLAB_empty", 0):
            return InMemory(np.zeros((0, 0)))
        if dtype == "V1":
            return Unreadable(UNTYPED_BYTE, shape)
        if getattr(h5py.check_vlen_dtype(dtype), "kind", "") == "f":
            return Unreadable("its rows are of varying length. Save it as an ordinary dataset.")
        if not Element.of(dtype).real:
            text = h5py.check_string_dtype(dtype)
            copy = partial(fetch, self.handles, *place[1:]) if portable(dtype) else None
            return NotNumbers("text" if text else "records or references", copy)
        require_shape(shape)
        sources = list(self._sources(place, 0))
        array = lazy_array(dataset, KeptOpen(self.handles, place.file), place.name, sources)
        # MATLAB is column-major, and stores an array with its axes reversed.
        return Permuted(array, range(array.ndim)[::-1]) if matlab else array

    def _sources(self, place: _Place, depth: int) -> Iterator[File]:
        """The files behind a virtual dataset. Where one is gone it would read as zeros."""
        if not place.node.is_virtual:
            return
        require_nesting(depth)
        if place.node.file.driver == "fileobj":  # the library then has no path to start from
            raise SourceError(
                "it refers to another file, which cannot be followed while this one is open, or "
                "marked as open for writing. Close it, or run `h5clear -s` on a copy."
            )
        for name, inner in {(s.file_name, s.dset_name) for s in place.node.virtual_sources()}:
            try:
                file = place.file if name == "." else _beside(place.file, name)
                source = self._descend(self.root(file), inner, 0)
            except (LookupError, RuntimeError, FileNotFoundError):
                source = None
            if source is None or not isinstance(source.node, h5py.Dataset):
                raise SourceError(
                    f"it is a virtual dataset whose source {name}:{inner} is missing. "
                    "Put that file back beside this one."
                )
            yield source.file
            yield from self._sources(source, depth + 1)


def _beside(file: File, name: str) -> File:
    """The file that `file` refers to as `name`, sought where the library itself looks."""
    folders = os.path.dirname(file.path), "", os.path.dirname(os.path.realpath(file.path))
    places = [os.path.join(f, n) for n in (name, os.path.basename(name)) for f in folders]
    return File.at(next(filter(os.path.isfile, places), places[0]))
