"""Levanter: a zarr array for each leaf, in one OCDBT database or in folders, and no list of them.

`metadata.json` is written last, and has the step.
"""

import os

from kfac_cli.limits import require_count
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Node, Unreadable
from kfac_cli.sources.formats.binary.files import File, cause
from kfac_cli.sources.formats.folders import orbax

METADATA = "metadata.json"
DATABASE = "manifest.ocdbt"
# The file that describes an array in zarr 3, and in zarr 2.
ZARR3 = "zarr.json"
HEADERS = ZARR3, ".zarray"


def is_checkpoint(folder: str, files: list[str]) -> bool:
    """Return whether `folder`, which directly holds `files`, is one of Levanter's checkpoints."""
    return METADATA in files and (DATABASE in files or bool(_headers_in_folders(folder)))


def read(folder: str, handles: Handles) -> Node:
    """Return the arrays of the checkpoint `folder`, by their keys in the saved tree."""
    orbax.require_tensorstore("Levanter")
    index = File.at(os.path.join(folder, METADATA))
    has_database = os.path.exists(os.path.join(folder, DATABASE))
    headers = _headers_in_database(folder) if has_database else _headers_in_folders(folder)
    require_count(len(headers))
    stored_bytes = orbax.bytes_under(folder)
    tree = Node()
    for header in sorted(headers):
        name, file = os.path.split(header)
        spec = orbax.array_spec(folder, name, {"use_zarr3": file == ZARR3})
        try:
            tree.add(name, orbax.zarr_array(handles, index, spec, stored_bytes))
        except Exception as error:
            tree.add(name, Unreadable(cause(error)))
    return tree


def _headers_in_database(folder: str) -> list[str]:
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    database = tensorstore.KvStore.open(spec).result(orbax.OPEN_TIMEOUT_SECONDS)
    keys = [key.decode() for key in database.list().result(orbax.OPEN_TIMEOUT_SECONDS)]
    return [key for key in keys if os.path.basename(key) in HEADERS]


def _headers_in_folders(folder: str) -> list[str]:
    headers = []
    for subfolder, folders, files in os.walk(folder):
        # Whatever has metadata of its own is another checkpoint.
        if subfolder != folder and {METADATA, orbax.METADATA}.intersection(files):
            folders.clear()
            continue
        paths = [os.path.join(subfolder, file) for file in files if file in HEADERS]
        headers += [os.path.relpath(path, folder) for path in paths]
    return headers
