"""A checkpoint before it is read: which files it is made of, and how to open them."""

import os
from typing import NamedTuple

from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Address, Bundle
from kfac_cli.sources.opening import Source, Sources


class Candidate(NamedTuple):
    """A file, a folder, several files or an object that may be a checkpoint."""

    source: Source  # the Address of its folder or of the file with its weights, or an object
    text: str  # what reports call it
    step: int = 0
    files: tuple[str, ...] = ()  # the paths that it is made of, its JSON records included
    lacks: tuple[str, ...] = ()  # the kinds of file that its neighbours have and it has not
    bundle: Bundle | None = None  # what to open, where that is not just `source`

    def under(self, folder: str) -> "Candidate":
        """Return it with its paths taken from `folder`, for a worker that runs elsewhere."""
        if not isinstance(self.source, Address) or folder == os.getcwd():
            return self
        address = self.source._replace(path=os.path.join(folder, self.source.path))
        files = tuple(os.path.join(folder, path) for path in self.files)
        bundle = self.bundle
        if bundle:
            bundle = bundle._replace(folder=os.path.join(folder, bundle.folder))
        return self._replace(source=address, files=files, bundle=bundle)

    def open(self, opened: Sources) -> Snapshot:
        """Return all that it holds as one Snapshot, which lasts as long as `opened`."""
        if isinstance(self.source, Address):
            return opened.at(self.source, self.bundle)
        return opened.one(self.source, self.text.strip("<>"))
