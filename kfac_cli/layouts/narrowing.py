"""Keeps the array or the group that an address names."""

from dataclasses import replace

from kfac_cli.errors import SourceError
from kfac_cli.model.blocks import Entry
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.text import nearest


def narrowed(whole: Snapshot, lone: bool) -> Snapshot:
    """One array that is named, as a `lone` one is, must be readable."""
    part = _inside(whole) if whole.address.name else whole
    held: list[Entry | Problem | Text] = [*(part.subjects or part.texts)]
    if len(held) != 1 or not (
        lone or whole.address.name in (held[0].name, held[0].stored[0], held[0].alias or None)
    ):
        return part
    if not isinstance(held[0], Entry):
        raise SourceError(held[0].message)
    return replace(part, named=True)


def _inside(whole: Snapshot) -> Snapshot:
    wanted = whole.address.name

    def within(name: str) -> bool:
        return name == wanted or name.startswith(f"{wanted}/")

    # A layout's arrays may also be reached through a group that they are stored in.
    by_name = any(within(subject.name) for subject in whole.subjects)

    def kept(item: Entry | Problem | Text) -> bool:
        return within(item.name) or (not by_name and (within(item.stored[0]) or within(item.alias)))

    def chosen(entry: Entry) -> Entry | None:
        return entry if (within(entry.name) if entry in whole.applied else kept(entry)) else None

    # A derived array that is asked for by another name than its own comes as it is stored.
    forms = [x for e in whole.arrays if not within(e.name) for x in e.forms if within(x.name)]
    blocks = (block.mapped(chosen) for block in whole.blocks)
    part = replace(
        whole,
        blocks=tuple(block for block in blocks if block.entries or any(map(within, block.absent))),
        others=tuple(filter(kept, whole.others)),
        beside=(*filter(kept, whole.beside), *forms),
        texts=tuple(filter(kept, whole.texts)),
        problems=tuple(filter(kept, whole.problems)),
        attributes={name: get for name, get in whole.attributes.items() if within(name)},
        strays=tuple(stray for stray in whole.strays if within(stray.name)),
        notes=(),
    )
    if part.blocks or (part.libraries and any(not p.beside for p in part.problems)):
        return part
    # What is stored beside curvature becomes the subject by being named.
    others = (*part.others, *part.beside)
    partial = not (others or part.texts or part.problems)
    return replace(
        part,
        libraries=(),
        others=(_member(whole),) if partial else others,
        partial=partial,
        beside=(),
        texts=tuple(text._replace(beside=False) for text in part.texts),
        problems=tuple(problem._replace(beside=False) for problem in part.problems),
    )


def _member(whole: Snapshot) -> Entry:
    """`STACK/3` is a matrix of a stack. Any other name is missing."""
    wanted, entries = whole.address.name, [*whole.arrays, *whole.beside]
    parent, _, index = wanted.rpartition("/")
    for problem in whole.problems:
        if wanted.startswith(f"{problem.name}/"):
            raise SourceError(problem.message)
    for entry in entries:
        stack = (
            parent in (entry.name, entry.alias or None)
            and entry.array.ndim == 3
            and index.isdecimal()
        )
        if stack and int(index) < entry.array.shape[0]:
            return replace(entry.member(int(index)), name=wanted, stack=None)
    names = {name for e in entries[:10_000] for name in (e.name, e.name.rpartition("/")[0])}
    hint = nearest(wanted, sorted(names - {""})) or f" It holds {whole.listing()}."
    raise SourceError(f"{whole.address.path} has no array or group named {wanted}.{hint}")
