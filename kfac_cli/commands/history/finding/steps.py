"""The step of each checkpoint, and their order.

The step is the first of these that there is: a number that the name marks as one, the run's own
record, a number in the name that can only be the step, and the optimiser's counter.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeGuard

from kfac_cli.commands.history.finding.contents import Contents, Inspector
from kfac_cli.commands.history.finding.grouping import Save
from kfac_cli.errors import KfacError, NothingFoundError, SourceError
from kfac_cli.model.store import Address
from kfac_cli.report.remarks import Message

# The Trainer's, nanochat's and Levanter's records.
STEP_RECORD = re.compile(r"trainer_state\.json|meta(data|_\d+)?\.json")
ACCELERATE = re.compile(r"random_states_\d+\.pkl")
# A larger number is a date, such as 20240131, or a time in seconds.
LARGEST_BARE_STEP = 19_000_000
# An epoch or a save takes at least two steps. A counter may also be one ahead of a name.
STEPS_IN_A_COUNT = 2


class Position(NamedTuple):
    """Where a save comes in its run. Two with the same position are saves of one moment."""

    highest_step: int  # so far, which is its own unless a counter has fallen
    since: int = 0  # how many saves ago that step was reached


class Placed(NamedTuple):
    """A save whose candidate has its step."""

    save: Save
    position: Position


class Failure(NamedTuple):
    """Something that might have been a checkpoint, and why it gave none."""

    save: Save
    error: KfacError


class Placer:
    """Gives saves their steps. It keeps the `failures` of those with none, and its `notes`."""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self.failures: list[Failure] = []
        self.notes: list[Message] = []

    def in_order(self, saves: Sequence[Save]) -> list[Placed]:
        """Return those of `saves` that have a step, from the first to the last."""
        placed: list[Placed] = []
        for series in _series_in(saves):
            placed += self._place(series, is_alone=len(saves) == 1)
        placed = _after_a_fall(placed)
        # Of two names for one checkpoint, the one that most others share goes first.
        kin = Counter(save.family for save, _ in placed)

        def order(entry: Placed) -> tuple[Position, bool, bool, int]:
            name = entry.save.name
            return entry.position, bool(name.label), not name.place, -kin[entry.save.family]

        return sorted(placed, key=order)

    def _place(self, series: list[Save], is_alone: bool) -> list[Placed]:
        """Place the saves of one series, which come in the order of their names."""
        marked = self._marked_steps(series)
        if _are_known(marked):
            return _at_steps(series, marked)

        series = [save for save in series if _json_step(save) is not None or self._opens(save)]
        if not series:
            return []
        recorded = [self._recorded_step(save) for save in series]
        is_counted = len(series) > 1 and series[0].name.is_marked
        # A record that does not rise with the epochs is one of the steps within an epoch.
        if _are_known(recorded) and (not is_counted or _rises(recorded)):
            return _at_steps(series, recorded)

        bare = self._bare_steps(series)
        if _are_known(bare):
            pairs = zip(recorded, bare, strict=True)
            return _at_steps(series, [number if own is None else own for own, number in pairs])
        if len(series) > 1:
            return self._by_counters(series, recorded)
        return self._by_itself(series[0], is_alone)

    def _marked_steps(self, series: list[Save]) -> Sequence[int | None]:
        """Return the steps that the names mark as such."""
        steps = [save.name.step for save in series]
        if not _are_known(steps):
            steps = [save.name.save for save in series]
            if _are_known(steps) and self._counts_saves(series, steps):
                return [None]
        # `epoch2_step100` may count from the start of its epoch.
        if _are_known(steps) and any(later < earlier for earlier, later in pairwise(steps)):
            return [None]
        places = {save.name.place for save in series}
        return steps if len(set(steps)) == len(places) else [None]

    def _counts_saves(self, series: list[Save], numbers: Sequence[int]) -> bool:
        """Return whether the K of `checkpoint_K` counts saves or epochs."""
        for save in series:
            is_automatic = save.items[0].title.startswith("checkpoint_")
            titles = map(os.path.basename, save.candidate.files)
            if is_automatic and any(map(ACCELERATE.fullmatch, titles)):
                return True
        has_neighbours = any(later == earlier + 1 for earlier, later in pairwise(numbers))
        return has_neighbours and self._is_outrun(series, numbers)

    def _bare_steps(self, series: list[Save]) -> Sequence[int | None]:
        """Return the one number that differs from name to name, if it can only be the step."""
        names = [save.name for save in series]
        if len({len(name.numbers) for name in names}) > 1:
            return [None]
        columns = list(zip(*(name.numbers for name in names), strict=True))
        if len(series) > 1:
            columns = [column for column in columns if len(set(column)) > 1]
        elif names[0].is_attached:
            return [None]
        if len(columns) != 1:
            return [None]
        [numbers] = columns
        if not _rises(numbers) or numbers[-1] > LARGEST_BARE_STEP:
            return [None]
        return [None] if self._is_outrun(series, numbers) else numbers

    def _is_outrun(self, series: list[Save], numbers: Sequence[int]) -> bool:
        """Return whether, at either end, far more steps have been taken than `numbers` say."""
        for end in 0, -1:
            contents = self.inspector.readable(series[end].candidate)
            taken = (contents.recorded_step or contents.counter or 0) if contents else 0
            if taken >= STEPS_IN_A_COUNT * (numbers[end] + 1):
                return True
        return False

    def _by_counters(self, series: list[Save], recorded: list[int | None]) -> list[Placed]:
        """Place saves that are in order by an epoch or a count, at their optimisers' counters."""
        steps = [self._counter(save) for save in series]
        if not any(steps):
            if any(step is not None for step in recorded) and _rises_where_known(recorded):
                steps = recorded
            else:
                return self._by_counts(series)
        # A save with no counter, such as one of the model alone, is at least as far as the last.
        filled: list[int] = []
        for step in steps:
            before = filled[-1] if filled else 0
            filled.append(before if step is None else step)
        return _in_given_order(series, filled)

    def _by_counts(self, series: list[Save]) -> list[Placed]:
        """Place saves that show no step at all at their epochs or counts, and say so."""
        counts = [save.name.place[0] for save in series]
        what = "the epochs or counts in their names"
        if not _rises(counts) or counts[-1] > LARGEST_BARE_STEP:
            counts = list(range(1, len(series) + 1))
            what = "their places in the order of their names"
        listings = [self.inspector.readable(save.candidate) for save in series]
        if any(contents and contents.is_checkpoint for contents in listings):
            text = (
                f"{series[0].candidate.text} and those like it record no step, so {what} stand in."
            )
            self.notes.append(Message("note", text))
        return _at_steps(series, counts)

    def _by_itself(self, save: Save, is_alone: bool) -> list[Placed]:
        """Place a save whose name gives no order, if it has a counter or needs none."""
        step = self._counter(save)
        if step is None and (is_alone or not isinstance(save.candidate.source, Address)):
            step = save.candidate.step
        if step is not None:
            return _at_steps([save], [step])
        text = save.candidate.text
        contents = self.inspector.readable(save.candidate)
        error: KfacError = NothingFoundError(f"{text}: no step is in its name or in it.")
        if contents and contents.has_state:
            error = SourceError(error.text)
        elif contents and contents.has_weights:
            note = f"{text} holds the model alone and no step, so it was not judged."
            self.notes.append(Message("note", note))
        self.failures.append(Failure(save, error))
        return []

    def _opens(self, save: Save) -> bool:
        """Return whether it can be listed, and record its failure if not."""
        contents = self.inspector.contents(save.candidate)
        if not isinstance(contents, Contents):
            self.failures.append(Failure(save, contents))
        return isinstance(contents, Contents)

    def _recorded_step(self, save: Save) -> int | None:
        step = _json_step(save)
        if step is not None:
            return step
        contents = self.inspector.readable(save.candidate)
        return contents.recorded_step if contents else None

    def _counter(self, save: Save) -> int | None:
        contents = self.inspector.readable(save.candidate)
        return contents.counter if contents else None


def _series_in(saves: Sequence[Save]) -> list[list[Save]]:
    """Return the saves whose names differ only in their numbers, each lot in that order."""
    by_pattern: defaultdict[Hashable, list[Save]] = defaultdict(list)
    for save in saves:
        name = save.name
        marks = name.step is None, name.save is None, name.epoch is None
        by_pattern[(name.tag, marks) if name.place else save.candidate.text].append(save)
    lots: list[list[Save]] = []
    for alike in by_pattern.values():
        # Numbers that come twice are those of two runs, and each run has its own order.
        is_one_run = len({save.name.place for save in alike}) == len(alike)
        by_home: defaultdict[str, list[Save]] = defaultdict(list)
        for save in sorted(alike, key=lambda save: save.name.place):
            by_home["" if is_one_run else save.home].append(save)
        lots += by_home.values()
    return lots


def _json_step(save: Save) -> int | None:
    """Return the global step in the JSON records of `save`."""
    for path in save.candidate.files:
        if not STEP_RECORD.fullmatch(os.path.basename(path)):
            continue
        try:
            record = json.loads(Path(path).read_bytes())
            step = record.get("global_step", record.get("step"))
        except (OSError, ValueError, AttributeError, RecursionError):
            continue
        if type(step) is int and step >= 0:
            return step
    return None


def _are_known(steps: Sequence[int | None]) -> TypeGuard[Sequence[int]]:
    return None not in steps


def _rises(numbers: Sequence[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(numbers))


def _rises_where_known(steps: Sequence[int | None]) -> bool:
    return _rises([step for step in steps if step is not None])


def _with_step(save: Save, step: int) -> Save:
    return save._replace(candidate=save.candidate._replace(step=step))


def _at_steps(series: Sequence[Save], steps: Sequence[int]) -> list[Placed]:
    pairs = zip(series, steps, strict=True)
    return [Placed(_with_step(save, step), Position(step)) for save, step in pairs]


def _in_given_order(series: Sequence[Save], steps: Sequence[int]) -> list[Placed]:
    """Return the saves at `steps`, with positions that keep their order even if those fall."""
    placed = []
    position = Position(-1)
    for save, step in zip(series, steps, strict=True):
        if step > position.highest_step:
            position = Position(step)
        else:
            position = Position(position.highest_step, position.since + 1)
        placed.append(Placed(_with_step(save, step), position))
    return placed


def _after_a_fall(placed: list[Placed]) -> list[Placed]:
    """Move a copy such as `last.pt` to the last save with its step, where a counter has fallen."""
    fallen = {save.candidate.step: position for save, position in placed if position.since}
    moved = []
    for save, position in placed:
        if not save.name.place:
            moved.append(Placed(save, fallen.get(save.candidate.step, position)))
        else:
            moved.append(Placed(save, position))
    return moved
