"""An HDF5 dataset as a lazy array."""

import math
import os
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.formats.binary.files import File, reading
from kfac_cli.formats.binary.strided import Strided
from kfac_cli.formats.hdf5.guard import opened
from kfac_cli.formats.numpy.npy import element_of
from kfac_cli.limits import require_backed
from kfac_cli.machine import free_memory
from kfac_cli.model.arrays import Array, Box, LazyArray
from kfac_cli.model.store import Handles

CHUNK_CACHE = 40 * 2**20


def lazy_array(dataset: Any, handles: Handles, file: File, name: str) -> LazyArray:
    """Where its bytes lie plainly in the file, they are read without the library."""
    dtype, stored = dataset.dtype, dataset.id.get_storage_size()
    size = math.prod(dataset.shape) * dtype.itemsize
    offset = dataset.id.get_offset() if stored == size > 0 else None
    if offset is not None and dataset.id.get_type() == h5py.h5t.py_create(dtype):
        return Strided(file, offset, element_of(dtype), dataset.shape)
    if not dataset.is_virtual:
        require_backed(size, stored)
    return Dataset(dataset, handles, file, name)


class Dataset(LazyArray):
    concurrent = False  # the library has one lock and one cache

    def __init__(self, dataset: Any, handles: Handles, file: File, name: str) -> None:
        self.element = element_of(dataset.dtype)
        super().__init__(dataset.shape, self.element.name)
        self.handles, self.file, self.name = handles, file, name

    def _read(self, box: Box) -> Array:
        with reading(self.label), self.file.open():
            dataset = self.handles.get(_prepare, self.handles, self.file, self.name, keep=2)
            try:
                return self.element.decode(np.asarray(dataset[box]).view(self.element.raw))
            except OSError:
                _require_filters(dataset)
                raise


def _prepare(handles: Handles, file: File, name: str) -> Any:
    """The open dataset, with a cache for one row of chunks, so that each is unpacked once."""
    root = opened(handles, file)
    dataset = root[os.fsencode(name)]
    if not (chunks := dataset.chunks):
        return dataset
    across = math.prod(-(-n // c) for n, c in zip(dataset.shape[1:], chunks[1:], strict=True))
    row = across * math.prod(chunks) * dataset.dtype.itemsize
    if _missing_filters(dataset):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401  (importing it registers its filters)
    filtered = dataset.id.get_create_plist().get_nfilters()
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    size = min(row + 2**20, free_memory() // 4 if filtered else CHUNK_CACHE)
    access.set_chunk_cache(100_003, size, 0.75)
    del dataset  # a cache is set only when the dataset is first opened
    return h5py.Dataset(h5py.h5d.open(root.id, os.fsencode(name), access), readonly=True)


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
