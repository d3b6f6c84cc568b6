"""Source addresses: `FILE`, `FILE:NAME`, a folder, a quoted glob, or `-`."""

import glob
import os
import re

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address
from kfac_cli.text import join, natural, nearest

STDIN = "-"
WILDCARD = re.compile(r"(\*+|\?|\[[^]]+\])")
# Files of a folder among which a misspelt name is sought. More would make an error slow.
MOST_SIBLINGS = 10_000


def resolve(text: str) -> list[Address]:
    """Return the one address that `text` spells or, for a glob, its matches in natural order.

    Raise SourceError if there is no such file.
    """
    if text == STDIN:
        return [Address(text, text)]
    if not text:
        raise SourceError("a source's path is empty. Check the variable that gives it.")
    # A path and a name may both hold colons, so each is tried as the end of the path.
    colons = [index for index, character in enumerate(text) if character == ":"]
    path_ends = [len(text), *reversed(colons)]
    for end in path_ends:
        path = text[:end]
        if os.path.exists(path):
            return [Address(text, path, _name_in(text[end:]))]
    for end in path_ends:
        addresses = _expand(pattern=text[:end], suffix=text[end:])
        if addresses:
            return addresses
    raise SourceError(_why_missing(text))


def _name_in(suffix: str) -> str:
    """Return the name in the suffix `:NAME` of an address, without spare slashes."""
    return join(*suffix.removeprefix(":").split("/"))


def _expand(pattern: str, suffix: str) -> list[Address]:
    """Return an address for each match of `pattern`, or none if it is no glob.

    `suffix` is the `:NAME` that followed the pattern, or empty.
    """
    is_glob = re.search(r"[*?]|\[.+\]", pattern)
    if not is_glob:
        return []
    paths = sorted(glob.glob(pattern, recursive=True), key=natural)
    name = _name_in(suffix)
    return [Address(path + suffix, path, name, _wildcard_matches(pattern, path)) for path in paths]


def _wildcard_matches(pattern: str, path: str) -> tuple[str, ...]:
    """Return what each wildcard stood for: ("12",) for `step*.npy` and `step12.npy`.

    Where they cannot be told apart, as when `**/` stood for no folder, return the whole path.
    """
    regex = ""
    # Splitting gives literal text and wildcards in turn.
    for index, piece in enumerate(WILDCARD.split(os.path.normpath(pattern))):
        if index % 2 == 0:
            regex += re.escape(piece)
        elif "*" in piece:
            regex += "(.*)"
        else:
            regex += "(.)"
    match = re.fullmatch(regex, os.path.normpath(path))
    return match.groups() if match else (path,)


def _why_missing(text: str) -> str:
    """Return the message for an address that leads to no file."""
    path = re.sub(r"(\.\w+):.*", r"\1", text)  # drops a `:NAME` after an extension
    if os.path.islink(path):
        return f"{path}: it is a dangling link to {os.readlink(path)}. Restore its target."
    if re.search(r"[*?]", path):
        return f"{path}: no file matches this glob. Check the path."
    folder = os.path.dirname(path) or "."
    siblings = os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else []
    hint = nearest(os.path.basename(path), siblings[:MOST_SIBLINGS]) or " Check the path."
    return f"{path}: no such file or folder.{hint}"
