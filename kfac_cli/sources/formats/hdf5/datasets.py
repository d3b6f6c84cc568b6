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

# The most that is cached of chunks that are not compressed, and so are cheap to read again.
CHUNK_CACHE = 40 * 2**20
# A cache gets this many bytes more than the row of chunks that it is for.
CACHE_MARGIN = 2**20
# HDF5 advises a prime number of slots, far above the number of chunks in the cache.
CACHE_SLOTS = 100_003
# HDF5's default for how readily it evicts a chunk that has been read in full.
CACHE_PREEMPTION = 0.75
# Each open dataset has a cache, and two may be read side by side.
KEPT_DATASETS = 2
# HDF5's own narrow floats, by their bytes and their bits of exponent. h5py would widen them.
NARROW_FLOATS = {(2, 8): "bfloat16", (1, 4): "float8_e4m3fn", (1, 5): "float8_e5m2"}
FILTER_NAMES = {32001: "Blosc", 32004: "LZ4", 32015: "Zstandard", 32026: "Blosc2"}


def lazy_array(dataset: Any, file: KeptOpen, name: str, sources: list[File]) -> LazyArray:
    """Return the h5py `dataset`, which lies at the path `name` in `file`, as a lazy array.

    Where its bytes lie plainly in the file, they are read without the library. An array type
    adds its axes to the dataset's. `sources` are the files behind a virtual dataset.
    """
    shape = dataset.shape + dataset.dtype.shape
    element, is_exact = _element_of(dataset)
    declared_bytes = math.prod(shape) * element.raw.itemsize
    stored_bytes = dataset.id.get_storage_size()
    if is_exact and stored_bytes > 0 and stored_bytes == declared_bytes:
        offset = dataset.id.get_offset()  # None unless it is stored in one run
        if offset is not None:
            return Strided(file, offset, element, shape)
    if not dataset.is_virtual:
        require_backed(declared_bytes, stored_bytes)
    return Dataset(shape, element, is_exact, file, name, sources)


def _element_of(dataset: Any) -> tuple[Element, bool]:
    """Return the type in which to read `dataset`, and whether it has exactly the stored bytes."""
    stored_type = dataset.id.get_type()
    while isinstance(stored_type, h5py.h5t.TypeArrayID):
        stored_type = stored_type.get_super()
    dtype = dataset.dtype.base
    if stored_type == h5py.h5t.py_create(dtype):
        return Element.of(dtype), True
    narrow = _narrow_float(stored_type)
    if narrow is not None:
        return narrow, True
    return Element.of(dtype), False


def _narrow_float(stored_type: Any) -> Element | None:
    """Return the one of NARROW_FLOATS that HDF5's `stored_type` is, or None."""
    if not isinstance(stored_type, h5py.h5t.TypeFloatID):
        return None
    itemsize = stored_type.get_size()
    _sign_position, _exponent_position, exponent_bits, *_ = stored_type.get_fields()
    name = NARROW_FLOATS.get((itemsize, exponent_bits))
    uses_every_bit = stored_type.get_precision() == 8 * itemsize
    if name is None or not uses_every_bit:
        return None
    is_big_endian = stored_type.get_order() == h5py.h5t.ORDER_BE
    return Element.named(name, ">" if is_big_endian else "<")


class Dataset(LazyArray):
    """A dataset that only the library can read, such as a chunked or a virtual one.

    It lies at the path `name` in `file`, and `sources` are the files behind a virtual one.
    `is_exact` says that `element` is the stored type. Otherwise the library converts to it.
    """

    concurrent = False  # the library has one lock and one cache

    def __init__(
        self,
        shape: Shape,
        element: Element,
        is_exact: bool,
        file: KeptOpen,
        name: str,
        sources: list[File],
    ) -> None:
        super().__init__(shape, element.name)
        self.element = element
        self.is_exact = is_exact
        self.file = file
        self.name = name
        self.sources = sources

    def _read(self, box: Box) -> Array:
        handles, file = self.file
        # Each `open` refuses the values if its file changes meanwhile.
        with reading(self.label), self.file.open(), ExitStack() as watched:
            for source in self.sources:
                watched.enter_context(source.open())
            dataset = handles.get(_open_with_cache, handles, file, self.name, keep=KEPT_DATASETS)
            # The library cannot select along the axes of an array type, which come last.
            dataset_box = box[: dataset.ndim]
            within_entries: Any = (..., *box[dataset.ndim :])
            try:
                raw = self._read_raw(dataset, dataset_box)
            except OSError:
                _require_filters(dataset)
                raise
            return self.element.decode(raw[within_entries])

    def _read_raw(self, dataset: Any, box: Box) -> Array:
        """Return the entries in `box`, not yet decoded, with an array type's axes whole."""
        lengths = extent(box)
        raw = np.empty(lengths + self.shape[len(box) :], self.element.raw)
        if box:
            file_space = dataset.id.get_space()
            file_space.select_hyperslab(tuple(cut.start for cut in box), lengths)
            memory_space = h5py.h5s.create_simple(lengths)
        else:
            file_space = h5py.h5s.ALL
            memory_space = h5py.h5s.ALL
        if raw.size:
            dtype = dataset.id.get_type() if self.is_exact else h5py.h5t.py_create(dataset.dtype)
            dataset.id.read(memory_space, file_space, raw, dtype)
        return raw


def _open_with_cache(handles: Handles, file: File, name: str) -> Any:
    """Return the dataset `name`, with a cache for one row of chunks so each is unpacked once."""
    root = opened(handles, file)
    dataset = root[os.fsencode(name)]
    if not dataset.chunks:
        return dataset
    if _missing_filters(dataset):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401  (importing it registers its filters)
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(CACHE_SLOTS, _cache_bytes(dataset), CACHE_PREEMPTION)
    del dataset  # a cache is set only when the dataset is first opened
    return h5py.Dataset(h5py.h5d.open(root.id, os.fsencode(name), access), readonly=True)


def _cache_bytes(dataset: Any) -> int:
    """Return the size of a cache for the chunks that share their range on the first axis."""
    later_axes = zip(dataset.shape[1:], dataset.chunks[1:], strict=True)
    chunks_in_row = math.prod(math.ceil(length / step) for length, step in later_axes)
    row_bytes: int = chunks_in_row * math.prod(dataset.chunks) * dataset.dtype.itemsize
    is_filtered = dataset.id.get_create_plist().get_nfilters() > 0
    # Unpacking again is slow, so compressed chunks may take a quarter of the free memory.
    limit = free_memory() // 4 if is_filtered else CHUNK_CACHE
    return min(row_bytes + CACHE_MARGIN, limit)


def _missing_filters(dataset: Any) -> list[int]:
    """Return the codes of the dataset's filters that are not installed."""
    properties = dataset.id.get_create_plist()
    codes = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    return [code for code in codes if not h5py.h5z.filter_avail(code)]


def _require_filters(dataset: Any) -> None:
    """Raise SourceError if the dataset needs a filter that is not installed."""
    missing = _missing_filters(dataset)
    if missing:
        name = FILTER_NAMES.get(missing[0], missing[0])
        raise SourceError(
            f"it is compressed with the HDF5 filter {name}, which is not "
            "installed. Install kfac-cli with the extra hdf5-filters (the hdf5plugin package)."
        )
