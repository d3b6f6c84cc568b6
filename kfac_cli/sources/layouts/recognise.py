"""From a Store to a Snapshot: which stored array is what, and how to name and scale it.

The libraries' layouts take their arrays first. What they leave is given a role, the address narrows
the result, plain factors are paired by name, and each layer is given its weight.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.layer import Layer, Library
from kfac_cli.model.recording import recorded_arrays
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Store
from kfac_cli.model.tree import MEMORY, Node
from kfac_cli.sources.layouts import flattened, plain
from kfac_cli.sources.layouts.global_step import global_step
from kfac_cli.sources.layouts.hessians import symmetric_weight_notes
from kfac_cli.sources.layouts.leftovers import leftovers
from kfac_cli.sources.layouts.narrowing import names_only_stored_form, narrowed
from kfac_cli.sources.layouts.optimisers import by_parameter
from kfac_cli.sources.layouts.optimisers.attaching import with_parameters
from kfac_cli.sources.layouts.optimisers.finding import Optimisers, find_optimisers
from kfac_cli.sources.layouts.reader import Layout, LayoutReader, Taken
from kfac_cli.sources.layouts.records import records_in
from kfac_cli.sources.layouts.settings import settings_in
from kfac_cli.sources.layouts.spoilt_settings import spoilt_settings
from kfac_cli.sources.layouts.weights import with_weights
from kfac_cli.spelling import option
from kfac_cli.text import count, natural, some


class ReadOptions(NamedTuple):
    """What the user has said about how to read a source."""

    raw: bool = False  # seek no library's layout
    declared: Sequence[Layout] = ()
    names: Sequence[str] | None = None  # of an optimiser's parameters, in its order


class _Dump(NamedTuple):
    """What a layout read at one place."""

    reader: LayoutReader
    library: Library
    layers: list[Layer]


def snapshot(store: Store, options: ReadOptions) -> Snapshot:
    """Return what `store` holds at its address, with a role for each array.

    Raise SourceError if the address names nothing, and InvalidParameterError if `options.names`
    fit none of the optimisers.
    """
    dumps = [] if options.raw else _read_dumps(store, options)
    readers = [dump.reader for dump in dumps]
    optimisers = Optimisers([], set(), [])
    if not options.raw:
        optimisers = find_optimisers(store, options.names, readers)
    sizes = [*(reader.parameter_count for reader in readers), *optimisers.sizes]
    _require_a_name_each(store.address.text, options.names, sizes)
    whole = _whole_snapshot(store, dumps, optimisers)
    if not options.raw:
        if names_only_stored_form(whole):
            return snapshot(store, options._replace(raw=True))
        notes = _notes(store, options, bool(dumps), has_optimiser=bool(optimisers.parameters))
        whole = replace(whole, notes=tuple(notes), has_given_names=options.names is not None)

    part = narrowed(whole, store.lone)
    part = _with_plain_layers(part, store.lone, optimisers)
    weight_paths: dict[str, str] = {}
    for dump in dumps:
        weight_paths.update(dump.reader.weight_paths)
    part = with_weights(part, weight_paths)
    if not part.named:
        part = with_parameters(part, optimisers.parameters)
    return replace(part, notes=(*part.notes, *symmetric_weight_notes(part)))


def _with_plain_layers(part: Snapshot, lone: bool, optimisers: Optimisers) -> Snapshot:
    """Return `part` with its plain factors in layers.

    In an optimiser's state or its model, an array is one only if it is named directly, or is one of
    a pair `A` and `G`. A recording's arrays are samples, even where they happen to be square.
    """
    names = {entry.name for entry in part.others}
    exempt = [
        entry
        for entry in part.others
        if entry.array in optimisers.arrays and not part.named and not _is_paired(entry.name, names)
    ]
    recorded = recorded_arrays(names)
    exempt += [entry for entry in part.others if entry.name in recorded]
    candidates = set(part.others).difference(exempt)
    others = tuple(entry for entry in part.others if entry in candidates)
    found = plain.with_layers(replace(part, others=others), lone, len(part.subjects) == 1)
    left = {*found.others, *exempt}
    return replace(found, others=tuple(entry for entry in part.others if entry in left))


def _is_paired(name: str, names: set[str]) -> bool:
    start = name[:-1]
    return name[-1:] in "AG" and f"{start}A" in names and f"{start}G" in names


def _read_dumps(store: Store, options: ReadOptions) -> list[_Dump]:
    """Return what each layout reads wherever it finds its library's structure."""
    dumps: list[_Dump] = []
    for layout, reader in _readers(store, options):
        library, layers = layout.read(reader)
        took_something = bool(reader.problems) or any(layer.entries for layer in layers)
        # A declared layout, which comes first, may have taken all that a library's would.
        if dumps and not took_something:
            continue
        kept = [_labelled(layer, library) for layer in layers if layer.entries or layer.absent]
        dumps.append(_Dump(reader, library, kept))
    return dumps


def _labelled(layer: Layer, library: Library) -> Layer:
    """Return `layer` with its library, and with its model name on each of its arrays."""
    named = layer.mapped(lambda entry: replace(entry, model_name=layer.model_name))
    return replace(named, library=library)


def _readers(store: Store, options: ReadOptions) -> Iterator[tuple[Layout, LayoutReader]]:
    """Yield each layout that is found with a reader for that place, the declared ones first."""
    tree = store.tree
    taken = Taken()

    def reader_at(root: Node, scope: Node, home: Node) -> LayoutReader:
        return LayoutReader(store.address.text, root, scope, home, taken, options.names)

    for layout in options.declared:
        for root in layout.find(tree):
            yield layout, reader_at(root, scope=root.top, home=root)

    for file in filter(_may_be_checkpoint, list(tree.walk())):
        flattened.nest(file, _layouts_in)
        matches = _layouts_in(file)
        for layout, root in matches:
            # Two optimisers in one checkpoint are told apart by their paths.
            home = root if len(matches) > 1 else file
            yield layout, reader_at(root, scope=file, home=home)

    if tree.file and tree.file.kind in ("folder", MEMORY):
        from kfac_cli.sources.layouts.known import IN_FOLDERS

        for layout in IN_FOLDERS:
            for root in layout.find(tree):
                yield layout, reader_at(root, scope=root, home=root)


def _may_be_checkpoint(node: Node) -> bool:
    """Return whether a file starts at `node`, or a folder that is one save of a program's."""
    return node.file is not None and (node.file.objects or node.file.kind != "folder")


def _layouts_in(file: Node) -> list[tuple[Layout, Node]]:
    """Return each layout that is found in `file` itself, with the node where it starts."""
    has_objects = file.origin.objects
    if not has_objects and not any(by_parameter.find(file)):
        return []

    from kfac_cli.sources.layouts.known import IN_NAMED_ARRAYS, IN_OBJECTS

    matches: list[tuple[Layout, Node]] = []
    for layout in IN_OBJECTS if has_objects else IN_NAMED_ARRAYS:
        matches += [(layout, root) for root in layout.find(file) if root.top is file]
    return matches


def _require_a_name_each(source: str, names: Sequence[str] | None, counts: list[int]) -> None:
    """Raise InvalidParameterError if there are optimisers, and `names` fit none of them."""
    if names is not None and any(counts) and len(names) not in counts:
        raise InvalidParameterError(
            f"{option('names')} has {count(len(names), 'name')}, but the optimiser in {source} has "
            f"{count(max(counts), 'parameter')}. Give one for each, in the optimiser's order."
        )


def _whole_snapshot(store: Store, dumps: list[_Dump], optimisers: Optimisers) -> Snapshot:
    """Return all that `store` holds, whatever its address names. Only `dumps` give it layers."""
    layers = [layer for dump in dumps for layer in dump.layers]
    entries = [entry for layer in layers for entry in layer.entries]
    problems = [problem for dump in dumps for problem in dump.reader.problems]
    readers = [dump.reader for dump in dumps]
    left = leftovers(store, readers, [*entries, *problems], optimisers.model_names())
    problems += left.problems
    roots = [(dump.library.name, dump.reader.root) for dump in dumps]
    spoilt = spoilt_settings(store, [reader.root for reader in readers], optimisers.parameters)
    return Snapshot(
        store.address,
        libraries=tuple(dict.fromkeys(dump.library for dump in dumps)),
        layers=tuple(sorted(layers, key=lambda layer: natural(layer.name))),
        others=tuple(left.others),
        auxiliary=(*left.auxiliary, *spoilt),
        texts=tuple(left.texts),
        problems=tuple(sorted(problems, key=lambda problem: natural(problem.name))),
        attributes={node.path: node.attributes for node in store.tree.walk() if node.attributes},
        strays=tuple(store.strays),
        step=global_step(store.tree),
        records=partial(records_in, store),
        settings=partial(settings_in, store, roots),
    )


def _notes(
    store: Store, options: ReadOptions, recognised: bool, has_optimiser: bool
) -> Iterator[str]:
    """Yield what the user should know of how the source was read.

    `recognised` says that some layout was found in it.
    """
    path = store.address.path
    if store.strays and not (recognised or has_optimiser):
        names = [os.path.basename(stray.path) for stray in store.strays]
        files = count(len(names), "file")
        yield f"{path}: passed over {files} that kfac does not read: {some(names, 3)}."
    if options.declared and not recognised:
        yield f"{store.address.text}: no array matches the patterns of the config's layouts."
    if path.endswith(".safetensors"):
        from kfac_cli.sources.layouts.known import is_file_of_sums

        if is_file_of_sums(path):
            yield f"{path} holds undivided sums. Give its dump's folder to get the factors."
