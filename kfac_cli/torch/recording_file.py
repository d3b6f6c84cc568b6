"""Writes a recording, a batch at a time."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import h5py
import numpy as np

from kfac_cli.model.arrays import Array, Shape, extent, row_boxes
from kfac_cli.model.held import Held
from kfac_cli.model.recording import (
    ARRAYS,
    FISHER_GRADS,
    NORMS,
    REASONS_KEY,
    SKIPPED_KEY,
    VERSION_KEY,
    VERSIONS,
)
from kfac_cli.output import atomic
from kfac_cli.output.destination import require_writable, writing
from kfac_cli.output.shield import ShieldedFile, open_shielded
from kfac_cli.version import __version__

# Entries in a chunk. Datasets are chunked so that they can grow.
CHUNK = 2**17


class Positions(NamedTuple):
    """The samples that one batch gave a module."""

    grid: Shape  # [N, *positions]
    mask: Array | None  # of the shape `grid`, with 1 for a real position


class RecordingFile:
    """An open recording. Each method raises OutputError if the disk has failed."""

    def __init__(self, file: Any, shield: ShieldedFile | None, label: str) -> None:
        """`shield` is None for a recording in memory."""
        self.file = file
        self.shield = shield
        self.label = label
        self.batches: dict[str, list[Positions]] = defaultdict(list)  # by module

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a failure of the disk inside the block into an OutputError."""
        with writing(self.label):
            yield
            if self.shield:
                self.shield.raise_failure()

    def append(self, module: str, inputs: Array, grads: Array, positions: Positions) -> None:
        """Add a batch's examples. The shorter of it and the earlier ones is padded with zeros."""
        with self._writing():
            group = self.file.require_group(module)
            _append_examples(group, "input", inputs)
            _append_examples(group, "grad_output", grads)
        self.batches[module].append(positions)

    def put_pass(self, module: str, number: int, grads: Array) -> None:
        """Save the gradients [n, ...] of one of a Fisher's passes, for the latest batch."""
        with self._writing():
            group = self.file[module]
            start = len(group["grad_output"]) - len(grads)
            _put(group, FISHER_GRADS, (start, number), grads[:, None])

    def add(self, module: str, name: str, values: Array) -> None:
        """Add `values` to the module's array `name`, which starts from zero."""
        with self._writing():
            group = self.file.require_group(module)
            if name in group:
                group[name][...] += values
            else:
                group[name] = values

    def remove(self, name: str) -> None:
        """Remove a module or one of its arrays, if it is there."""
        with self._writing():
            self.file.pop(name, None)

    def finish_module(self, module: str, attributes: Mapping[str, Any]) -> None:
        """Write a module's attributes, and a mask if any of its positions may be padding."""
        mask = _joined_mask(self.batches[module])
        with self._writing():
            self.file[module].attrs.update(attributes)
            if mask is not None:
                self.file[module]["mask"] = mask

    def contents(self) -> str | Held:
        """Return the file's path, or all that a recording in memory holds."""
        if self.shield:
            return self.label
        arrays = {}
        attributes = {"": dict(self.file.attrs)}

        def take(path: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset):
                arrays[path] = node[()]
            else:
                attributes[path] = dict(node.attrs)

        self.file.visititems(take)
        return Held("recording", arrays, attributes)

    def finish(self, skipped: Mapping[str, str], attributes: Mapping[str, Any]) -> None:
        """Write the file's versions and `attributes`, and why each module was `skipped`."""
        with self._writing():
            groups = [self.file[module] for module in self.batches if module not in skipped]
            # The older version serves where it can, so that an older kfac reads the file too.
            is_newer = any(FISHER_GRADS in one or one.attrs["module"] in NORMS for one in groups)
            self.file.attrs.update(attributes)
            self.file.attrs[VERSION_KEY] = VERSIONS[1] if is_newer else VERSIONS[0]
            self.file.attrs["kfac_version"] = __version__
            if skipped:
                self.file.attrs[SKIPPED_KEY] = list(skipped)
                self.file.attrs[REASONS_KEY] = list(skipped.values())


def _append_examples(group: Any, name: str, values: Array) -> None:
    """Append `values` [n, ...] to a dataset along its first axis."""
    _put(group, name, (len(group.get(name, ())),), values)


def _put(group: Any, name: str, start: Shape, values: Array) -> None:
    """Write `values` to a dataset, from `start` on its first axes. Every axis grows to fit."""
    if name not in group:
        group.create_dataset(
            name,
            (0,) * values.ndim,
            values.dtype,
            maxshape=(None,) * values.ndim,
            chunks=extent(next(row_boxes(values.shape, CHUNK))),
        )
    dataset = group[name]
    origin = start + (0,) * (values.ndim - len(start))
    end = tuple(first + length for first, length in zip(origin, values.shape, strict=True))
    dataset.resize(_enclosing([dataset.shape, end]))
    dataset[tuple(map(slice, origin, end))] = values


def _joined_mask(batches: Sequence[Positions]) -> Array | None:
    """Return the mask of all the batches, or None if none has a mask and all are as long."""
    positions = _enclosing([batch.grid[1:] for batch in batches])
    if all(batch.mask is None and batch.grid[1:] == positions for batch in batches):
        return None
    masks = []
    for batch in batches:
        mask = np.zeros((batch.grid[0], *positions), np.uint8)
        mask[_corner(batch.grid)] = 1 if batch.mask is None else batch.mask
        masks.append(mask)
    return np.concatenate(masks)


def _enclosing(shapes: Sequence[Shape]) -> Shape:
    """Return the smallest shape that each of `shapes` fits in."""
    return tuple(max(lengths) for lengths in zip(*shapes, strict=True))


def _corner(shape: Shape) -> tuple[slice, ...]:
    """Return the slices that take `shape` from the start of a larger array."""
    return tuple(slice(length) for length in shape)


@contextmanager
def new_recording(path: str | None, force: bool) -> Iterator[RecordingFile]:
    """Yield an empty recording, which appears at `path` if the block ends well.

    It may replace an earlier recording, and with `force` any file. With no `path` it is in memory.
    """
    if path is None:
        with h5py.File(io.BytesIO(), "w") as file:
            yield RecordingFile(file, None, "the recording")
        return
    with ExitStack() as stack:
        with writing(path):
            require_writable(path, force or _is_replaceable(path))
            stream = stack.enter_context(atomic.replacing(os.path.realpath(path)))
            file, shield = stack.enter_context(open_shielded(stream))
        yield RecordingFile(file, shield, path)
        with writing(path):
            stack.close()


def _is_replaceable(path: str) -> bool:
    """Return whether `path` is an empty file, or a recording to which no result was added."""
    if not os.path.isfile(path):
        return False
    if not h5py.is_hdf5(path):
        return os.path.getsize(path) == 0
    with h5py.File(path) as file:
        return VERSION_KEY in file.attrs and file.visititems(_foreign_name) is None


def _foreign_name(name: str, node: Any) -> str | None:
    """Return `name` for a dataset that the recorder does not write. That stops h5py's visit."""
    _, _, last_part = name.rpartition("/")
    if isinstance(node, h5py.Dataset) and last_part not in ARRAYS:
        return name
    return None
