"""MATLAB's level 5 files, which `save` writes unless it is given -v7.3. SciPy reads them whole."""

import math
import subprocess
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.io
from scipy.io.matlab import MatlabFunction, MatlabOpaque, mat_struct

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_loadable
from kfac_cli.model.arrays import InMemory
from kfac_cli.model.tree import Content, Node, NotNumbers, Unreadable, complex_numbers
from kfac_cli.sources.formats.binary.elements import REAL_KINDS
from kfac_cli.sources.formats.binary.files import File
from kfac_cli.sources.formats.objects import Child, ObjectWalk

# MATLAB stores a matrix of whole numbers in the narrowest type that holds them.
FLOAT_CLASSES = {"double": np.float64, "single": np.float32}


def read(file: File) -> Node:
    """Return the variables by name, with a struct's fields and a cell array's items under them."""
    listed = scipy.io.whosmat(file.path, appendmat=False)
    entries = sum(math.prod(shape) for _, shape, class_name in listed if class_name != "sparse")
    require_loadable(max(file.size, np.float64().itemsize * entries))
    _rehearse(file.path)
    loaded = _load(file.path)
    variables = {name: value for name, value in loaded.items() if not name.startswith("__")}
    for name, _, class_name in listed:
        value = variables.get(name)
        is_float = class_name in FLOAT_CLASSES
        if is_float and isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            variables[name] = value.astype(FLOAT_CLASSES[class_name])
    return ObjectWalk(_leaf, _children).tree(variables)


def _rehearse(path: str) -> None:
    """Load the file in another process first, and raise SourceError if that one crashes.

    SciPy trusts the file's type codes, and a damaged one crashes the process.
    """
    command = [sys.executable, "-P", "-m", __name__, path]
    killed_by_signal = subprocess.run(command, capture_output=True).returncode < 0
    if killed_by_signal:
        raise SourceError("it is a MATLAB file, but is damaged. Copy or save it again.")


def _load(path: str) -> dict[str, Any]:
    """Return the file's variables by name, along with SciPy's own `__header__` and the like."""
    with warnings.catch_warnings():
        # SciPy only warns of a variable that it could not read, or that it has replaced.
        warnings.simplefilter("error")
        return dict(scipy.io.loadmat(path, struct_as_record=False, appendmat=False))


def _leaf(value: Any) -> Content | None:
    """Return what a MATLAB value counts as, or None for a struct or a cell array."""
    if isinstance(value, MatlabFunction):
        return NotNumbers("a function")
    if isinstance(value, MatlabOpaque):
        return Unreadable("it is an object, such as a table or a gpuArray. Save a plain matrix.")
    if hasattr(value, "toarray"):
        return Unreadable("it is a sparse matrix. Save full() of it.")
    if not isinstance(value, np.ndarray) or value.dtype.kind == "O":
        return None
    if value.dtype.kind == "c":
        return complex_numbers(value.shape)
    if value.dtype.kind not in REAL_KINDS:
        return NotNumbers("text")
    return InMemory(value.astype(value.dtype.newbyteorder("="), copy=False))


def _children(value: Any) -> Iterable[Child]:
    """Return the file's variables, a struct's fields or a cell array's items, with their keys."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, mat_struct):
        return [(key, field) for key, field in vars(value).items() if key != "_fieldnames"]
    if not isinstance(value, np.ndarray):
        return ()
    items = value.ravel(order="F")
    # A single struct is a 1 x 1 array of them, whose position would only lengthen the names.
    if len(items) == 1 and isinstance(items[0], mat_struct):
        return [("", items[0])]
    return enumerate(items)


if __name__ == "__main__":
    _load(sys.argv[1])
