"""Runs `compare`: opens two sources, pairs their arrays, and has each pair judged."""

from collections.abc import Iterable

from kfac_cli.commands.compare.judge import Judge, Outcome
from kfac_cli.commands.compare.options import CompareOptions
from kfac_cli.commands.compare.report import build_report
from kfac_cli.commands.compare.survey import survey
from kfac_cli.errors import KfacError
from kfac_cli.model.layer import Entry
from kfac_cli.options.config_file import load_config
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import Source, Sources
from kfac_cli.sources.pairing import Match, match_names
from kfac_cli.sources.renames import Renames
from kfac_cli.sources.selection import Selection


def compare(actual: Source, expected: Source, options: CompareOptions, runtime: Runtime) -> Result:
    """Return a row for each selected name: whether its two arrays agree and, if not, why."""
    workers = Workers(options.jobs, runtime=runtime)
    renames = Renames.parse(options.rename)
    selection = Selection(options.select, options.exclude)
    outcomes: list[Outcome] = []
    config = load_config(options.config)
    with Sources(options.raw, config) as opened:
        snapshots = opened.one(actual, "actual"), opened.one(expected, "expected")
        matches, remarks = match_names(*snapshots, selection, renames)
        remarks += warn_of_unapplied(config, options, runtime)
        judge = Judge(*snapshots, options, workers)
        for match in _with_progress(matches, workers):
            try:
                outcomes.append(judge.outcome(match))
            except KfacError as error:
                remarks += _not_compared(match, error)
        surveyed = survey(*snapshots, outcomes, judge.contexts)
    return build_report(*snapshots, matches, surveyed, remarks, options)


def _with_progress(matches: list[Match], workers: Workers) -> Iterable[Match]:
    """Count the pairs on a progress bar. A single pair leaves the bar to its own blocks."""
    if len(matches) == 1:
        return matches
    return workers.track(matches, len(matches), "Comparing")


def _not_compared(match: Match, error: KfacError) -> list[Remark]:
    """Return the error that stopped a pair, and each of its arrays as skipped."""
    remarks: list[Remark] = [Message("error", error.text)]
    for side in match.subjects:
        if isinstance(side, Entry):
            remarks.append(Skipped(side.source, side.name, error.text))
    return remarks
