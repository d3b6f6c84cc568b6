"""PyTorch's zip checkpoints: `<name>/data.pkl`, and each storage's bytes in `<name>/data/<key>`."""

import io

from kfac_cli.errors import SourceError
from kfac_cli.limits import require_header
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.binary.archive import ZipMember
from kfac_cli.sources.formats.pickles import bare, inert
from kfac_cli.sources.formats.pickles.tensors import Storage, storage_type
from kfac_cli.sources.formats.pickles.walk import tree_of


def read(members: list[ZipMember]) -> Node | None:
    """None if the archive is no checkpoint."""
    pickles = [member for member in members if member.name.partition("/")[2] == "data.pkl"]
    if not pickles:
        return None
    folder = pickles[0].name.removesuffix("data.pkl")
    records = {m.name.removeprefix(folder): m for m in members}
    require_header(records["data.pkl"].size)
    marker = records.get("byteorder")
    big_endian = marker and marker.size == 3 and marker.read() == b"big"

    def storage(node: object) -> Storage:
        if not isinstance(node, inert.Reference):
            return bare.embedded_storage(node)
        _, kind, key = node.key[:3]
        if (record := records.get(f"data/{key}")) is None:
            raise SourceError(f"its storage, data/{key}, is missing from the checkpoint.")
        return Storage(storage_type(kind), record, 0, record.size, ">" if big_endian else "<")

    return tree_of(inert.load(io.BytesIO(records["data.pkl"].read()))[0], storage)
