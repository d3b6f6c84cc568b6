"""Changes the prefixes of one source's names, and finds the change that would pair the most."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.spelling import option

# About how many names of each side a suggestion is sought from.
TRIED = 12


class Renames(NamedTuple):
    """Prefixes of actual's names, and what they become. The first that matches applies."""

    prefixes: Mapping[str, str]

    @classmethod
    def parse(cls, given: Sequence[str] | Mapping[str, str]) -> "Renames":
        """Return the renames for words of the form OLD=NEW, or for a mapping from old to new."""
        if isinstance(given, Mapping):
            return cls(given)
        prefixes = {}
        for word in given:
            old, equals, new = word.partition("=")
            if not equals:
                raise InvalidParameterError(f"{option('rename')} takes OLD=NEW, not {word!r}.")
            prefixes[old] = new
        return cls(prefixes)

    def apply(self, name: str) -> str:
        """Return `name` with its prefix replaced, or unchanged if none matches."""
        for old, new in self.prefixes.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name


UNCHANGED = Renames({})


def suggest(actual: Collection[str], expected: Collection[str]) -> str | None:
    """Return the OLD=NEW that pairs the most names, if that is over half of those that could be."""
    actual_names = set(actual)
    expected_names = set(expected)
    extra = sorted(actual_names - expected_names)
    missing = sorted(expected_names - actual_names)
    paired = len(actual_names & expected_names)

    best = None
    best_gain = 0
    for old, new in sorted(_candidates(extra, missing)):
        renamed = set(map(Renames({old: new}).apply, actual_names))
        if len(renamed) < len(actual_names):
            continue  # two arrays would get one name
        gain = len(renamed & expected_names) - paired
        if gain > best_gain:
            best = f"{old}={new}"
            best_gain = gain
    return best if 2 * best_gain > min(len(extra), len(missing)) else None


def _candidates(extra: list[str], missing: list[str]) -> set[tuple[str, str]]:
    """Return prefixes (old, new) that turn one of `extra` into one of `missing`."""
    by_ending = defaultdict(list)
    for name in missing:
        for ending in _endings(name):
            by_ending[ending].append(name)
    candidates = set()
    stride = max(1, len(extra) // TRIED)
    for name in extra[::stride]:
        shared = [ending for ending in _endings(name) if ending in by_ending]
        if shared:
            longest = shared[0]
            for other in by_ending[longest][:TRIED]:
                candidates.add((name.removesuffix(longest), other.removesuffix(longest)))
    return candidates


def _endings(name: str) -> list[str]:
    """Return `name` and what follows each of its dots and slashes, the longest first."""
    return [name[mark.end() :] for mark in re.finditer(r"^|[./]", name)]
