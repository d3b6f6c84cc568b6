"""Pairs the arrays of two sources by name."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.globs import Names
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Problem, Snapshot
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.opening import described, passed_over
from kfac_cli.sources.selection import Selection, names_of
from kfac_cli.sources.skipped import left_out
from kfac_cli.spelling import option
from kfac_cli.text import natural

# How many names of each side a suggestion is sought from.
TRIED = 12


class Renames(NamedTuple):
    """Prefixes of actual's names, and what they become. The first that matches applies."""

    prefixes: Mapping[str, str]

    @classmethod
    def parse(cls, given: Sequence[str] | Mapping[str, str]) -> "Renames":
        if isinstance(given, Mapping):
            return cls(given)
        words = [given] if isinstance(given, str) else given
        if odd := [word for word in words if "=" not in str(word)]:
            raise InvalidParameterError(f"{option('rename')} takes OLD=NEW, not {odd[0]!r}.")
        return cls(dict(word.split("=", 1) for word in words))

    def of(self, name: str) -> str:
        old = next((old for old in self.prefixes if name.startswith(old)), None)
        return name if old is None else self.prefixes[old] + name.removeprefix(old)


UNCHANGED = Renames({})


def suggest(actual: Collection[str], expected: Collection[str]) -> str | None:
    """The OLD=NEW that pairs the most names, if that is over half of those which could be."""
    mine, theirs = set(actual), set(expected)
    extra, missing = sorted(mine - theirs), sorted(theirs - mine)

    def tails(name: str) -> list[str]:
        return [name[mark.end() :] for mark in re.finditer(r"^|[./]", name)]

    endings: dict[str, list[str]] = {}
    for name in missing:
        for tail in tails(name):
            endings.setdefault(tail, []).append(name)
    candidates = {
        (name.removesuffix(tail), other.removesuffix(tail))
        for name in extra[:: max(1, len(extra) // TRIED)]
        for tail in itertools.islice(filter(endings.__contains__, tails(name)), 1)
        for other in endings[tail][:TRIED]
    }

    def gain(candidate: tuple[str, str]) -> int:
        renamed = set(map(Renames(dict([candidate])).of, mine))
        return (len(renamed) == len(mine)) * (len(renamed & theirs) - len(mine & theirs))

    best = max(sorted(candidates), key=gain, default=None)
    return "=".join(best) if best and 2 * gain(best) > min(len(extra), len(missing)) else None


class Match(NamedTuple):
    name: str
    left: Entry | Problem | None
    right: Entry | Problem | None


def match_names(
    left: Snapshot, right: Snapshot, selection: Selection, renames: Renames = UNCHANGED
) -> tuple[list[Match], list[Remark]]:
    """Two single arrays whatever their names, or else name by name within the groups named."""
    remarks = described([left, right])
    for s in (left, right):
        remarks += passed_over(
            s.source, [x.name for x in s.texts if not x.auxiliary], "not numbers"
        )
        if not s.subjects:
            raise Selection().nothing_matched([s], "array of numbers")
    sides = [{s.relative(x.name): x for x in s.subjects} for s in (left, right)]
    sides[0], remarks = _renamed(sides[0], renames, remarks)
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = dict(zip(sides[0], sides[1].values(), strict=True))

    def names_for(name: str) -> list[Names]:
        """What each side's array goes by, which includes the name that the other side has."""
        held = [side[name] for side in sides if name in side]
        return [names_of(x, name, *(other.name for other in held)) for x in held]

    def selected(name: str) -> bool:
        return any(map(selection.globs.cover, names_for(name)))

    # One library saves what it derives and another does not, and neither is at fault.
    lone = (x for side in sides for name, x in side.items() if not all(name in s for s in sides))
    unmatched = (left.applied | right.applied).intersection(lone)
    sides = [{name: x for name, x in side.items() if x not in unmatched} for side in sides]
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = dict(zip(sides[0], sides[1].values(), strict=True))
    selection.require_matches(
        (names for name in sides[0] | sides[1] for names in names_for(name)), [left, right]
    )
    names = filter(selected, sorted(sides[0] | sides[1], key=natural))
    if not (found := [Match(name, sides[0].get(name), sides[1].get(name)) for name in names]):
        raise selection.nothing_matched([left, right], "array")

    def why(entry: Entry) -> str:
        if entry in unmatched:
            return "it is derived from the factors, and only this side holds it."
        return "it is kept beside the library's curvature, and is no part of it."

    remarks += left_out([left, right], selection, {*left.arrays, *right.arrays} - unmatched, why)
    return found, remarks


def _renamed(
    held: dict[str, Entry | Problem], renames: Renames, remarks: list[Remark]
) -> tuple[dict[str, Entry | Problem], list[Remark]]:
    renamed: dict[str, Entry | Problem] = {}
    for name, subject in held.items():
        if (first := renamed.setdefault(new := renames.of(name), subject)) is not subject:
            raise InvalidParameterError(
                f"{option('rename')} gives both {first.name} and {subject.name} the name {new}."
            )
    idle = (old for old in renames.prefixes if not any(name.startswith(old) for name in held))
    return renamed, remarks + [
        Message("warning", f"{option('rename')}: no name in actual starts with {old}")
        for old in idle
    ]
