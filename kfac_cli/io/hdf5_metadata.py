"""An HDF5 file's attributes and non-numeric datasets, which are read only to be copied."""

import os
import signal
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from kfac_cli.errors import SourceError
from kfac_cli.io.contents import reading
from kfac_cli.io.hdf5_open import h5py, open_file
from kfac_cli.io.strided import File

SECONDS_PER_OBJECT = 5


def portable(dtype: np.dtype[Any]) -> bool:
    """Would a value still hold in another file? An object reference would not."""
    return bool(h5py.check_string_dtype(dtype)) or not dtype.hasobject


def fetch(file: File, name: str) -> Any:
    with reading(f"{file.path}:{name}"):
        dataset = open_file(file)[os.fsencode(name)]
        if dataset.dtype.hasobject:
            _rehearse(dataset.file)
        return np.asarray(dataset[()], dtype=dataset.dtype)


def attributes(file: File, name: str) -> dict[str, Any]:
    """The portable ones, less MATLAB's, which would mark a copy's axes as reversed."""
    with reading(f"{file.path}:{name}"):
        node = open_file(file)[os.fsencode(name or "/")]
        dtypes = {key: node.attrs.get_id(key).dtype for key in node.attrs}
        if any(dtype.hasobject for dtype in dtypes.values()):
            _rehearse(node.file)
        return {
            key: node.attrs[key]
            for key, dtype in dtypes.items()
            if portable(dtype) and not str(key).startswith("MATLAB_")
        }


@cache
def _rehearse(root: Any) -> None:
    """Read the file's strings in a child process first.

    They are kept in a heap with no checksum, and the library loops for ever on a damaged one.
    """

    def read(_: str, node: Any) -> None:
        signal.alarm(SECONDS_PER_OBJECT)
        for key in node.attrs:
            with suppress(Exception):
                node.attrs[key]
        if isinstance(node, h5py.Dataset) and h5py.check_string_dtype(node.dtype):
            signal.alarm(SECONDS_PER_OBJECT + min((node.size or 0) // 10**6, 600))
            with suppress(Exception):
                node[()]

    with warnings.catch_warnings(action="ignore"):  # the child needs no other thread
        child = os.fork()
    if not child:
        try:
            read("", root)
            root.visititems(read)
        finally:
            os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise SourceError("the file's text attributes or datasets are damaged. Copy it again.")
