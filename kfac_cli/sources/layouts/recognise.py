"""From a Store to a Snapshot: which stored array is what, and how to name and scale it.

A library's layout is a module with two functions. `find(tree)` yields each node where the
library's structure starts, and `read(reader)` returns its Library and its Layers.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.layer import Entry, Layer, Library
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.model.store import Store
from kfac_cli.model.tree import MEMORY, Node, NotNumbers, Unreadable
from kfac_cli.sources.layouts import flattened, plain
from kfac_cli.sources.layouts.libraries import (
    bergson,
    curvlinops,
    distributed_shampoo,
    heavyball,
    kfac_jax,
    kfac_pytorch,
    kronfluence,
    laplace,
    optax_shampoo,
    pytorch_optimizer,
    soap,
)
from kfac_cli.sources.layouts.narrowing import names_only_stored_form, narrowed
from kfac_cli.sources.layouts.reader import Layout, LayoutReader, whole_number
from kfac_cli.sources.layouts.roles import role_of
from kfac_cli.sources.layouts.weights import with_weights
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


class ReadOptions(NamedTuple):
    """What the user has said about how to read a source."""

    raw: bool = False  # seek no library's layout
    declared: Sequence[Layout] = ()
    names: Sequence[str] | None = None  # of an optimiser's parameters, in its order


def snapshot(store: Store, reading: ReadOptions) -> Snapshot:
    """What `store` holds at its address."""
    source, raw = store.address.text, reading.raw
    readers, libraries, blocks = list[tuple[Layout, LayoutReader]](), list[Library](), list[Layer]()
    for layout, reader in () if raw else _readers(store, reading):
        library, found = layout.read(reader)
        # A declared layout may have taken all that a library's would.
        if reader.problems or not readers or any(block.entries for block in found):
            readers.append((layout, reader))
            libraries.append(library)
            blocks += [replace(b, library=library) for b in found if b.entries or b.absent]
    _require_named(source, reading.names, [reader.parameters for _, reader in readers])
    leaves, owners = store.tree.leaves(), {n: x for _, c in readers for n, x in c.owners.items()}

    def with_model_name(layer: Layer) -> Layer:
        return layer.mapped(lambda entry: replace(entry, model_name=layer.model_name))

    blocks = sorted(map(with_model_name, blocks), key=lambda block: natural(block.name))
    problems = [problem for _, reader in readers for problem in reader.problems]
    given: list[Entry | Problem] = [*problems, *(e for block in blocks for e in block.entries)]
    used, taken = {path for x in given for path in x.stored}, {x.name for x in given}
    near = {node for _, reader in readers for node in reader.scope.walk()}

    others, beside, texts = list[Entry](), list[Entry](), list[Text]()
    for path, node in sorted(leaves.items(), key=lambda item: natural(item[0])):
        content, name = node.content, f"{path}~stored" if path in taken else path
        if path in used or content is None:
            continue
        if isinstance(content, Unreadable):
            facts = content.shape, content.container, node in near, content.floats
            file = node.label if node.file and content.container else ""
            problems.append(Problem(name, node.label, content.reason, (path,), *facts, file))
        elif isinstance(content, NotNumbers):
            texts.append(Text(name, node.label, content, (path,), node in near))
        else:
            content.name_as(node.label)
            role = role_of(node, content)
            entry = Entry(source, name, content, (path,), role=role, model_name=owners.get(node))
            (beside if node in near else others).append(entry)
    whole = Snapshot(
        store.address,
        libraries=tuple(dict.fromkeys(libraries)),
        layers=tuple(blocks),
        others=tuple(others),
        auxiliary=tuple(beside),
        texts=tuple(texts),
        problems=tuple(sorted(problems, key=lambda problem: natural(problem.name))),
        attributes={node.path: node.attributes for node in store.tree.walk() if node.attributes},
        strays=tuple(store.strays),
        notes=() if raw else tuple(_notes(store, bool(readers), reading)),
        step=_step(store.tree),
    )
    if not raw and names_only_stored_form(whole):
        return snapshot(store, reading._replace(raw=True))
    weight_paths: dict[str, str] = {}
    for _, reader in readers:
        weight_paths.update(reader.weight_paths)
    return with_weights(plain.with_blocks(narrowed(whole, store.lone), store.lone), weight_paths)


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


def _readers(store: Store, reading: ReadOptions) -> Iterator[tuple[Layout, LayoutReader]]:
    source, taken = store.address.text, set[Node | str]()
    for layout in reading.declared:
        for root in layout.find(store.tree):
            yield layout, LayoutReader(source, root, root.top, root, taken, reading.names)
    for file in [node for node in store.tree.walk() if node.file and node.file.objects]:
        flattened.nest(file, lambda tree: len(_matches(tree)))
        found = _matches(file)
        # Two optimisers in one checkpoint, or runs in one folder, are told apart by their paths.
        for layout, root in found:
            yield (
                layout,
                LayoutReader(source, root, file, root if found[1:] else file, taken, reading.names),
            )
    if store.tree.file and store.tree.file.kind in ("folder", MEMORY):
        for layout in IN_FOLDERS:
            yield from (
                (layout, LayoutReader(source, n, n, n, taken)) for n in layout.find(store.tree)
            )


def _matches(file: Node) -> list[tuple[Layout, Node]]:
    return [
        (layout, root) for layout in IN_OBJECTS for root in layout.find(file) if root.top is file
    ]


def _notes(store: Store, recognised: bool, reading: ReadOptions) -> Iterator[str]:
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
