"""Pickles outside a zip: bare ones, and PyTorch's older format, which is a run of them."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from kfac_cli.errors import SourceError
from kfac_cli.limits import MAX_HEADER, require_loadable
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.binary.elements import Element
from kfac_cli.sources.formats.binary.files import File, truncated
from kfac_cli.sources.formats.binary.strided import Bytes
from kfac_cli.sources.formats.pickles import inert
from kfac_cli.sources.formats.pickles.tensors import Storage, storage_type
from kfac_cli.sources.formats.pickles.walk import tree_of

TORCH_MAGIC = 0x1950A86A20F9469CFC6C


def is_torch(head: bytes) -> bool:
    return TORCH_MAGIC.to_bytes(10, "little") in head[:32]


def read(file: File) -> Iterator[Node]:
    """A tree for each object that was dumped to the file."""
    with open(file.path, "rb") as stream:
        while (start := stream.tell()) < file.size and is_torch(stream.read(32)):
            stream.seek(start)
            # The storages follow the pickles, and stay in the file.
            saved, storage, end = _torch(stream.read(MAX_HEADER), file, start, file.size)
            yield tree_of(saved, storage)
            stream.seek(end)
        require_loadable(file.size - start)
        stream.seek(start)
        rest = io.BytesIO(stream.read())
    while start + rest.tell() < file.size:
        yield tree_of(inert.load(rest)[0], embedded_storage)


def embedded_storage(node: Any) -> Storage:
    """`pickle.dump` saves a tensor's storage as a whole file of the older format, in bytes."""
    if inert.name_of(node) != "_load_from_bytes":
        raise SourceError("its values are kept outside the pickle.")
    data = inert.as_bytes(node.arguments[0])
    saved, storage, _ = _torch(data, data, 0, len(data))
    return storage(saved)


def _torch(
    head: bytes, data: Bytes | bytes, start: int, size: int
) -> tuple[Any, Callable[[Any], Storage], int]:
    """What was saved at `start` of `data`, its storages, and where they end."""
    stream = io.BytesIO(head)
    # A magic number, a version, facts about the machine, the object and its storages' keys.
    *_, (saved, references), (keys, _) = [inert.load(stream) for _ in range(5)]
    described = {reference.key[2]: reference.key for reference in references}
    storages, position = {}, start + stream.tell()
    for key in keys:
        dtype = storage_type(described[key][1])
        length = described[key][4] * Element.named(dtype).raw.itemsize
        if length < 0:
            raise SourceError("its pickle is damaged. Copy or save it again.")
        # Each starts with its number of elements, in 8 bytes.
        storages[key], position = Storage(dtype, data, position + 8, length), position + 8 + length
    if position > size:
        raise truncated(position, size)
    return saved, lambda reference: storages[reference.key[2]], position
