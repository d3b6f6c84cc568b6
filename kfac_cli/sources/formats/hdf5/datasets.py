"""An HDF5 dataset as a lazy array."""

import math
import os
from contextlib import ExitStack, suppress
from typing import Any

import h5py
import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_backed
from kfac_cli.machine import free_memory
from kfac_cli.model.arrays import Array, Box, LazyArray, Shape, extent
from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.elements import Element
from kfac_cli.sources.formats.binary.files import File, KeptOpen, reading
from kfac_cli.sources.formats.binary.strided import Strided
from kfac_cli.sources.formats.hdf5.guard import opened

CHUNK_CACHE = 40 * 2**20
# HDF5's own narrow floats, by their bytes and their bits of exponent. h5py would widen them.
NARROW_FLOATS = {(2, 8): "bfloat16", (1, 4): "float8_e4m3fn", (1, 5): "float8_e5m2"}


def lazy_array(dataset: Any, held: KeptOpen, name: str, sources: list[File]) -> LazyArray:
    """Where its bytes lie plainly in the file, they are read without the library.

    An array type adds its axes to the dataset's. `sources` are those of a virtual dataset.
    """
    shape, kind = dataset.shape + dataset.dtype.shape, dataset.id.get_type()
    while isinstance(kind, h5py.h5t.TypeArrayID):
        kind = kind.get_super()
    element, exact = Element.of(dataset.dtype.base), kind == h5py.h5t.py_create(dataset.dtype.base)
    if not exact and isinstance(kind, h5py.h5t.TypeFloatID):
        narrow = NARROW_FLOATS.get((kind.get_size(), kind.get_fields()[2]))
        if narrow and kind.get_precision() == 8 * kind.get_size():
            big = kind.get_order() == h5py.h5t.ORDER_BE
            element, exact = Element.named(narrow, ">" if big else "<"), True
    size, stored = math.prod(shape) * element.raw.itemsize, dataset.id.get_storage_size()
    if exact and stored == size > 0 and (offset := dataset.id.get_offset()) is not None:
        return Strided(held, offset, element, shape)
    if not dataset.is_virtual:
        require_backed(size, stored)
    return Dataset(shape, element, exact, held, name, sources)


class Dataset(LazyArray):
    concurrent = False  # the library has one lock and one cache

    def __init__(
        self,
        shape: Shape,
        element: Element,
        exact: bool,
        held: KeptOpen,
        name: str,
        sources: list[File],
    ) -> None:
        """If `element` is not `exact`ly the stored type, the library converts to it."""
        super().__init__(shape, element.name)
        self.element, self.exact = element, exact
        self.held, self.name, self.sources = held, name, sources

    def _read(self, box: Box) -> Array:
        with reading(self.label), self.held.open(), ExitStack() as watched:
            for source in self.sources:
                watched.enter_context(source.open())
            dataset = self.held.handles.get(_prepare, *self.held, self.name, keep=2)
            outer = box[: dataset.ndim]
            inner: Any = (..., *box[dataset.ndim :])
            try:
                return self.element.decode(self._stored(dataset, outer)[inner])
            except OSError:
                _require_filters(dataset)
                raise

    def _stored(self, dataset: Any, box: Box) -> Array:
        raw = np.empty(extent(box) + self.shape[len(box) :], self.element.raw)
        space = memory = h5py.h5s.ALL
        if box:
            space, memory = dataset.id.get_space(), h5py.h5s.create_simple(extent(box))
            space.select_hyperslab(tuple(s.start for s in box), extent(box))
        if raw.size:
            kind = dataset.id.get_type() if self.exact else h5py.h5t.py_create(dataset.dtype)
            dataset.id.read(memory, space, raw, kind)
        return raw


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
