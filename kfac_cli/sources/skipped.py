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
    """Whatever is selected and not among the `judged`. Floats that cannot be read are errors."""
    for s in snapshots:
        yield from (Skipped(x.path, None, x.reason) for x in s.strays if selection.covers(x))
        for problem in filter(selection.covers, s.problems):
            name = None if problem.file else problem.name
            yield Skipped(problem.file or s.source, name, problem.reason)
            if problem.floats:
                yield Message("error", problem.message)
        for text in filter(selection.covers, s.texts):
            yield Skipped(s.source, text.name, text.content.reason)
        for entry in (*s.arrays, *s.auxiliary):
            if entry not in judged and selection.covers(entry):
                yield Skipped(*entry.key, why if isinstance(why, str) else why(entry))
