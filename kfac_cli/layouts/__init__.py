"""From a Store to a Snapshot: which stored array is what, and how to name and scale it.

A library's layout is a module with two functions. `find(tree)` yields each node where the
library's structure starts, and `read(claim)` returns its Library and its Blocks.
"""

import os
from collections.abc import Iterator
from dataclasses import replace

from kfac_cli.layouts import (
    bergson,
    curvlinops,
    distributed_shampoo,
    flattened,
    kfac_pytorch,
    kronfluence,
    laplace,
    plain,
    soap,
)
from kfac_cli.layouts.claim import Claim, Layout
from kfac_cli.layouts.narrowing import narrowed
from kfac_cli.layouts.natures import nature_of
from kfac_cli.model.snapshot import Block, Entry, Library, Problem, Snapshot, Text
from kfac_cli.model.store import Store
from kfac_cli.model.tree import MEMORY, Node, NotNumbers, Unreadable
from kfac_cli.text import count, natural, some

# Sought among the objects of each checkpoint, and among the files of a folder.
IN_OBJECTS: list[Layout] = [kfac_pytorch, curvlinops, laplace, distributed_shampoo, soap]
IN_FOLDERS: list[Layout] = [kronfluence, bergson]


def snapshot(store: Store, raw: bool = False) -> Snapshot:
    """What `store` holds at its address. With `raw`, no library's layout is sought."""
    source, claims = store.address.text, [] if raw else list(_claims(store))
    libraries, blocks = list[Library](), list[Block]()
    for layout, claim in claims:
        library, found = layout.read(claim)
        libraries.append(library)
        blocks += [replace(block, library=library) for block in found]
    problems = [problem for _, claim in claims for problem in claim.problems]
    given: list[Entry | Problem] = [*problems, *(e for block in blocks for e in block.entries)]
    used, taken = {path for x in given for path in x.stored}, {x.name for x in given}
    near = {node for _, claim in claims for node in claim.scope.walk()}

    others, beside, texts = list[Entry](), list[Entry](), list[Text]()
    for path, node in sorted(store.tree.leaves().items(), key=lambda item: natural(item[0])):
        content, name = node.content, f"{path}~stored" if path in taken else path
        if path in used or content is None:
            continue
        if isinstance(content, Unreadable):
            facts = content.shape, content.container, node in near, content.floats
            file = node.label if node.file and content.container else ""
            problems.append(
                Problem(name, node.label, content.reason, (path,), *facts, file, node.alias)
            )
        elif isinstance(content, NotNumbers):
            texts.append(Text(name, node.label, content, (path,), node in near))
        else:
            content.label = node.label
            nature = nature_of(node, content)
            entry = Entry(source, name, content, (path,), nature=nature, alias=node.alias)
            (beside if node in near else others).append(entry)
    whole = Snapshot(
        store.address,
        libraries=tuple(dict.fromkeys(libraries)),
        blocks=tuple(blocks),
        others=tuple(others),
        beside=tuple(beside),
        texts=tuple(texts),
        problems=tuple(sorted(problems, key=lambda problem: natural(problem.name))),
        attributes={node.path: node.attributes for node in store.tree.walk() if node.attributes},
        strays=tuple(store.strays),
        notes=() if raw else tuple(_notes(store, bool(claims))),
    )
    return plain.with_blocks(narrowed(whole, store.lone), store.lone)


def _claims(store: Store) -> Iterator[tuple[Layout, Claim]]:
    source, taken = store.address.text, set[Node | str]()
    for file in [node for node in store.tree.walk() if node.file and node.file.objects]:
        flattened.nest(file, lambda tree: len(_matches(tree)))
        found = _matches(file)
        # Two optimisers in one checkpoint, or runs in one folder, are told apart by their paths.
        for layout, root in found:
            yield layout, Claim(source, root, file, root if found[1:] else file, taken)
    if store.tree.file and store.tree.file.kind in ("folder", MEMORY):
        for layout in IN_FOLDERS:
            yield from ((layout, Claim(source, n, n, n, taken)) for n in layout.find(store.tree))


def _matches(file: Node) -> list[tuple[Layout, Node]]:
    return [
        (layout, root) for layout in IN_OBJECTS for root in layout.find(file) if root.top is file
    ]


def _notes(store: Store, recognised: bool) -> Iterator[str]:
    path = store.address.path
    if store.strays and not recognised:
        files = count(len(store.strays), "file")
        yield (
            f"{path}: passed over {files} that kfac does not read: "
            f"{some((os.path.basename(x.path) for x in store.strays), 3)}."
        )
    if kronfluence.is_part(path) or bergson.is_part(path):
        yield f"{path} holds undivided sums. Give its dump's folder to get the factors."
