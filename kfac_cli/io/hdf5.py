"""HDF5, and MATLAB v7.3 which is built on it: the datasets of a file as lazy arrays."""

import math
import os
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from kfac_cli.arrays import Array, Box, InMemory, LazyArray, Permuted
from kfac_cli.errors import SourceError
from kfac_cli.io.contents import (
    COMPLEX,
    Contents,
    NotNumbers,
    Unreadable,
    cause,
    reading,
)
from kfac_cli.io.hdf5_metadata import attributes, fetch, portable
from kfac_cli.io.hdf5_open import h5py, open_file
from kfac_cli.io.npy import element_of
from kfac_cli.io.strided import BFLOAT16, Element, File, c_strides, read_box, require_shape
from kfac_cli.limits import require_backed, require_count, require_nesting
from kfac_cli.machine import free_memory
from kfac_cli.text import join

CHUNK_CACHE = 40 * 2**20


def read(file: File, matlab: bool) -> Contents:
    walk = _Walk(file, matlab)
    walk.visit(open_file(file)["/"], "", [])
    return walk.found


class _Walk:
    """Follows every link, which h5py's own `visit` does not, and stops at cycles."""

    def __init__(self, file: File, matlab: bool) -> None:
        self.file, self.matlab, self.found, self.links = file, matlab, Contents(), 0

    def visit(self, group: Any, path: str, ancestors: list[Any]) -> None:
        require_nesting(len(ancestors))
        self.found.attributes[path] = partial(attributes, self.file, path)
        ancestors = [*ancestors, group.id]
        require_count(len(group))
        for key in group:
            name = join(path, os.fsdecode(key))
            self.links += 1
            require_count(self.links // 2)
            try:
                node = _follow(group, key)
                if isinstance(node, h5py.Dataset):
                    self.found.attributes[name] = partial(attributes, self.file, name)
                    array = self._array(node, name)
                elif not isinstance(node, h5py.Group) or node.id in ancestors:
                    continue
                elif "MATLAB_sparse" in node.attrs:
                    array = Unreadable("it is a sparse matrix. Save full() of it.")
                else:
                    array = None
            except Exception as error:
                array = Unreadable(cause(error), container=True)
            if array is None:
                self.visit(node, name, ancestors)
            else:
                self.found.add(name, array)

    def _array(self, dataset: Any, name: str) -> LazyArray:
        dtype, shape = dataset.dtype, dataset.shape
        matlab = self.matlab or "MATLAB_class" in dataset.attrs
        if shape is None:
            return NotNumbers("nothing")
        if dtype.kind == "c" or dtype.names == ("real", "imag"):
            return Unreadable(COMPLEX, shape)
        if matlab and dataset.attrs.get("MATLAB_class") in (b"char", "char"):
            return NotNumbers("text")
        if matlab and dataset.attrs.get("MATLAB_empty", 0):
            return InMemory(np.zeros((0, 0)))
        if dtype.kind not in "fiub" and element_of(dtype).name != BFLOAT16:
            text = h5py.check_string_dtype(dtype)
            copy = partial(fetch, self.file, name) if portable(dtype) else None
            return NotNumbers("text" if text else "records or references", copy)
        require_shape(shape)
        _require_sources(dataset, 0)
        array = Dataset(self.file, name, dataset)
        # MATLAB is column-major, and stores an array with its axes reversed.
        return Permuted(array, range(array.ndim)[::-1]) if matlab else array


def _require_named(node: Any) -> None:
    """The library finds other files from this one's name, which it lacks for a held file."""
    if node.file.driver == "fileobj":
        raise SourceError(
            "it refers to another file, which cannot be followed while this one is marked as "
            "open for writing. Close it, or run `h5clear -s` on a copy."
        )


def _follow(group: Any, key: str) -> Any:
    if group.id.links.get_info(os.fsencode(key)).type == h5py.h5l.TYPE_EXTERNAL:
        _require_named(group)
    try:
        return group[key]
    except (KeyError, RuntimeError, OSError):
        link = group.get(key, getlink=True)
        if isinstance(link, h5py.HardLink):
            raise
        target = f"{link.filename}:{link.path}" if hasattr(link, "filename") else link.path
        raise SourceError(
            f"it is a dangling link: its target {target} cannot be opened. "
            "Restore the target, or leave this name out with --exclude."
        ) from None


def _require_sources(dataset: Any, depth: int) -> None:
    """A virtual dataset whose source is gone would read as zeros."""
    if not dataset.is_virtual:
        return
    require_nesting(depth)
    _require_named(dataset)
    own = dataset.file.filename
    for name, inner in {(s.file_name, s.dset_name) for s in dataset.virtual_sources()}:
        # The places where the library itself looks.
        beside = partial(os.path.join, os.path.dirname(own))
        places = [own] if name == "." else [beside(name), name, beside(os.path.basename(name))]
        path = next(filter(os.path.isfile, places), None)
        source = open_file(File.at(path)).get(inner) if path else None
        if not isinstance(source, h5py.Dataset):
            raise SourceError(
                f"it is a virtual dataset whose source {name}:{inner} is missing. "
                "Put that file back beside this one."
            )
        _require_sources(source, depth + 1)


class Dataset(LazyArray):
    def __init__(self, file: File, name: str, dataset: Any) -> None:
        self.element = element_of(dataset.dtype)
        super().__init__(dataset.shape, self.element.name)
        self.file, self.name = file, name
        # Chunks go through the library, which has one lock and one cache.
        self.concurrent = dataset.chunks is None

    def _read(self, box: Box) -> Array:
        with reading(self.label):
            dataset, plain = _prepare(self.file, self.name, self.shape, self.element)
            if plain:
                return read_box(*plain, self.element, c_strides(self.shape), box)
            try:
                return self.element.decode(np.asarray(dataset[box]).view(self.element.raw))
            except OSError:
                _require_filters(dataset)
                raise


@lru_cache(maxsize=2)
def _prepare(
    file: File, name: str, shape: tuple[int, ...], element: Element
) -> tuple[Any, tuple[int, int] | None]:
    """The open dataset and, if its bytes lie plainly in the file, their descriptor and offset."""
    root = open_file(file)
    dataset = root[os.fsencode(name)]
    grown = len(dataset.shape) == len(shape) and all(map(int.__ge__, dataset.shape, shape))
    if not grown or element_of(dataset.dtype) != element:
        raise SourceError("it changed while it was being read. Run again, or on a copy.")
    if not dataset.is_virtual:
        require_backed(dataset.nbytes, dataset.id.get_storage_size())
    if dataset.chunks:
        access = _chunk_cache(dataset)
        del dataset  # a cache is set only when the dataset is first opened
        return h5py.Dataset(h5py.h5d.open(root.id, os.fsencode(name), access), readonly=True), None
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() == dataset.nbytes else None
    standard = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if offset is None or not standard or dataset.shape != shape or dataset.file.driver != "sec2":
        return dataset, None
    return dataset, (dataset.file.id.get_vfd_handle(), offset)


def _chunk_cache(dataset: Any) -> Any:
    """A cache for one row of chunks, so that block-wise reading unpacks each chunk once."""
    across = math.prod(
        -(-n // c) for n, c in zip(dataset.shape[1:], dataset.chunks[1:], strict=True)
    )
    row = across * math.prod(dataset.chunks) * dataset.dtype.itemsize
    if _missing_filters(dataset):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401  (importing it registers its filters)
    filtered = dataset.id.get_create_plist().get_nfilters()
    size = min(row + 2**20, free_memory() // 4 if filtered else CHUNK_CACHE)
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(100_003, size, 0.75)
    return access


def _missing_filters(dataset: Any) -> list[int]:
    plist = dataset.id.get_create_plist()
    codes = (plist.get_filter(i)[0] for i in range(plist.get_nfilters()))
    return [code for code in codes if not h5py.h5z.filter_avail(code)]


def _require_filters(dataset: Any) -> None:
    for code in _missing_filters(dataset):
        known = {32001: "Blosc", 32004: "LZ4", 32015: "Zstandard", 32026: "Blosc2"}
        raise SourceError(
            f"it is compressed with the HDF5 filter {known.get(code, code)}, which is not "
            "installed. Install kfac-cli with the extra hdf5-filters (the hdf5plugin package)."
        )
