"""Pairs the arrays of two sources by name."""

from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.globs import Names
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Problem, Snapshot
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.opening import described, passed_over
from kfac_cli.sources.renames import UNCHANGED, Renames
from kfac_cli.sources.selection import IS_A_RECORDING, Selection, names_of
from kfac_cli.sources.skipped import left_out
from kfac_cli.spelling import option
from kfac_cli.text import natural

# A source's arrays, and those that cannot be read, by the names that they are paired under.
Subjects = dict[str, Entry | Problem]


class Match(NamedTuple):
    """What each of two sources holds under one name: an array, one that is unreadable, or None."""

    name: str
    left: Entry | Problem | None
    right: Entry | Problem | None

    @property
    def subjects(self) -> list[Entry | Problem]:
        """The one or two sides that are there."""
        return [side for side in (self.left, self.right) if side is not None]

    @property
    def names(self) -> list[Names]:
        """What each side's array goes by for a glob, which includes the other side's name."""
        aliases = [subject.name for subject in self.subjects]
        return [names_of(subject, self.name, *aliases) for subject in self.subjects]


def match_names(
    left: Snapshot, right: Snapshot, selection: Selection, renames: Renames = UNCHANGED
) -> tuple[list[Match], list[Remark]]:
    """Return a match for each selected name, in natural order, and remarks on what is left out.

    Names count from the group that each address names, and `renames` applies to `left`'s. Two
    single arrays are paired whatever their names. Raise NothingFoundError if no name is selected.
    """
    snapshots = [left, right]
    remarks = described(snapshots)
    for snapshot in snapshots:
        texts = [text.name for text in snapshot.texts if not text.auxiliary]
        remarks += passed_over(snapshot.source, texts, "not numbers")
        if not snapshot.subjects:
            raise Selection().nothing_matched([snapshot], "array of numbers")
    for snapshot, other in ((left, right), (right, left)):
        if snapshot.is_recording and other.layers:
            remarks.append(Message("note", f"{snapshot.source} {IS_A_RECORDING}"))
    remarks += _idle_renames(_subjects(left), renames)
    left_subjects = _renamed(_subjects(left), renames)
    right_subjects = _subjects(right)

    # One library saves what it derives and another does not, and neither is at fault.
    derived = left.applied | right.applied
    one_sided: set[Entry | Problem] = set()
    for match in _matches(left_subjects, right_subjects):
        if match.left is None or match.right is None:
            one_sided.update(subject for subject in match.subjects if subject in derived)
    matches = _matches(_without(left_subjects, one_sided), _without(right_subjects, one_sided))

    selection.require_matches((names for match in matches for names in match.names), snapshots)
    selected = [match for match in matches if any(map(selection.globs.cover, match.names))]
    if not selected:
        raise selection.nothing_matched(snapshots, "array")

    def why_skipped(entry: Entry) -> str:
        if entry in one_sided:
            return "it is derived from the factors, and only this side holds it."
        return "it is kept beside the library's curvature, and is no part of it."

    judged = {*left.arrays, *right.arrays} - one_sided
    remarks += left_out(snapshots, selection, judged, why_skipped)
    return sorted(selected, key=lambda match: natural(match.name)), remarks


def _subjects(snapshot: Snapshot) -> Subjects:
    return {snapshot.relative(subject.name): subject for subject in snapshot.subjects}


def _without(subjects: Subjects, dropped: set[Entry | Problem]) -> Subjects:
    return {name: subject for name, subject in subjects.items() if subject not in dropped}


def _matches(left: Subjects, right: Subjects) -> list[Match]:
    """Return a match for each name of either side. Two single arrays go by the left one's name."""
    if len(left) == len(right) == 1:
        right = dict(zip(left, right.values(), strict=True))
    return [Match(name, left.get(name), right.get(name)) for name in left | right]


def _renamed(subjects: Subjects, renames: Renames) -> Subjects:
    """Return `subjects` under their new names. Raise InvalidParameterError if two would clash."""
    renamed: Subjects = {}
    for old, subject in subjects.items():
        new = renames.apply(old)
        if new in renamed:
            both = f"{renamed[new].name} and {subject.name}"
            raise InvalidParameterError(f"{option('rename')} gives both {both} the name {new}.")
        renamed[new] = subject
    return renamed


def _idle_renames(subjects: Subjects, renames: Renames) -> list[Message]:
    """Return a warning for each prefix that no name starts with."""
    return [
        Message("warning", f"{option('rename')}: no name in actual starts with {old}")
        for old in renames.prefixes
        if not any(name.startswith(old) for name in subjects)
    ]
