"""A folder's array files, listed as one source."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from kfac_cli.limits import require_count, require_nesting
from kfac_cli.model.store import Bundle, Handles, Stray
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
    """Return each array file under `folder` with the name that it goes by, and the other files.

    Both lists are in natural order. A file goes by its path less its extension, unless another
    differs from it only in that.
    """
    walk = _FolderWalk(folder, handles)
    walk.visit("", ancestors=())
    return _named(walk)


def read_bundle(
    bundle: Bundle, handles: Handles
) -> tuple[list[tuple[str, FolderItem]], list[Stray]]:
    """Return what `read_folder` would if the folder held only `bundle`, under the bundle's names.

    The folder is not listed, since it may hold thousands of other checkpoints.
    """
    walk = _FolderWalk(bundle.folder, handles)
    files_by_folder: defaultdict[str, list[str]] = defaultdict(list)
    for path in bundle.names:
        if os.path.isdir(os.path.join(bundle.folder, path)):
            walk.visit(path, ancestors=())
        else:
            files_by_folder[os.path.dirname(path)].append(os.path.basename(path))
    for path, files in files_by_folder.items():
        walk.add_files(_Subfolder(path, os.path.realpath(os.path.join(bundle.folder, path))), files)
    named_items, strays = _named(walk)
    return [(_in_bundle(bundle, name, item), item) for name, item in named_items], strays


def _in_bundle(bundle: Bundle, name: str, item: FolderItem) -> str:
    """Return what `item`, which goes by `name` in its folder, goes by in `bundle`."""
    if item.path in bundle.names:
        return bundle.names[item.path]
    for path, new_name in bundle.names.items():
        if name.startswith(f"{path}/"):
            return new_name + name.removeprefix(path)
    return name


def _named(walk: "_FolderWalk") -> tuple[list[tuple[str, FolderItem]], list[Stray]]:
    """Return the items of a finished `walk` with their names, and its strays."""
    uses_of_stem = Counter(stem(item.path) for item in walk.items if not item.spread)
    named_items = []
    for item in sorted(walk.items, key=lambda item: natural(item.path)):
        keeps_extension = item.spread or uses_of_stem[stem(item.path)] > 1
        name = item.path if keeps_extension else stem(item.path)
        named_items.append((name, item))
    strays = sorted(walk.strays, key=lambda stray: natural(stray.path))
    return named_items, strays


def read_index(shards: dict[str, str], folder: str, handles: Handles) -> Listing:
    """Return the arrays of an index as one file's. `shards` gives each one's file in `folder`."""

    def read_shard(file: str) -> Node:
        return read_file(os.path.join(folder, file), handles).tree

    return Listing(sharded.joined(shards, read_shard))


class _Subfolder(NamedTuple):
    path: str  # from the top folder
    real_path: str  # absolute, with its links resolved


class _FolderWalk:
    """Collects the `items` and the `strays` under one folder."""

    def __init__(self, top: str, handles: Handles) -> None:
        self.top = top
        self.handles = handles
        self.items: list[FolderItem] = []
        self.strays: list[Stray] = []
        self.arrays = 0

    def visit(self, path: str, ancestors: tuple[str, ...]) -> None:
        """Collect what lies under the subfolder `path`.

        `ancestors` are the real paths of the folders above it, so that a link back is not followed.
        """
        folder = _Subfolder(path, os.path.realpath(os.path.join(self.top, path)))
        if folder.real_path in ancestors:
            return
        require_nesting(len(ancestors))
        entries = list(os.scandir(folder.real_path))
        # A dangling link counts as a file, so that it is reported.
        files = [entry.name for entry in entries if entry.is_file() or not os.path.exists(entry)]
        if "_METADATA" in files:
            self._add_orbax(folder)
            return

        if "metadata.json" in files and self._add_levanter(folder, files):
            return

        self.add_files(folder, files)
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                self.visit(join(path, entry.name), (*ancestors, folder.real_path))

    def add_files(self, folder: _Subfolder, files: list[str]) -> None:
        """Collect `files`, which lie directly in `folder`. Shards are joined."""
        taken = set(self._add_distributed(folder, files))
        taken.update(self._add_indexed(folder, files))
        taken.update(self._add_rank_shards(folder, [name for name in files if name not in taken]))
        for name in files:
            if name not in taken:
                self._add_file(join(folder.path, name))

    def _add_orbax(self, folder: _Subfolder) -> None:
        """Add `folder`, with all under it, as one Orbax checkpoint."""
        from kfac_cli.sources.formats.folders import orbax

        self._add_checkpoint(
            folder, lambda: Listing(orbax.read(folder.real_path, self.handles), objects=True)
        )

    def _add_levanter(self, folder: _Subfolder, files: list[str]) -> bool:
        """Add `folder` as one checkpoint if it is Levanter's, and return whether it is."""
        from kfac_cli.sources.formats.folders import levanter

        if not levanter.is_checkpoint(folder.real_path, files):
            return False
        self._add_checkpoint(
            folder, lambda: Listing(levanter.read(folder.real_path, self.handles), objects=True)
        )
        self.add_files(folder, [name for name in files if name != levanter.DATABASE])
        return True

    def _add_distributed(self, folder: _Subfolder, files: list[str]) -> list[str]:
        """Add the `torch.distributed.checkpoint` among `files`, if any, and return its files."""
        if not any(name.endswith((".distcp", ".metadata")) for name in files):
            return []
        from kfac_cli.sources.formats.folders import distributed

        owned = distributed.owned(files)

        def read() -> Listing:
            return Listing(distributed.read(folder.real_path, owned, self.handles), objects=True)

        if owned:
            self._add_checkpoint(folder, read)
        return owned

    def _add_rank_shards(self, folder: _Subfolder, files: list[str]) -> list[str]:
        """Add the ranks' safetensors shards among `files` as one checkpoint, and return them."""
        owned = [name for name in files if rank_shards.FILE.fullmatch(name)]
        if owned:
            self._add_checkpoint(
                folder, lambda: Listing(rank_shards.read(folder.real_path, owned, self.handles))
            )
        return owned

    def _add_indexed(self, folder: _Subfolder, files: list[str]) -> list[str]:
        """Add the checkpoint of each index among `files`, and return the files that they take."""
        indexes = [name for name in files if sharded.INDEX.search(name)]
        taken = list(indexes)
        for index in indexes:
            try:
                shards = sharded.weight_map(os.path.join(folder.real_path, index))
                if ".safetensors." in index:
                    taken.extend(shards.values())
                    listing = read_index(shards, folder.real_path, self.handles)
                else:
                    # PyTorch's shards stay files of their own.
                    sharded.require_shards(shards, folder.real_path)
                    listing = Listing(Node())
            except Exception as error:
                self._add(FolderItem(join(folder.path, index), _broken(error)))
            else:
                self._add(FolderItem(folder.path, listing, spread=True))
        return taken

    def _add_checkpoint(self, folder: _Subfolder, read: Callable[[], Listing]) -> None:
        """Add what `read` returns, or why it failed, as a checkpoint spread over `folder`."""
        try:
            listing = read()
        except Exception as error:
            listing = _broken(error)
        self._add(FolderItem(folder.path, listing, spread=True))

    def _add_file(self, path: str) -> None:
        """Add one file, or pass it over if neither its name nor its content shows arrays."""
        # Hidden files are editors' copies, version control and unfinished writes.
        if os.path.basename(path).startswith("."):
            if is_named_for_arrays(path):
                self._pass_over(path, "it is a hidden file.")
            return
        try:
            listing = read_file(os.path.join(self.top, path), self.handles)
        except Exception as error:
            shows_no_arrays = isinstance(error, OtherFormatError | FileNotFoundError)
            if shows_no_arrays and not is_named_for_arrays(path):
                self._pass_over(path, cause(error))
                return
            listing = _broken(error)
        self._add(FolderItem(path, listing))

    def _add(self, item: FolderItem) -> None:
        self.items.append(item)
        self.arrays += item.listing.tree.arrays
        require_count(self.arrays)

    def _pass_over(self, path: str, reason: str) -> None:
        self.strays.append(Stray(stem(path), os.path.join(self.top, path), reason))


def _broken(error: Exception) -> Listing:
    """Return the listing of a file or a checkpoint whose reading raised `error`."""
    return Listing(Node().add("", Unreadable(cause(error), container=True)))
