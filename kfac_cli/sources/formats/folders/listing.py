"""A folder's array files, listed as one source."""

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kfac_cli.limits import require_count, require_nesting
from kfac_cli.model.store import Handles, Stray
from kfac_cli.model.tree import Node, Unreadable
from kfac_cli.sources.formats.binary.files import OtherFormatError, cause
from kfac_cli.sources.formats.detect import Listing, read_file
from kfac_cli.sources.formats.folders import rank_shards, sharded
from kfac_cli.sources.formats.foreign import is_named_for_arrays
from kfac_cli.text import join, natural, stem


class FolderItem(NamedTuple):
    """A file, or a checkpoint that is `spread` over the files of the folder `path`."""

    path: str  # from the top folder
    listing: Listing
    spread: bool = False


def read_folder(folder: str, handles: Handles) -> tuple[list[tuple[str, FolderItem]], list[Stray]]:
    """Each member with the name that it goes by, and the files of other kinds."""
    walk = _Walk(folder, handles)
    walk.visit("", ())
    # Files that differ only in their extension keep it.
    uses = Counter(stem(member.path) for member in walk.members if not member.spread)
    members = sorted(walk.members, key=lambda member: natural(member.path))
    names = (m.path if m.spread or uses[stem(m.path)] > 1 else stem(m.path) for m in members)
    return list(zip(names, members, strict=True)), sorted(
        walk.strays, key=lambda s: natural(s.path)
    )


class _Walk:
    def __init__(self, folder: str, handles: Handles) -> None:
        self.folder, self.handles, self.arrays = folder, handles, 0
        self.members, self.strays = list[FolderItem](), list[Stray]()

    def visit(self, relative: str, ancestors: tuple[str, ...]) -> None:
        if (real := os.path.realpath(os.path.join(self.folder, relative))) in ancestors:
            return
        require_nesting(len(ancestors))
        entries = list(os.scandir(real))
        files = [e.name for e in entries if e.is_file() or not os.path.exists(e.path)]
        if "_METADATA" in files:
            from kfac_cli.sources.formats.folders import orbax

            return self._add(relative, lambda: Listing(orbax.read(real, self.handles), True), True)
        taken = {*self._distributed(relative, real, files), *self._indexed(relative, real, files)}
        taken.update(self._rank_shards(relative, real, [x for x in files if x not in taken]))
        for path in (join(relative, name) for name in files if name not in taken):
            # Hidden files are editors' copies, version control and unfinished writes.
            if not os.path.basename(path).startswith("."):
                self._add(path, partial(read_file, os.path.join(self.folder, path), self.handles))
            elif is_named_for_arrays(path):
                self._pass_over(path, "it is a hidden file.")
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                self.visit(join(relative, entry.name), (*ancestors, real))

    def _distributed(self, relative: str, real: str, files: list[str]) -> list[str]:
        if not any(name.endswith((".distcp", ".metadata")) for name in files):
            return []
        from kfac_cli.sources.formats.folders import distributed

        if owned := distributed.owned(files):
            read = partial(distributed.read, real, owned, self.handles)
            self._add(relative, lambda: Listing(read(), objects=True), spread=True)
        return owned

    def _rank_shards(self, relative: str, real: str, files: list[str]) -> list[str]:
        owned = [name for name in files if rank_shards.FILE.fullmatch(name)]
        if owned:
            read = partial(rank_shards.read, real, owned, self.handles)
            self._add(relative, lambda: Listing(read()), spread=True)
        return owned

    def _indexed(self, relative: str, real: str, files: list[str]) -> list[str]:
        taken: list[str] = []

        def read(index: str) -> Listing:
            shards = sharded.weight_map(os.path.join(real, index))
            if ".safetensors." not in index:  # these shards stay files of their own
                sharded.require_shards(shards, real)
                return Listing(Node())
            taken.extend(shards.values())
            return read_index(shards, real, self.handles)

        for index in filter(sharded.INDEX.search, files):
            taken.append(index)
            self._add(relative, partial(read, index), spread=True, blamed=join(relative, index))
        return taken

    def _add(
        self, path: str, read: Callable[[], Listing], spread: bool = False, blamed: str = ""
    ) -> None:
        try:
            member = FolderItem(path, read(), spread)
        except Exception as error:
            foreign = isinstance(error, OtherFormatError | FileNotFoundError)
            if foreign and not spread and not is_named_for_arrays(path):
                return self._pass_over(path, cause(error))
            broken = Listing(Node().add("", Unreadable(cause(error), container=True)))
            member = FolderItem(blamed or path, broken, spread and not blamed)
        self.members.append(member)
        self.arrays += member.listing.tree.arrays
        require_count(self.arrays)

    def _pass_over(self, path: str, reason: str) -> None:
        self.strays.append(Stray(stem(path), os.path.join(self.folder, path), reason))


def read_index(shards: dict[str, str], folder: str, handles: Handles) -> Listing:
    def read(file: str) -> Node:
        return read_file(os.path.join(folder, file), handles).tree

    return Listing(sharded.joined(shards, read))
