"""Accounts for all that a command found and did not judge."""

from collections.abc import Callable, Container, Iterator, Sequence

from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.sources.selection import Selection


def left_out(
    snapshots: Sequence[Snapshot],
    selection: Selection,
    judged: Container[Entry],
    why: Callable[[Entry], str] | str,
) -> Iterator[Remark]:
    """Yield a `Skipped` for each file or array that is selected and is not among the `judged`.

    `why` is the reason for an array that can be read. Floats that cannot be read are also an error.
    """
    for snapshot in snapshots:
        yield from _unreadable(snapshot, selection)
        for entry in (*snapshot.arrays, *snapshot.auxiliary):
            if entry not in judged and selection.covers(entry):
                reason = why if isinstance(why, str) else why(entry)
                yield Skipped(entry.source, entry.name, reason)


def _unreadable(snapshot: Snapshot, selection: Selection) -> Iterator[Remark]:
    """Yield the remarks on what is selected and cannot be read as numbers."""
    for stray in filter(selection.covers, snapshot.strays):
        yield Skipped(stray.path, None, stray.reason)
    for problem in filter(selection.covers, snapshot.problems):
        if problem.file:
            yield Skipped(problem.file, None, problem.reason)
        else:
            yield Skipped(snapshot.source, problem.name, problem.reason)
        if problem.floats:
            yield Message("error", problem.message)
    for text in filter(selection.covers, snapshot.texts):
        yield Skipped(snapshot.source, text.name, text.content.reason)
