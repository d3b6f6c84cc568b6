"""`inspect`: what every array is, in one pass and with no eigenvalues."""

from collections.abc import Sequence
from functools import partial

from kfac_cli.commands.measure.options import InspectOptions
from kfac_cli.measuring.jobs import run_each
from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.survey import Survey, survey
from kfac_cli.options.config_file import load_config
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.opening import Source, Sources, passed_over
from kfac_cli.sources.selection import Item, Selection, names_of
from kfac_cli.sources.skipped import left_out
from kfac_cli.text import natural

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("shape", "shape"),
    Column("dtype", "type"),
    Column("trace", "trace"),
    Column("frobenius", "norm"),
    Column("min", "min"),
    Column("max", "max"),
    Column("non_finite", "not finite"),
    Column("zero_rows", "zero rows"),
    Column("asymmetry", "asymmetry"),
)


def inspect(sources: Sequence[Source], options: InspectOptions, runtime: Runtime) -> Result:
    """Return a row with the shape, type and norms of every selected array."""
    selection = Selection(options.select, options.exclude)
    config = load_config(options.config)
    with Sources(options.raw, config) as opened:
        snapshots, remarks = opened.many(sources)
        remarks += warn_of_unapplied(config, options, runtime)
        entries: list[Entry] = []
        unreadable: list[Item] = []
        for snapshot in snapshots:
            remarks += _on_unread(snapshot, selection)
            arrays = [*snapshot.arrays, *snapshot.auxiliary]
            entries += sorted(arrays, key=lambda entry: natural(entry.name))
            unreadable += snapshot.problems
        selection.require_matches(map(names_of, [*unreadable, *entries]), snapshots)
        remarks += left_out(snapshots, selection, set(entries), "")
        jobs = {
            entry: Job(partial(survey, entry.array), entry.array.label)
            for entry in entries
            if selection.covers(entry)
        }
        if not jobs and not troubled(remarks):
            raise selection.nothing_matched(snapshots, "array of numbers")
        surveys, errors = run_each(jobs, Workers(runtime=runtime), "Reading", reading=True)
    rows = [_row(entry, stats) for entry, stats in surveys.items()]
    heading = ["norm = ||M||_F, asymmetry = ||M - M^T||_F / ||M||_F"]
    result = Result("inspect", COLUMNS, {"raw": options.raw}, rows, remarks + errors, heading)
    return result.delivered()


def _on_unread(snapshot: Snapshot, selection: Selection) -> list[Remark]:
    """Return a note on what is selected and is not numbers, and an error for what is unreadable."""
    texts = [text.name for text in snapshot.texts if selection.covers(text)]
    remarks = passed_over(snapshot.source, texts, "not numbers")
    for problem in snapshot.problems:
        if selection.covers(problem):
            remarks.append(Message("error", problem.message))
    return remarks


def _row(entry: Entry, stats: Survey) -> Row:
    """Return the row of one array. A cell is None where the array's shape has no such thing."""
    square = is_square(stats.shape)
    return {
        "source": entry.source,
        "name": entry.name,
        "shape": stats.shape,
        "dtype": stats.dtype,
        "trace": stats.trace if square and len(stats.shape) == 2 else None,
        "frobenius": stats.frobenius,
        "min": stats.min,
        "max": stats.max,
        "non_finite": stats.bad.total,
        "zero_rows": stats.zero_rows,
        "asymmetry": stats.asymmetry if square else None,
    }
