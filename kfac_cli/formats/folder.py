"""A folder's array files, listed as one source."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from kfac_cli.formats.binary.files import cause
from kfac_cli.formats.detect import Listing, OtherFormatError, read_file
from kfac_cli.limits import require_count, require_nesting
from kfac_cli.model.store import Handles
from kfac_cli.model.tree import Node, Unreadable
from kfac_cli.text import join, natural, stem

# A file with one of these that cannot be read is an error. Any other is passed over.
ARRAY_EXTENSIONS = re.compile(
    r"\.(npy|npz|h5|hdf5?|mat|safetensors|pth?|pth\.tar|ckpt)$|(state_dict|model)[^/]*\.bin$", re.I
)


def read_folder(folder: str, handles: Handles) -> tuple[dict[str, tuple[str, Listing]], list[str]]:
    """Each array file's relative path and listing by its name, and the paths of the other files."""
    read: dict[str, Listing] = {}
    others, arrays = [], 0
    for relative in sorted(_files(folder, "", ()), key=natural):
        try:
            read[relative] = read_file(os.path.join(folder, relative), handles)
        except Exception as error:
            expected = ARRAY_EXTENSIONS.search(relative)
            if not expected and isinstance(error, OtherFormatError | FileNotFoundError):
                others.append(relative)
                continue
            read[relative] = Listing(Node().add("", Unreadable(cause(error), container=True)))
        arrays += read[relative].tree.arrays
        require_count(arrays)
    # Files that differ only in their extension keep it.
    uses = Counter(map(stem, read))
    return {stem(p) if uses[stem(p)] == 1 else p: (p, found) for p, found in read.items()}, others


def _files(root: str, relative: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Hidden files are left out: editors' copies, version control and unfinished writes."""
    real = os.path.realpath(os.path.join(root, relative))
    if real in ancestors:
        return
    require_nesting(len(ancestors))
    for entry in list(os.scandir(real)):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _files(root, join(relative, entry.name), (*ancestors, real))
        elif entry.is_file() or not os.path.exists(entry.path):
            yield join(relative, entry.name)
