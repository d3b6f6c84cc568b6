"""Opens a file or a folder as a Store."""

import os

from kfac_cli.errors import SourceError
from kfac_cli.model.store import Address, Handles, Store
from kfac_cli.model.tree import Node, Origin, Unreadable
from kfac_cli.sources.formats.address import STDIN, seekable_path
from kfac_cli.sources.formats.binary.files import reading
from kfac_cli.sources.formats.detect import Listing, read_file
from kfac_cli.sources.formats.folders import rank_shards, sharded
from kfac_cli.sources.formats.folders.listing import read_folder, read_index
from kfac_cli.text import stem


def open_store(address: Address, handles: Handles) -> Store:
    store, path = Store(address, handles), seekable_path(address, handles)
    shown = "standard input" if address.path == STDIN else address.path
    with reading(shown):
        if os.path.isdir(path):
            members, store.strays = read_folder(path, handles)
            for name, member in members:
                label = os.path.join(path, member.path).rstrip("/")
                _mount(store.tree.make(name), label, member.listing, "folder" * member.spread)
            store.tree.file = store.tree.file or Origin(path.rstrip("/"), "folder")
            if isinstance(broken := store.tree.content, Unreadable):
                raise SourceError(broken.reason)
            return store
        if rank_shards.FILE.fullmatch(os.path.basename(path)):
            raise SourceError("it holds only one rank's part of each array. Give its folder.")
        if sharded.INDEX.search(path):
            listing = read_index(sharded.weight_map(path), os.path.dirname(path), handles)
        else:
            listing = read_file(path, handles)
        store.lone = listing.tree.content is not None and listing.tree.arrays == 1
        if store.lone or listing.appended:
            title = "stdin" if address.path == STDIN else stem(os.path.basename(address.path))
            _mount(store.tree.make(title), shown, listing)
        else:
            store.tree = listing.tree
            store.tree.file = Origin(shown, os.path.splitext(shown)[1], listing.objects)
    return store


def _mount(node: Node, label: str, listing: Listing, kind: str = "") -> None:
    node.graft(listing.tree)
    objects = listing.objects or bool(node.file and node.file.objects)
    node.file = Origin(label, kind or os.path.splitext(label)[1], objects)
