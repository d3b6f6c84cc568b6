"""PyTorch's zip checkpoints: `<name>/data.pkl`, and each storage's bytes in `<name>/data/<key>`."""

from collections.abc import Iterable
from typing import Any

from kfac_cli.formats.binary.archive import ZipMember
from kfac_cli.formats.objects import ObjectWalk
from kfac_cli.formats.pickles import inert
from kfac_cli.formats.pickles.inert import Inert, Reference
from kfac_cli.formats.pickles.tensors import Tensors
from kfac_cli.limits import require_header
from kfac_cli.model.tree import Node

SCALARS = str, int, float, bytes, type(None)


def root(members: list[ZipMember]) -> str | None:
    """The folder that holds the checkpoint's records, if the archive is a checkpoint."""
    names = (m.name for m in members if m.name.partition("/")[2] == "data.pkl")
    return next((name.removesuffix("data.pkl") for name in names), None)


def read(members: list[ZipMember], folder: str) -> Node:
    # PyTorch can be told to write no checksums, and does not test them when it loads.
    records = {m.name.removeprefix(folder): m._replace(checked=False) for m in members}
    require_header(records["data.pkl"].size)
    tensors = Tensors(records)
    return ObjectWalk(tensors.leaf, _children).tree(inert.load(records["data.pkl"].read()))


def _children(node: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(node, dict):
        return [(_key(key, i), child) for i, (key, child) in enumerate(node.items())]
    if isinstance(node, list | tuple | set | frozenset) and not isinstance(node, Reference):
        return enumerate(node)
    if not isinstance(node, Inert):
        return ()
    # An object with __slots__ pickles its state as a pair of dicts.
    paired = isinstance(node.state, tuple) and all(isinstance(s, dict | None) for s in node.state)
    wrapped = len(node.arguments) == 1 and isinstance(node.arguments[0], dict | list | tuple)
    return [
        *((_key(key, i), child) for i, (key, child) in enumerate(node.entries)),
        *(("", state) for state in (node.state if paired else [node.state])),
        *([("", node.arguments[0])] if wrapped else enumerate(node.arguments)),
    ]


def _key(key: Any, position: int) -> str:
    if isinstance(key, tuple) and all(isinstance(part, SCALARS) for part in key):
        return ".".join(map(str, key))
    # Some optimisers key their state by module or by parameter, which have no name to show.
    return str(key) if isinstance(key, SCALARS) else str(position)
