"""PyTorch's zip checkpoints: `<name>/data.pkl`, and each storage's bytes in `<name>/data/<key>`."""

import io
from typing import Literal

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_header
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.binary.member import ZipMember
from kfac_cli.sources.formats.pickles import bare, inert
from kfac_cli.sources.formats.pickles.tensors import Storage, StorageId, storage_type
from kfac_cli.sources.formats.pickles.walk import tree_of


def read(members: list[ZipMember]) -> Node | None:
    """Return the tree of the archive with these `members`, or None if it is no checkpoint."""
    pickles = [member for member in members if member.name.partition("/")[2] == "data.pkl"]
    if not pickles:
        return None
    folder = pickles[0].name.removesuffix("data.pkl")
    by_name = {member.name.removeprefix(folder): member for member in members}
    require_header(by_name["data.pkl"].size)
    order = _byte_order(by_name.get("byteorder"))

    def storage(record: object) -> Storage:
        if not isinstance(record, inert.Reference):
            return bare.embedded_storage(record)
        storage_id = StorageId.of(record)
        name = f"data/{storage_id.key}"
        if name not in by_name:
            raise SourceError(f"its storage, {name}, is missing from the checkpoint.")
        member = by_name[name]
        return Storage(storage_type(storage_id.storage_class), member, 0, member.size, order)

    saved = inert.load(io.BytesIO(by_name["data.pkl"].read()))
    return tree_of(saved.value, storage)


def _byte_order(marker: ZipMember | None) -> Literal["<", ">"]:
    """Return the byte order that the member `byteorder` states. Older checkpoints have none."""
    if marker and marker.size == len(b"big") and marker.read() == b"big":
        return ">"
    return "<"
