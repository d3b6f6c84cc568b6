"""What a checkpoint lacks that its neighbours have, and whether that is ordinary."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kfac_cli.commands.history.finding.contents import Contents, Inspector
from kfac_cli.commands.history.finding.folders import DEEPSPEED, Item
from kfac_cli.commands.history.finding.grouping import Save, part_name
from kfac_cli.commands.history.finding.names import OPTIMISER, parse
from kfac_cli.commands.history.finding.steps import STEP_RECORD
from kfac_cli.report.remarks import Message
from kfac_cli.sources.formats.folders.sharded import INDEX
from kfac_cli.sources.layouts.records import json_object
from kfac_cli.text import count, some

WEIGHTS = "the model's weights"
STATE = "the optimiser's state"
# The files besides arrays and records of the step, without which a run cannot be resumed.
NEEDED = re.compile(r"config\.json|\.metadata(\.json)?|_METADATA|.*\.bin")
# Whole checkpoints differ in size only by their headers. Even a factored state, at 2 / width of
# the weights, takes more than this leaves, up to a width of 20,000.
FULL = 0.9999


class Gap(NamedTuple):
    """What one checkpoint lacks."""

    lacks: tuple[str, ...]
    is_model_alone: bool  # it has weights, and no optimiser's state
    is_ordinary: bool  # runs are often saved or pruned so


def gaps_in(saves: Sequence[Save], inspector: Inspector) -> dict[str, Gap]:
    """Return, by their candidates' texts, the gaps of those `saves` that have any.

    `saves` are in order.
    """
    if len(saves) < 2:
        return {}
    listings = _listings(saves, inspector)
    checkpoints = [save for save in saves if save.candidate.text in listings]
    with_state = [at for at, contents in enumerate(listings.values()) if contents.has_state]
    has_weights = any(contents.has_weights for contents in listings.values())
    absent_files = _absent_files(checkpoints)
    gaps = {}
    for at, save in enumerate(checkpoints):
        text = save.candidate.text
        contents = listings[text]
        files = absent_files.get(text, [])
        if has_weights and not contents.has_weights:
            gaps[text] = Gap(tuple(files or [WEIGHTS]), is_model_alone=False, is_ordinary=False)
        elif with_state and not contents.has_state:
            # Before its first step, an optimiser has nothing to save.
            if save.candidate.step > 0 or at > 0:
                is_inside = with_state[0] < at < with_state[-1]
                is_ordinary = not (is_inside and _are_most(len(with_state), len(checkpoints)))
                optimisers = [file for file in files if parse(file).has(OPTIMISER)]
                gaps[text] = Gap(tuple(optimisers or [STATE]), True, is_ordinary)
        elif files:
            gaps[text] = Gap(tuple(files), is_model_alone=False, is_ordinary=at == 0)
    return gaps


def remarks_on(gaps: dict[str, Gap]) -> list[Message]:
    """Return an error for each gap that is not ordinary, and notes on the others."""
    messages = []
    models_alone = []
    for text, gap in gaps.items():
        lack = f"{text} lacks {some(gap.lacks)}, which its neighbours have."
        if not gap.is_ordinary:
            messages.append(Message("error", f"{lack} It may be half written."))
        elif gap.is_model_alone:
            models_alone.append(text)
        else:
            messages.append(Message("note", lack))
    if models_alone:
        text = (
            f"the model is saved alone in {count(len(models_alone), 'checkpoint')}, from which "
            f"the optimiser cannot be resumed: {some(models_alone, 3)}."
        )
        messages.append(Message("note", text))
    return messages


def _listings(saves: Sequence[Save], inspector: Inspector) -> dict[str, Contents]:
    """Return what each of `saves` holds, if it is a checkpoint, by its candidate's text.

    One that is as large as the largest, and has as many files, is taken to hold the same.
    """
    sizes = [_bytes_of(save) for save in saves]
    largest = saves[sizes.index(max(sizes))].candidate
    full_size = FULL * max(sizes)
    listings = {}
    for save, size in zip(saves, sizes, strict=True):
        is_full = size >= full_size and len(save.candidate.files) >= len(largest.files)
        contents = inspector.readable(largest) if is_full else None
        if contents is None or not contents.is_checkpoint:
            contents = inspector.readable(save.candidate)
        if contents and contents.is_checkpoint:
            listings[save.candidate.text] = contents
    return listings


def _are_most(some_of: int, total: int) -> bool:
    return 2 * some_of > total


def _bytes_of(save: Save) -> int:
    """Return the size of its files, less the records, which grow with a run's log."""
    total = 0
    for path in save.candidate.files:
        if not path.endswith(".json"):
            with suppress(OSError):
                total += os.path.getsize(path)
    return total


def _absent_files(saves: Sequence[Save]) -> dict[str, list[str]]:
    """Return the kinds of file that each of `saves` lacks, among those that are named alike."""
    families: defaultdict[Hashable, list[Save]] = defaultdict(list)
    for save in saves:
        if save.name.place:
            families[save.family, save.items[0].is_folder].append(save)
    absent = defaultdict(list)
    for family in families.values():
        holders: defaultdict[str, set[int]] = defaultdict(set)
        files = [_needed_files(save) for save in family]
        for at, own in enumerate(files):
            for kind, file in own.items():
                # JSON that was cut short is of no more use than none.
                if not file.is_record or json_object(file.path):
                    holders[kind].add(at)
        for kind in sorted(holders):
            for at in _expected_at(holders[kind], len(family)) - holders[kind]:
                lack = f"a readable {kind}" if kind in files[at] else kind
                absent[family[at].candidate.text].append(lack)
    return absent


def _expected_at(holders: set[int], total: int) -> set[int]:
    """Return which of `total` checkpoints should have a kind of file that `holders` have.

    A run may gain or lose a kind for good, as when it goes on with fewer ranks. So it is expected
    only between holders, and in a first or last checkpoint whose neighbour has it.
    """
    first = min(holders)
    last = max(holders)
    expected: set[int] = set()
    if _are_most(len(holders), last - first + 1):
        expected.update(range(first, last + 1))
        # One holder makes no habit, unless there is no other checkpoint to go by.
        if len(holders) > 1 or total == 2:
            if first == 1:
                expected.add(0)
            if last == total - 2:
                expected.add(total - 1)
    return expected


def _needed_files(save: Save) -> dict[str, Item]:
    """Return the files that it needs, by their names with no step in them."""
    kinds = {}
    for item in save.items:
        if item.is_folder:
            prefix = f"{part_name(item)}/" if len(save.items) > 1 else ""
            for file in filter(_is_needed, item.files()):
                inside = os.path.relpath(file.path, item.path)
                inside = DEEPSPEED.sub("global_step", inside)
                if file.name.is_marked or save.candidate.step in file.name.numbers:
                    inside = os.path.join(os.path.dirname(inside), _kind_of_file(file))
                kinds[prefix + inside] = file
        elif _is_needed(item):
            kinds[_kind_of_file(item)] = item
    return kinds


def _kind_of_file(file: Item) -> str:
    extension = os.path.splitext(file.title)[1] if file.is_array_file or file.is_record else ""
    return part_name(file) + extension


def _is_needed(file: Item) -> bool:
    title = file.title
    is_listed = STEP_RECORD.fullmatch(title) or NEEDED.fullmatch(title) or INDEX.search(title)
    return file.is_array_file or bool(is_listed)
