"""Lists an HDF5 file. Every link is followed, which h5py's own `visit` does not do."""

import os
from functools import partial
from typing import Any

import h5py
import numpy as np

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
from kfac_cli.sources.formats.hdf5.links import Place, follow, root_of, virtual_sources
from kfac_cli.sources.formats.hdf5.metadata import attributes, fetch, portable


def read(file: File, handles: Handles, matlab: bool) -> Node:
    """Return the groups and datasets of `file`. `matlab` says that it has MATLAB's header."""
    tree = Node()
    _GroupWalk(handles, matlab).visit(root_of(file, handles), tree, ancestors=[])
    return tree


class _GroupWalk:
    """Copies a file's groups into a tree, and counts the links that it follows."""

    def __init__(self, handles: Handles, matlab: bool) -> None:
        self.handles = handles
        self.matlab = matlab
        self.links = 0

    def visit(self, group: Place, into: Node, ancestors: list[Any]) -> None:
        """Add all under `group` to `into`, but for links back to the group ids `ancestors`."""
        require_nesting(len(ancestors))
        into.attributes = partial(attributes, self.handles, group.file, group.name or "/")
        ancestors = [*ancestors, group.node.id]
        require_count(len(group.node))
        for key in map(os.fsdecode, group.node):
            self.links += 1
            require_count(self.links // 2)  # each array may have a group to itself
            try:
                place = follow(group, key, self.handles)
                content = self._content(place)
            except Exception as error:
                into.add(key, Unreadable(cause(error), container=True))
                continue
            if content is not None:
                node = into.add(key, content)
                node.attributes = partial(attributes, self.handles, place.file, place.name)
            elif isinstance(place.node, h5py.Group) and place.node.id not in ancestors:
                self.visit(place, into.make(key), ancestors)

    def _content(self, place: Place) -> Content | None:
        """Return what `place` counts as, or None for an ordinary group or a named type."""
        if isinstance(place.node, h5py.Dataset):
            return self._dataset_content(place)
        if "MATLAB_sparse" in place.node.attrs:
            return Unreadable("it is a sparse matrix. Save full() of it.")
        if isinstance(place.node, h5py.Group) and is_sparse_storage(place.node):
            return SPARSE
        return None

    def _dataset_content(self, place: Place) -> Content:
        """Return the dataset at `place` as a lazy array, or else what stands for it."""
        dataset = place.node
        dtype = dataset.dtype.base
        shape = dataset.shape
        from_matlab = self.matlab or h5py.h5a.exists(dataset.id, b"MATLAB_class")
        if shape is None:
            return NotNumbers("nothing")
        if dtype.kind == "c" or dtype.names == ("real", "imag"):
            return complex_numbers(shape)
        if from_matlab and dataset.attrs.get("MATLAB_class") in (b"char", "char"):
            return NotNumbers("text")
        if from_matlab and dataset.attrs.get("MATLAB_empty", 0):
            return InMemory(np.zeros((0, 0)))
        if dtype == "V1":
            return Unreadable(UNTYPED_BYTE, shape)
        ragged_type = h5py.check_vlen_dtype(dtype)
        if getattr(ragged_type, "kind", "") == "f":
            return Unreadable("its rows are of varying length. Save it as an ordinary dataset.")
        if not Element.of(dtype).real:
            return self._not_numbers(place, dtype)

        require_shape(shape)
        sources = list(virtual_sources(place, self.handles))
        array = lazy_array(dataset, KeptOpen(self.handles, place.file), place.name, sources)
        if from_matlab:
            # MATLAB is column-major, and stores an array with its axes reversed.
            return Permuted(array, list(reversed(range(array.ndim))))
        return array

    def _not_numbers(self, place: Place, dtype: np.dtype[Any]) -> NotNumbers:
        """Return what stands for a dataset of text, records or references."""
        what = "text" if h5py.check_string_dtype(dtype) else "records or references"
        if not portable(dtype):
            return NotNumbers(what)
        return NotNumbers(what, partial(fetch, self.handles, place.file, place.name))
