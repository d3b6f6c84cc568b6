"""Writes a recording, a batch at a time."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import h5py
import numpy as np

from kfac_cli.model.arrays import Array, Shape, extent, row_boxes
from kfac_cli.model.recording import ARRAYS, REASONS, SKIPPED, VERSION, VERSION_KEY
from kfac_cli.output import atomic
from kfac_cli.output.destination import require_writable, writing
from kfac_cli.output.shield import ShieldedFile, open_shielded
from kfac_cli.version import __version__

# Entries in a chunk. Datasets are chunked so that they can grow.
CHUNK = 2**17


class Appended(NamedTuple):
    grid: Shape  # the examples and positions of one batch
    mask: Array | None


class RecordingFile:
    """An open recording. Each method raises OutputError if the disk has failed."""

    def __init__(self, file: Any, shield: ShieldedFile, label: str) -> None:
        self.file = file
        self.shield = shield
        self.label = label
        self.batches = defaultdict[str, list[Appended]](list)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with writing(self.label):
            yield
            self.shield.raise_failure()

    def append(self, name: str, inputs: Array, grads: Array, batch: Appended) -> None:
        """Add a batch's examples. The shorter of it and the earlier ones is padded with zeros."""
        with self._writing():
            group = self.file.require_group(name)
            for role, values in (("input", inputs), ("grad_output", grads)):
                if role not in group:
                    group.create_dataset(
                        role,
                        (0, *values.shape[1:]),
                        values.dtype,
                        maxshape=(None,) * values.ndim,
                        chunks=extent(next(row_boxes(values.shape, CHUNK))),
                    )
                start, *rest = group[role].shape
                group[role].resize((start + len(values), *map(max, rest, values.shape[1:])))
                group[role][start:, *map(slice, values.shape[1:])] = values
        self.batches[name].append(batch)

    def add(self, name: str, role: str, values: Array) -> None:
        """Add `values` to a sum."""
        with self._writing():
            group = self.file.require_group(name)
            if role in group:
                group[role][...] += values
            else:
                group[role] = values

    def remove(self, name: str) -> None:
        with self._writing():
            self.file.pop(name, None)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        """Finish a module: its attributes, and a mask if any of its positions is padding."""
        batches = self.batches[name]
        grid = tuple(map(max, zip(*(x.grid[1:] for x in batches), strict=True)))
        with self._writing():
            self.file[name].attrs.update(attributes)
            if any(x.mask is not None or x.grid[1:] != grid for x in batches):
                parts = [np.zeros((x.grid[0], *grid), np.uint8) for x in batches]
                for part, x in zip(parts, batches, strict=True):
                    part[*map(slice, x.grid)] = 1 if x.mask is None else x.mask
                self.file[name]["mask"] = np.concatenate(parts)

    def finish(self, skipped: Mapping[str, str]) -> None:
        with self._writing():
            self.file.attrs.update({VERSION_KEY: VERSION, "kfac_version": __version__})
            if skipped:
                self.file.attrs.update({SKIPPED: [*skipped], REASONS: [*skipped.values()]})


@contextmanager
def new_recording(path: str, force: bool) -> Iterator[RecordingFile]:
    """The file appears if the block ends well. It may replace an earlier recording."""
    with ExitStack() as stack:
        with writing(path):
            require_writable(path, force or _replaceable(path))
            stream = stack.enter_context(atomic.replacing(os.path.realpath(path)))
            file, shield = stack.enter_context(open_shielded(stream))
        yield RecordingFile(file, shield, path)
        with writing(path):
            stack.close()


def _replaceable(path: str) -> bool:
    """Is it empty, or a recording of the recorder's to which no result was added?"""
    if not os.path.isfile(path) or not h5py.is_hdf5(path):
        return os.path.isfile(path) and not os.path.getsize(path)
    with h5py.File(path) as file:

        def foreign(name: str, node: Any) -> bool | None:
            return (
                isinstance(node, h5py.Dataset) and name.rpartition("/")[2] not in ARRAYS
            ) or None

        return VERSION_KEY in file.attrs and not file.visititems(foreign)
