"""The one way in which `select`, `exclude` and a config's overrides choose among names."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple


class Names(NamedTuple):
    """All that one array, layer or module goes by."""

    own: Sequence[str]
    # The parameter or the module that it belongs to, such as `fc1.weight` for `state/0/GG/0`.
    owners: Sequence[str | None] = ()
    # It is a file or a group that cannot be read, so any name under it may have been meant.
    unopened: bool = False


class Globs(NamedTuple):
    """Shell patterns, in which `*` crosses `/`. With no `select`, everything is selected."""

    select: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def cover(self, names: Names) -> bool:
        """Is it selected, and not excluded?"""
        if self.select and not any(selects(glob, names) for glob in self.select):
            return False
        return not any(_excludes(glob, names) for glob in self.exclude)


def selects(glob: str, names: Names) -> bool:
    """Does `glob` choose it, by one of its own names or by its owner's?"""
    glob = glob.lstrip("/")
    if _matches(glob, names.own) or _matches(glob, names.owners):
        return True
    return names.unopened and _could_match_inside(glob, names.own)


def unmatched(globs: Iterable[str], held: Sequence[Names]) -> list[str]:
    """Return those of `globs` that choose none of `held`."""
    return [glob for glob in globs if not any(selects(glob, names) for names in held)]


def _excludes(glob: str, names: Names) -> bool:
    """A glob that starts with `*` does not reach owners: `*.weight` must not take the factors."""
    glob = glob.lstrip("/")
    if _matches(glob, names.own):
        return True
    return not glob.startswith("*") and _matches(glob, names.owners)


def _matches(glob: str, names: Iterable[str | None]) -> bool:
    # A name such as blocks[0] also matches itself, though as a glob it would not.
    return any(name == glob or fnmatchcase(name, glob) for name in names if name is not None)


def _could_match_inside(glob: str, containers: Iterable[str]) -> bool:
    fixed_start = re.split(r"[*?[]", glob)[0]
    prefixes = (f"{name}/" for name in containers)
    return any(fixed_start.startswith(x) or x.startswith(fixed_start) for x in prefixes)
