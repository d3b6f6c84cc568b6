"""Finds the count of samples that a plain file keeps beside a factor. It never rescales one."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from kfac_cli.errors import KfacError
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot

# Such as nsamples, num_samples, n_tokens, sample_count, count and n.
WORD = r"(?:(?:n|num|total)_?)?(?:sample|token|example)s?(?:_?(?:count|seen))?|counts?|n"
WORD_LAST = re.compile(rf"(?:(?P<owner>.*?)[/._:])??(?:{WORD})", re.I | re.S)
WORD_FIRST = re.compile(rf"(?P<group>.*/)??(?:{WORD})[/._:](?P<owner>.+)", re.I | re.S)
# A factor's name, with what it is called after or before its layer's: `fc1.H`, `H_fc1`, `H/fc1`.
ROLE_LAST = re.compile(r"(?P<owner>.*)[/._][^/._]+", re.S)
ROLE_FIRST = re.compile(r"(?P<group>.*/)??(?:[ABGH]|hessians?)[/._](?P<owner>.+)", re.I | re.S)

# Functions that each read a saved value, by the name of what it is the count of.
Readers = defaultdict[str, list[Callable[[], Any]]]


class SampleCounts:
    """The counts in one source: arrays beside the factors, HDF5 attributes or file metadata.

    Nothing is read until a count is asked for.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._attributes: dict[str, dict[str, Any]] = {}

    def of(self, factor: Entry) -> int | None:
        """Return how many samples `factor` was summed over, or None if that was not saved.

        The count that is nearest to it by name holds. Of several, such as sequences and tokens,
        the largest does, since that is what bounds its rank.
        """
        owner = self._nearest_owner(factor)
        return None if owner is None else max(self._counts(owner, factor))

    def arrays_in_use(self) -> set[Entry]:
        """Return the arrays from which `of` takes the count of some plain factor."""
        if not self._arrays:
            return set()
        in_use: set[Entry] = set()
        for layer in self._snapshot.layers:
            if layer.library or layer.is_weight:
                continue
            for whole in layer.covariances:
                factor = whole.member(0) if whole.array.ndim > 2 else whole
                owner = self._nearest_owner(factor)
                if owner is not None:
                    in_use.update(self._arrays.get(owner, ()))
        return in_use

    def _nearest_owner(self, factor: Entry) -> str | None:
        """Return the nearest name under which a count of `factor` is kept, if there is one."""
        for owner in _owners(factor.whole.name):
            if self._counts(owner, factor):
                return owner
        return None

    def _counts(self, owner: str, factor: Entry) -> list[int]:
        """Return the values that are saved as counts of `owner`, and can be those of `factor`."""
        counts = [_as_count(read, factor) for read in self._readers(owner)]
        return [count for count in counts if count is not None]

    def _readers(self, owner: str) -> list[Callable[[], Any]]:
        """Return a reader for each value that is saved as a count of `owner`."""
        readers: list[Callable[[], Any]] = [x.array.read for x in self._arrays.get(owner, ())]
        for key, value in self._attributes_of(owner).items():
            if re.fullmatch(WORD, key, re.I):
                readers.append(partial(np.asarray, value))
        return readers + self._metadata[owner]

    @cached_property
    def _arrays(self) -> dict[str, list[Entry]]:
        """The arrays that are named as counts, by the name of what each is the count of."""
        arrays: dict[str, list[Entry]] = {}
        for entry in self._snapshot.others:
            if entry.array.ndim <= 1 and (owner := _counted(entry.name)) is not None:
                arrays.setdefault(owner, []).append(entry)
        return arrays

    @cached_property
    def _metadata(self) -> Readers:
        """The file's own attributes, whose keys name factors as those of arrays do."""
        readers: Readers = defaultdict(list)
        for key, value in self._attributes_of("").items():
            if (owner := _counted(key)) is not None:
                readers[owner].append(partial(np.asarray, value))
        return readers

    def _attributes_of(self, path: str) -> dict[str, Any]:
        if path not in self._attributes:
            read = self._snapshot.attributes.get(path, dict)
            try:
                self._attributes[path] = {str(key): value for key, value in read().items()}
            except KfacError:
                # A count only adds to a finding, so damaged attributes must not stop the check.
                self._attributes[path] = {}
        return self._attributes[path]


def _counted(name: str) -> str | None:
    """Return what a value called `name` is the count of: "" for the whole file, or None."""
    if match := WORD_LAST.fullmatch(name):
        return match["owner"] or ""
    if match := WORD_FIRST.fullmatch(name):
        return (match["group"] or "") + match["owner"]
    return None


def _owners(name: str) -> list[str]:
    """Return the names under which a count of the factor `name` may be kept, the nearest first."""
    owners = [name]
    if match := ROLE_FIRST.fullmatch(name):
        owners.append((match["group"] or "") + match["owner"])
    if match := ROLE_LAST.fullmatch(name):
        owners.append(match["owner"])
    return [*owners, name.rpartition("/")[0], ""]


def _as_count(read: Callable[[], Any], factor: Entry) -> int | None:
    """Return the whole number that `read` gives. A stack may have one for each of its members."""
    try:
        values = np.asarray(read(), dtype=np.float64).ravel()
    except (KfacError, TypeError, ValueError):
        return None
    if factor.stack and values.size == factor.stack.array.shape[0]:
        value = float(values[factor.index])
    elif values.size == 1:
        value = float(values[0])
    else:
        return None
    return int(value) if value >= 0 and value.is_integer() else None
