"""Keeps the array or the group that an address names."""

from dataclasses import replace

from kfac_cli.errors import SourceError
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.text import nearest


def narrowed(whole: Snapshot, lone: bool) -> Snapshot:
    """One array that is named, as a `lone` one is, must be readable."""
    part = _inside(whole) if whole.address.name else whole
    held: list[Entry | Problem | Text] = [*(part.subjects or part.texts)]
    if len(held) != 1 or not (lone or whole.address.name in (held[0].name, held[0].stored[0])):
        return part
    if not isinstance(held[0], Entry):
        raise SourceError(held[0].message)
    return replace(part, named=True)


def names_only_stored_form(whole: Snapshot) -> bool:
    """Does the address name derived arrays by their place in the file, and not as kfac does?"""
    wanted = whole.address.name

    def within(name: str) -> bool:
        return name == wanted or name.startswith(f"{wanted}/")

    if not wanted or any(within(subject.name) for subject in whole.subjects):
        return False
    stored_there = {entry for entry in whole.arrays if any(map(within, entry.stored))}
    return bool(stored_there) and stored_there <= whole.applied


def _inside(whole: Snapshot) -> Snapshot:
    wanted = whole.address.name

    def within(name: str) -> bool:
        return name == wanted or name.startswith(f"{wanted}/")

    # A layout's arrays may also be reached through a group that they are stored in.
    by_name = any(within(subject.name) for subject in whole.subjects)

    def kept(item: Entry | Problem | Text) -> bool:
        return within(item.name) or (not by_name and within(item.stored[0]))

    def chosen(entry: Entry) -> Entry | None:
        return entry if (within(entry.name) if entry in whole.applied else kept(entry)) else None

    blocks = (block.mapped(chosen) for block in whole.layers)
    part = replace(
        whole,
        layers=tuple(block for block in blocks if block.entries or any(map(within, block.absent))),
        others=tuple(filter(kept, whole.others)),
        auxiliary=tuple(filter(kept, whole.auxiliary)),
        texts=tuple(filter(kept, whole.texts)),
        problems=tuple(filter(kept, whole.problems)),
        attributes={name: get for name, get in whole.attributes.items() if within(name)},
        strays=tuple(stray for stray in whole.strays if within(stray.name)),
        notes=(),
    )
    if part.layers or (part.libraries and any(not p.auxiliary for p in part.problems)):
        return part
    # What is stored beside curvature becomes the subject by being named.
    others = (*part.others, *part.auxiliary)
    partial = not (others or part.texts or part.problems)
    return replace(
        part,
        libraries=(),
        others=(_member(whole),) if partial else others,
        partial=partial,
        auxiliary=(),
        texts=tuple(text._replace(auxiliary=False) for text in part.texts),
        problems=tuple(problem._replace(auxiliary=False) for problem in part.problems),
    )


def _member(whole: Snapshot) -> Entry:
    """`STACK/3` is a matrix of a stack. Any other name is missing."""
    wanted, entries = whole.address.name, [*whole.arrays, *whole.auxiliary]
    parent, _, index = wanted.rpartition("/")
    for problem in whole.problems:
        if wanted.startswith(f"{problem.name}/"):
            raise SourceError(problem.message)
    for entry in entries:
        stack = parent == entry.name and entry.array.ndim == 3 and index.isdecimal()
        if stack and int(index) < entry.array.shape[0]:
            return replace(entry.member(int(index)), name=wanted, stack=None)
    names = {name for e in entries[:10_000] for name in (e.name, e.name.rpartition("/")[0])}
    hint = nearest(wanted, sorted(names - {""})) or f" It holds {whole.listing()}."
    raise SourceError(f"{whole.address.path} has no array or group named {wanted}.{hint}")
