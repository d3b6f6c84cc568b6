"""Pickles outside a zip: bare ones, and PyTorch's older format, which is a run of them."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from kfac_cli.errors import SourceError
from kfac_cli.limits import MAX_HEADER, require_loadable
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.binary.elements import Element
from kfac_cli.sources.formats.binary.files import File, truncated
from kfac_cli.sources.formats.binary.strided import Bytes
from kfac_cli.sources.formats.pickles import inert
from kfac_cli.sources.formats.pickles.tensors import Storage, StorageId, storage_type
from kfac_cli.sources.formats.pickles.walk import tree_of

# PyTorch's older format starts with a pickle of this number, within its first MAGIC_WITHIN bytes.
TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
MAGIC_WITHIN = 32
# Each storage starts with its number of elements, in so many bytes.
COUNT_BYTES = 8


class _TorchSave(NamedTuple):
    """What one call of `torch.save` wrote in the older format."""

    value: Any
    storages: dict[str, Storage]  # by their keys
    end: int  # the position after the last storage

    def storage(self, reference: inert.Reference) -> Storage:
        """Return the storage that `reference`, which lies in `value`, stands for."""
        return self.storages[StorageId.of(reference).key]


def read(file: File) -> Iterator[Node]:
    """Yield a tree for each object that was dumped to `file`."""
    with open(file.path, "rb") as stream:
        start = 0
        while start < file.size and TORCH_MAGIC in stream.read(MAGIC_WITHIN):
            stream.seek(start)
            # The storages follow the pickles, and stay in the file.
            save = _read_torch_save(stream.read(MAX_HEADER), file, start, file.size)
            yield tree_of(save.value, save.storage)
            start = stream.seek(save.end)
        require_loadable(file.size - start)
        stream.seek(start)
        rest = io.BytesIO(stream.read())
    while start + rest.tell() < file.size:
        yield tree_of(inert.load(rest).value, embedded_storage)


def embedded_storage(record: Any) -> Storage:
    """Return the PyTorch storage that `record` holds inside a pickle.

    `pickle.dump` saves a tensor's storage as the bytes of a whole file of the older format.
    """
    if inert.name_of(record) != "_load_from_bytes":
        raise SourceError("its values are kept outside the pickle.")
    data = inert.as_bytes(record.arguments[0])
    save = _read_torch_save(data, data, 0, len(data))
    return save.storage(save.value)


def _read_torch_save(head: bytes, data: Bytes | bytes, start: int, size: int) -> _TorchSave:
    """Return what was saved at the position `start` of `data`, which has `size` bytes.

    `head` is the bytes from `start` on, at least as far as the pickles go.
    """
    stream = io.BytesIO(head)
    for _ in range(3):  # a magic number, a version and facts about the machine
        inert.load(stream)
    saved = inert.load(stream)
    keys_in_stored_order = inert.load(stream).value

    ids = {storage_id.key: storage_id for storage_id in map(StorageId.of, saved.references)}
    storages = {}
    position = start + stream.tell()
    for key in keys_in_stored_order:
        dtype = storage_type(ids[key].storage_class)
        length = ids[key].elements * Element.named(dtype).raw.itemsize
        if length < 0:
            raise SourceError("its pickle is damaged. Copy or save it again.")
        storages[key] = Storage(dtype, data, position + COUNT_BYTES, length)
        position += COUNT_BYTES + length
    if position > size:
        raise truncated(position, size)
    return _TorchSave(saved.value, storages, position)
