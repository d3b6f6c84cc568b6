"""Opens a file or a folder as a Store."""

import os

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address, Bundle, Handles, Store, Stray
from kfac_cli.model.tree import Node, Origin, Unreadable
from kfac_cli.sources.formats.address import STDIN
from kfac_cli.sources.formats.binary.files import reading
from kfac_cli.sources.formats.detect import Listing, read_file
from kfac_cli.sources.formats.folders import rank_shards, sharded
from kfac_cli.sources.formats.folders.listing import (
    FolderItem,
    read_bundle,
    read_folder,
    read_index,
)
from kfac_cli.sources.formats.pipes import seekable_path
from kfac_cli.text import stem


def open_store(address: Address, handles: Handles, bundle: Bundle | None = None) -> Store:
    """Return the tree of the whole file, folder or pipe at `address`, whatever name it gives.

    With `bundle`, return that of its files. Raise SourceError, which names the path, if it cannot
    be listed.
    """
    store = Store(address, handles)
    path = seekable_path(address, handles)
    label = "standard input" if address.path == STDIN else address.path
    with reading(label):
        if bundle and all(bundle.names.values()):
            named_items, store.strays = read_bundle(bundle, handles)
            _fill_from_folder(store, bundle.folder, named_items)
            return store
        if os.path.isdir(path):
            named_items, store.strays = read_folder(path, handles)
            _fill_from_folder(store, path, named_items)
        else:
            _fill_from_file(store, path, label)
    if bundle:
        store.strays += _records_of(bundle)
    return store


def _records_of(bundle: Bundle) -> list[Stray]:
    """Return the files of `bundle` that go with its one file or folder of arrays."""
    reason = "it is a record of the run, and holds no arrays."
    named = {path: name for path, name in bundle.names.items() if name}
    return [Stray(name, os.path.join(bundle.folder, path), reason) for path, name in named.items()]


def _fill_from_folder(store: Store, folder: str, named_items: list[tuple[str, FolderItem]]) -> None:
    """Put the array files of `folder` into the store's tree, each under its name."""
    for name, item in named_items:
        label = os.path.join(folder, item.path).rstrip("/")
        kind = "folder" if item.spread else _extension(label)
        _mount(item.listing, store.tree.make(name), label, kind)
    if store.tree.file is None:
        store.tree.file = Origin(folder.rstrip("/"), "folder")
    # The folder itself is one checkpoint, and that is broken.
    if isinstance(store.tree.content, Unreadable):
        raise SourceError(store.tree.content.reason)


def _fill_from_file(store: Store, path: str, label: str) -> None:
    """Put the file at `path` into the store's tree. Arrays without names take the file's."""
    if rank_shards.FILE.fullmatch(os.path.basename(path)):
        raise SourceError("it holds only one rank's part of each array. Give its folder.")
    if sharded.INDEX.search(path):
        listing = read_index(sharded.weight_map(path), os.path.dirname(path), store.handles)
    else:
        listing = read_file(path, store.handles)
    store.lone = listing.tree.content is not None and listing.tree.arrays == 1
    if store.lone or listing.appended:
        given_path = store.address.path
        name = "stdin" if given_path == STDIN else stem(os.path.basename(given_path))
        _mount(listing, store.tree.make(name), label, _extension(label))
    else:
        store.tree = listing.tree
        store.tree.file = Origin(label, _extension(label), listing.objects)


def _mount(listing: Listing, node: Node, label: str, kind: str) -> None:
    """Copy a file's tree to `node`, and mark that node as where the file `label` starts."""
    node.graft(listing.tree)
    # Several checkpoints in one folder share a node.
    had_objects = node.file is not None and node.file.objects
    node.file = Origin(label, kind, objects=listing.objects or had_objects)


def _extension(path: str) -> str:
    return os.path.splitext(path)[1]
