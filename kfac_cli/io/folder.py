"""A folder's array files, listed as one source."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from kfac_cli.io.contents import Contents, Unreadable, cause
from kfac_cli.io.formats import OtherFormatError, read_file
from kfac_cli.limits import require_count, require_nesting
from kfac_cli.text import join, natural

# A file with one of these that cannot be read is an error. Any other is passed over.
ARRAY_EXTENSIONS = re.compile(
    r"\.(npy|npz|h5|hdf5?|mat|safetensors|pth?|pth\.tar|ckpt)$|(state_dict|model)[^/]*\.bin$", re.I
)


def stem(path: str) -> str:
    """`path` less its extension. The `.A` of `conv1.A` and the `.0` of `layer.0` are not one."""
    return re.sub(r"(?<=[^/])\.(pth\.tar|[a-z][a-z0-9]+)$", "", path, flags=re.I)


def read_folder(folder: str) -> tuple[list[tuple[str, str, Contents]], list[str]]:
    """(name, relative path, contents) of each array file, and the paths of the other files."""
    read: dict[str, Contents] = {}
    others, arrays = [], 0
    for relative in sorted(_files(folder, "", ()), key=natural):
        path = os.path.join(folder, relative)
        try:
            read[relative] = read_file(path)
        except Exception as error:
            expected = ARRAY_EXTENSIONS.search(relative)
            if not expected and isinstance(error, OtherFormatError | FileNotFoundError):
                others.append(relative)
                continue
            read[relative] = Contents({"": Unreadable(cause(error), container=True)})
        arrays += len(read[relative].arrays)
        require_count(arrays)
    # Files that differ only in their extension keep it.
    uses = Counter(map(stem, read))
    return [(stem(p) if uses[stem(p)] == 1 else p, p, found) for p, found in read.items()], others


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
