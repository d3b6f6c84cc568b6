"""Shards with an index, as Hugging Face saves them: `weight_map` gives each array's file."""

import json
import os
import re
from collections.abc import Callable

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_count, require_header
from kfac_cli.model.tree import Node, Unreadable
from kfac_cli.sources.formats.binary.files import cause

INDEX = re.compile(r"\.(safetensors|bin)\.index(\.\w+)?\.json$")


def weight_map(path: str) -> dict[str, str]:
    """Return each array's file, by the array's name, from the index at `path`."""
    require_header(os.path.getsize(path))
    with open(path, "rb") as stream:
        files = json.load(stream)["weight_map"]
    require_count(len(files))
    return {str(name): os.path.normpath(file) for name, file in files.items()}


def joined(files: dict[str, str], read: Callable[[str], Node]) -> Node:
    """Return one tree of the arrays in all shards. One that cannot be found is Unreadable.

    `files` is the weight map, and `read` returns the tree of a shard from its file's name.
    """
    names_by_file: dict[str, list[str]] = {}
    for name, file in files.items():
        names_by_file.setdefault(file, []).append(name.strip("/"))
    tree = Node()
    for file, names in names_by_file.items():
        leaves: dict[str, Node] = {}
        try:
            leaves = read(file).leaves()
        except FileNotFoundError:
            absent = Unreadable(f"its shard {file} is missing. Restore it.")
        except Exception as error:
            absent = Unreadable(f"its shard {file} is unreadable: {cause(error)}")
        else:
            absent = Unreadable(f"its shard {file} lacks it.")
        # Arrays that the index leaves out are listed too.
        for name in dict.fromkeys([*names, *leaves]):
            content = leaves[name].content if name in leaves else None
            tree.add(name, content or absent)
    return tree


def require_shards(files: dict[str, str], folder: str) -> None:
    """Raise SourceError unless each file of the weight map `files` lies in `folder`."""
    for file in set(files.values()):
        if not os.path.isfile(os.path.join(folder, file)):
            raise SourceError(f"its shard {file} is missing. Restore it.")
