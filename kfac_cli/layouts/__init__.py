"""From a Store to a Snapshot: which stored array is what, and how to name and scale it.

A library's layout is a module with two functions. `find(tree)` yields each node where the
library's structure starts, and `read(claim)` returns its Library and its Blocks.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.layouts import (
    bergson,
    curvlinops,
    distributed_shampoo,
    flattened,
    heavyball,
    kfac_jax,
    kfac_pytorch,
    kronfluence,
    laplace,
    optax_shampoo,
    plain,
    pytorch_optimizer,
    soap,
)
from kfac_cli.layouts.claim import Claim, Layout, whole_number
from kfac_cli.layouts.narrowing import narrowed
from kfac_cli.layouts.natures import nature_of
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.blocks import Block, Entry, Library
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.model.store import Store
from kfac_cli.model.tree import MEMORY, Node, NotNumbers, Unreadable
from kfac_cli.spelling import option
from kfac_cli.text import count, natural, some

# Sought among the objects of each checkpoint, and among the files of a folder.
IN_OBJECTS: list[Layout] = [
    kfac_pytorch,
    curvlinops,
    laplace,
    distributed_shampoo,
    soap,
    heavyball,
    pytorch_optimizer,
    kfac_jax,
    optax_shampoo,
]
IN_FOLDERS: list[Layout] = [kronfluence, bergson]
# Where training loops keep their step.
STEPS = "global_step", "step", "iteration", "iter_num", "iter"


class Reading(NamedTuple):
    """What the user has said about how to read a source."""

    raw: bool = False  # seek no library's layout
    declared: Sequence[Layout] = ()
    names: Sequence[str] | None = None  # of an optimiser's parameters, in its order


def snapshot(store: Store, reading: Reading) -> Snapshot:
    """What `store` holds at its address."""
    source, raw = store.address.text, reading.raw
    claims, libraries, blocks = list[tuple[Layout, Claim]](), list[Library](), list[Block]()
    for layout, claim in () if raw else _claims(store, reading):
        library, found = layout.read(claim)
        # A declared layout may have taken all that a library's would.
        if claim.problems or not claims or any(block.entries for block in found):
            claims.append((layout, claim))
            libraries.append(library)
            blocks += [replace(b, library=library) for b in found if b.entries or b.absent]
    _require_named(source, reading.names, [claim.parameters for _, claim in claims])
    leaves, owners = store.tree.leaves(), {n: x for _, c in claims for n, x in c.owners.items()}

    def as_stored(path: str, name: str) -> Entry:
        node, content = leaves[path], leaves[path].content
        assert isinstance(content, LazyArray)
        facts: dict[str, Any] = {"alias": node.alias, "layer": owners.get(node)}
        return Entry(source, name, content, (path,), nature=nature_of(node, content), **facts)

    def finished(block: Block) -> Block:
        def with_forms(entry: Entry) -> Entry:
            paths = [
                p for p in entry.stored if p in leaves and isinstance(leaves[p].content, LazyArray)
            ]
            return replace(entry, forms=tuple(as_stored(path, path) for path in paths))

        derived = block.derived
        return block.mapped(
            lambda x: replace(with_forms(x) if x in derived else x, layer=block.layer)
        )

    blocks = sorted(map(finished, blocks), key=lambda block: natural(block.name))
    problems = [problem for _, claim in claims for problem in claim.problems]
    given: list[Entry | Problem] = [*problems, *(e for block in blocks for e in block.entries)]
    used, taken = {path for x in given for path in x.stored}, {x.name for x in given}
    near = {node for _, claim in claims for node in claim.scope.walk()}

    others, beside, texts = list[Entry](), list[Entry](), list[Text]()
    for path, node in sorted(leaves.items(), key=lambda item: natural(item[0])):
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
            content.name_as(node.label)
            (beside if node in near else others).append(as_stored(path, name))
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
        notes=() if raw else tuple(_notes(store, bool(claims), reading)),
        step=_step(store.tree),
    )
    return plain.with_blocks(narrowed(whole, store.lone), store.lone)


def _require_named(source: str, names: Sequence[str] | None, counts: list[int]) -> None:
    if names is not None and any(counts) and len(names) not in counts:
        raise InvalidParameterError(
            f"{option('names')} has {count(len(names), 'name')}, but the optimiser in {source} has "
            f"{count(max(counts), 'parameter')}. Give one for each, in the optimiser's order."
        )


def _step(tree: Node) -> int | None:
    files = [tree, *(node for node in tree if node.file)]
    steps = (whole_number(file[key]) for key in STEPS for file in files)
    return next((step for step in steps if step is not None), None)


def _claims(store: Store, reading: Reading) -> Iterator[tuple[Layout, Claim]]:
    source, taken = store.address.text, set[Node | str]()
    for layout in reading.declared:
        for root in layout.find(store.tree):
            yield layout, Claim(source, root, root.top, root, taken, reading.names)
    for file in [node for node in store.tree.walk() if node.file and node.file.objects]:
        flattened.nest(file, lambda tree: len(_matches(tree)))
        found = _matches(file)
        # Two optimisers in one checkpoint, or runs in one folder, are told apart by their paths.
        for layout, root in found:
            yield (
                layout,
                Claim(source, root, file, root if found[1:] else file, taken, reading.names),
            )
    if store.tree.file and store.tree.file.kind in ("folder", MEMORY):
        for layout in IN_FOLDERS:
            yield from ((layout, Claim(source, n, n, n, taken)) for n in layout.find(store.tree))


def _matches(file: Node) -> list[tuple[Layout, Node]]:
    return [
        (layout, root) for layout in IN_OBJECTS for root in layout.find(file) if root.top is file
    ]


def _notes(store: Store, recognised: bool, reading: Reading) -> Iterator[str]:
    path = store.address.path
    if store.strays and not recognised:
        files = count(len(store.strays), "file")
        yield (
            f"{path}: passed over {files} that kfac does not read: "
            f"{some((os.path.basename(x.path) for x in store.strays), 3)}."
        )
    if reading.declared and not recognised:
        yield f"{store.address.text}: no array matches the patterns of the config's layouts."
    if kronfluence.is_part(path) or bergson.is_part(path):
        yield f"{path} holds undivided sums. Give its dump's folder to get the factors."
