"""An HDF5 file's attributes and non-numeric datasets, which may hold text."""

import os
from typing import Any

import h5py
import numpy as np

from kfac_cli.model.store import Handles
from kfac_cli.sources.formats.binary.files import File, reading
from kfac_cli.sources.formats.hdf5.guard import opened, rehearse


def portable(dtype: np.dtype[Any]) -> bool:
    """Return whether a value of `dtype` can be copied to another file. A reference cannot."""
    return bool(h5py.check_string_dtype(dtype)) or not dtype.hasobject


def fetch(handles: Handles, file: File, name: str) -> Any:
    """Return the whole dataset `name` of `file`, which holds text or records."""
    with reading(f"{file.path}:{name}"):
        dataset = opened(handles, file)[os.fsencode(name)]
        if dataset.dtype.hasobject:
            handles.get(rehearse, file)
        return np.asarray(dataset[()], dtype=dataset.dtype)


def attributes(handles: Handles, file: File, name: str) -> dict[str, Any]:
    """Return the attributes of the group or dataset `name` that can be copied to another file.

    MATLAB's are left out, since they would mark a copy's axes as reversed.
    """
    with reading(f"{file.path}:{name}"):
        node = opened(handles, file)[os.fsencode(name)]
        dtypes = {key: node.attrs.get_id(key).dtype for key in node.attrs}
        if any(dtype.hasobject for dtype in dtypes.values()):
            handles.get(rehearse, file)
        return {
            key: node.attrs[key]
            for key, dtype in dtypes.items()
            if portable(dtype) and not str(key).startswith("MATLAB_")
        }
