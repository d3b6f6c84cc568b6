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
    require_header(os.path.getsize(path))
    with open(path, "rb") as stream:
        files = json.load(stream)["weight_map"]
    require_count(len(files))
    return {str(name): os.path.normpath(file) for name, file in files.items()}


def joined(files: dict[str, str], read: Callable[[str], Node]) -> Node:
    """The arrays under the index's keys."""
    tree, shards = Node(), dict[str, list[str]]()
    for name, file in files.items():
        shards.setdefault(file, []).append(name.strip("/"))
    for file, names in shards.items():
        try:
            held, why = read(file).leaves(), "lacks it."
        except FileNotFoundError:
            held, why = {}, "is missing. Restore it."
        except Exception as error:
            held, why = {}, f"is unreadable: {cause(error)}"
        for name in dict.fromkeys([*names, *held]):
            content = held[name].content if name in held else None
            tree.add(name, content or Unreadable(f"its shard {file} {why}"))
    return tree


def require_shards(files: dict[str, str], folder: str) -> None:
    for file in set(files.values()):
        if not os.path.isfile(os.path.join(folder, file)):
            raise SourceError(f"its shard {file} is missing. Restore it.")
