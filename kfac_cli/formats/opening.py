"""Opens a file or a folder as a Store."""

import os

from kfac_cli.formats.address import STDIN, seekable_path
from kfac_cli.formats.binary.files import reading
from kfac_cli.formats.detect import Listing, read_file
from kfac_cli.formats.folder import read_folder
from kfac_cli.model.store import Address, Handles, Store
from kfac_cli.model.tree import Origin
from kfac_cli.text import stem


def open_store(address: Address, handles: Handles) -> Store:
    store, path = Store(address, handles), seekable_path(address, handles)
    shown = "standard input" if address.path == STDIN else address.path
    with reading(shown):
        if os.path.isdir(path):
            listings, store.strays = read_folder(path, handles)
            store.tree.file = Origin(path.rstrip("/"), "folder")
            for name, (relative, listing) in listings.items():
                _mount(store, name, os.path.join(path, relative), listing)
        else:
            listing = read_file(path, handles)
            store.lone = listing.tree.content is not None and listing.tree.arrays == 1
            title = "stdin" if address.path == STDIN else stem(os.path.basename(address.path))
            _mount(store, title if store.lone or listing.appended else "", shown, listing)
    return store


def _mount(store: Store, name: str, label: str, listing: Listing) -> None:
    if name:
        store.tree.make(name).graft(listing.tree)
    else:
        store.tree = listing.tree
    store.tree[name].file = Origin(label, os.path.splitext(label)[1], listing.objects)
