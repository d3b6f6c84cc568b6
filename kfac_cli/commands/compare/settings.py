"""Finds the saved settings in which two sources differ."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kfac_cli.commands.compare.judge import Outcome
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.precision import EPS
from kfac_cli.sources.layouts.records import NO_SETTING
from kfac_cli.text import some

# What keeps a setting, besides an optimiser and a library.
ATTRIBUTES = "attributes"
CONFIG = "config"
HDF5_SUFFIXES = ".h5", ".hdf5"
# Names that say when, where or by what a file was made, besides those of `NO_SETTING`.
PROVENANCE = re.compile(
    r"(^|[._])(version|commit|created|modified|saved|elapsed|seconds|duration|filename|hostname"
    r"|format|command|progressbar)($|[._])",
    re.I,
)
PATH_OR_DATE = re.compile(r"[/\\]|^\d{4}-\d\d-\d\d")
# A longer attribute is data, and no setting.
LONGEST_LIST = 16
# The most settings that a line names, and the most characters of one value.
MOST_NAMED = 8
LONGEST_VALUE = 60


class Mismatch(NamedTuple):
    """A setting with two values. The value is None on a side that does not have it."""

    keeper: str
    name: str
    actual: Any
    expected: Any
    array: str = ""  # the row's name, if it is an attribute of one array or of a group above it

    @property
    def one_sided(self) -> bool:
        """Whether only one of the two sources has it."""
        return self.actual is None or self.expected is None


def mismatches(actual: Snapshot, expected: Snapshot, failing: Sequence[Outcome]) -> list[Mismatch]:
    """Return the settings that differ, with the attributes of the `failing` arrays.

    Only like is compared with like, since all of one library's arguments are missing in another's.
    """
    left = {CONFIG: actual.records().settings, **actual.settings()}
    right = {CONFIG: expected.records().settings, **expected.settings()}
    found: list[Mismatch] = []
    for keeper, settings in left.items():
        if settings and right.get(keeper):
            found += _between(keeper, settings, right[keeper])
    if _keeps_attributes(actual) and _keeps_attributes(expected):
        for outcome in failing:
            if outcome.actual and outcome.expected:
                pair = attributes(actual, outcome.actual), attributes(expected, outcome.expected)
                found += _between(ATTRIBUTES, *pair, array=outcome.name)
    return found


def _keeps_attributes(snapshot: Snapshot) -> bool:
    return bool(snapshot.attributes) or snapshot.address.path.endswith(HDF5_SUFFIXES)


def attributes(snapshot: Snapshot, entry: Entry) -> dict[str, Any]:
    """Return the attributes of an array and of the groups above it, as plain values."""
    parts = entry.stored[0].split("/")
    values = {}
    for depth in range(len(parts) + 1):
        read = snapshot.attributes.get("/".join(parts[:depth]), dict)
        for name, value in read().items():
            array = np.asarray(value)
            if array.size > LONGEST_LIST:
                continue
            if array.dtype.kind == "S":
                array = np.char.decode(array, "utf-8", "replace")
            values[str(name)] = array.tolist()
    return values


def _between(
    keeper: str, actual: Mapping[str, Any], expected: Mapping[str, Any], array: str = ""
) -> Iterator[Mismatch]:
    """Yield each setting that differs between two mappings. Paths, times and versions are none."""
    for name in {**actual, **expected}:
        values = actual.get(name), expected.get(name)
        key = name.rpartition("/")[2]
        if NO_SETTING.search(key) or PROVENANCE.search(key) or _same(*values):
            continue
        if not any(isinstance(value, str) and PATH_OR_DATE.search(value) for value in values):
            yield Mismatch(keeper, name, *values, array)


def _same(actual: Any, expected: Any) -> bool:
    """Return whether two values are one setting. A float may have been saved in float32."""
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_same, actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        both_nan = math.isnan(actual) and math.isnan(expected)
        return both_nan or math.isclose(actual, expected, rel_tol=EPS["float32"])
    return bool(actual == expected)


def setting_lines(found: Sequence[Mismatch]) -> list[str]:
    """Return a line for the settings with two values, and one for those of each side alone."""
    differing = []
    alone: dict[str, list[str]] = {"actual": [], "expected": []}
    for mismatch in found:
        actual = _shown(mismatch.actual)
        expected = _shown(mismatch.expected)
        if mismatch.expected is None:
            alone["actual"].append(f"{mismatch.name} = {actual}")
        elif mismatch.actual is None:
            alone["expected"].append(f"{mismatch.name} = {expected}")
        else:
            differing.append(f"{mismatch.name} is {actual} against {expected}")
    lines = []
    if differing:
        lines.append(f"Saved settings differ: {some(dict.fromkeys(differing), MOST_NAMED)}.")
    for side, clauses in alone.items():
        if clauses:
            lines.append(f"Only {side} sets {some(dict.fromkeys(clauses), MOST_NAMED)}.")
    return lines


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."
