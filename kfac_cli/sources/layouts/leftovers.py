"""Gives a place to each stored array that no library's layout has taken."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Problem, Text
from kfac_cli.model.store import Store
from kfac_cli.model.tree import Node, NotNumbers, Unreadable
from kfac_cli.sources.layouts.reader import LayoutReader
from kfac_cli.sources.layouts.roles import role_of
from kfac_cli.text import natural


class Leftovers(NamedTuple):
    """What the layouts left, in the fields of a Snapshot that it goes to."""

    others: list[Entry]
    auxiliary: list[Entry]
    texts: list[Text]
    problems: list[Problem]


def leftovers(
    store: Store,
    readers: Sequence[LayoutReader],
    taken: Sequence[Entry | Problem],
    parameter_names: Mapping[LazyArray, str],
) -> Leftovers:
    """Return what `store` holds besides the arrays that `readers` have `taken`, in natural order.

    What lies in a reader's scope is auxiliary. An array goes by its path, with `~stored` added if
    a layout has given that name to another. `parameter_names` say which parameter some belong to.
    """
    taken_paths = {path for item in taken for path in item.stored}
    taken_names = {item.name for item in taken}
    in_scope: set[Node] = set()
    model_names: dict[Node, str] = {}
    for reader in readers:
        in_scope.update(reader.scope.walk())
        model_names.update(reader.model_names)

    left = Leftovers(others=[], auxiliary=[], texts=[], problems=[])
    leaves = store.tree.leaves()
    for path in sorted(leaves, key=natural):
        node = leaves[path]
        content = node.content
        if path in taken_paths or content is None:
            continue
        name = f"{path}~stored" if path in taken_names else path
        is_auxiliary = node in in_scope

        if isinstance(content, Unreadable):
            left.problems.append(_problem(name, path, node, content, is_auxiliary))
        elif isinstance(content, NotNumbers):
            left.texts.append(Text(name, node.label, content, (path,), is_auxiliary))
        else:
            content.name_as(node.label)
            entry = Entry(
                store.address.text,
                name,
                content,
                stored=(path,),
                role=role_of(node, content),
                model_name=model_names.get(node) or parameter_names.get(content),
            )
            if is_auxiliary:
                left.auxiliary.append(entry)
            else:
                left.others.append(entry)
    return left


def _problem(name: str, path: str, node: Node, content: Unreadable, auxiliary: bool) -> Problem:
    """Return the Problem for the unreadable `content` of `node`."""
    is_whole_file = node.file is not None and content.container
    return Problem(
        name,
        node.label,
        content.reason,
        stored=(path,),
        shape=content.shape,
        container=content.container,
        auxiliary=auxiliary,
        floats=content.floats,
        file=node.label if is_whole_file else "",
    )
