"""Keeps the array or the group that an address names, as `fc1` does in `FILE:fc1`."""

from dataclasses import replace

from kfac_cli.errors import SourceError
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Problem, Snapshot, Text
from kfac_cli.text import nearest

# How many arrays' names a mistyped one is compared with. The comparison is slow.
MOST_SUGGESTED_FROM = 10_000


def narrowed(whole: Snapshot, lone: bool) -> Snapshot:
    """Return the part of `whole` that its address names, which may be all of it.

    `lone` says that the source is one bare array, such as a .npy file, which names that array too.
    Raise SourceError if the name is missing, or is that of one array that cannot be read.
    """
    wanted = whole.address.name
    part = _inside(whole) if wanted else whole
    items: list[Entry | Problem | Text] = [*(part.subjects or part.texts)]
    if len(items) != 1:
        return part
    item = items[0]
    if not lone and wanted not in (item.name, item.stored[0]):
        return part
    if not isinstance(item, Entry):
        raise SourceError(item.message)
    return replace(part, named=True)


def names_only_stored_form(whole: Snapshot) -> bool:
    """Return whether the address names derived arrays by their stored path, not as kfac does."""
    wanted = whole.address.name
    if not wanted or _names_a_subject(whole):
        return False
    stored_there = {
        entry for entry in whole.arrays if any(_is_within(path, wanted) for path in entry.stored)
    }
    return bool(stored_there) and stored_there <= whole.applied


def _is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def _names_a_subject(whole: Snapshot) -> bool:
    """Return whether the address covers some array under the name that kfac gives it."""
    return any(_is_within(subject.name, whole.address.name) for subject in whole.subjects)


def _inside(whole: Snapshot) -> Snapshot:
    """Return what lies at the address's name: curvature, other arrays, or a matrix of a stack."""
    part = _filtered(whole)
    has_lost_curvature = any(not problem.auxiliary for problem in part.problems)
    if part.layers or (part.libraries and has_lost_curvature):
        return part

    # Auxiliary arrays become the subject by being named.
    part = replace(
        part,
        libraries=(),
        others=(*part.others, *part.auxiliary),
        auxiliary=(),
        texts=tuple(text._replace(auxiliary=False) for text in part.texts),
        problems=tuple(problem._replace(auxiliary=False) for problem in part.problems),
    )
    if part.others or part.texts or part.problems:
        return part
    return replace(part, others=(_stack_member(whole),), partial=True)


def _filtered(whole: Snapshot) -> Snapshot:
    """Return `whole` without whatever lies outside the address's name."""
    wanted = whole.address.name
    # A layout's factors may also be reached through a group that they are stored in.
    by_stored_path = not _names_a_subject(whole)

    def is_named(name: str) -> bool:
        return _is_within(name, wanted)

    def is_kept(item: Entry | Problem | Text) -> bool:
        return is_named(item.name) or (by_stored_path and is_named(item.stored[0]))

    def if_kept(entry: Entry) -> Entry | None:
        if entry in whole.applied:
            return entry if is_named(entry.name) else None
        return entry if is_kept(entry) else None

    layers = [layer.mapped(if_kept) for layer in whole.layers]
    return replace(
        whole,
        layers=tuple(
            layer for layer in layers if layer.entries or any(map(is_named, layer.absent))
        ),
        others=tuple(filter(is_kept, whole.others)),
        auxiliary=tuple(filter(is_kept, whole.auxiliary)),
        texts=tuple(filter(is_kept, whole.texts)),
        problems=tuple(filter(is_kept, whole.problems)),
        attributes={name: read for name, read in whole.attributes.items() if is_named(name)},
        strays=tuple(stray for stray in whole.strays if is_named(stray.name)),
        notes=(),
    )


def _stack_member(whole: Snapshot) -> Entry:
    """Return the matrix that a name such as `STACK/3` stands for, or raise SourceError."""
    wanted = whole.address.name
    for problem in whole.problems:
        if wanted.startswith(f"{problem.name}/"):
            raise SourceError(problem.message)

    entries = [*whole.arrays, *whole.auxiliary]
    stack_name, _, index = wanted.rpartition("/")
    for entry in entries:
        is_stack = entry.name == stack_name and entry.array.ndim == 3
        if is_stack and index.isdecimal() and int(index) < entry.array.shape[0]:
            return replace(entry.member(int(index)), name=wanted, stack=None)

    known: set[str] = set()
    for entry in entries[:MOST_SUGGESTED_FROM]:
        group = entry.name.rpartition("/")[0]
        known.update((entry.name, group))
    hint = nearest(wanted, sorted(known - {""})) or f" It holds {whole.listing()}."
    raise SourceError(f"{whole.address.path} has no array or group named {wanted}.{hint}")
