"""`history`: when a run went bad, where, and why."""

import os
from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.commands.check.judge import RULES as CHECK_RULES
from kfac_cli.commands.history.chart import history_chart
from kfac_cli.commands.history.gathering import gather
from kfac_cli.commands.history.judge import RULES, in_order, judge
from kfac_cli.commands.history.losses import later_log
from kfac_cli.commands.history.mixing import require_one_run
from kfac_cli.commands.history.options import HistoryOptions
from kfac_cli.commands.history.promise import last_good
from kfac_cli.commands.history.reading import Request
from kfac_cli.commands.history.report import report, without_ignored
from kfac_cli.options.config import Config
from kfac_cli.output.page import page_file
from kfac_cli.report.result import Result
from kfac_cli.rules.explained import explanations
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import Source, Sources, spread
from kfac_cli.sources.selection import Selection


def history(
    sources: Sequence[Source], options: HistoryOptions, config: Config, runtime: Runtime
) -> Result:
    """Return the first bad and the last good of a run's checkpoints, and the likeliest cause."""
    config = config.under(options)
    options = config.fill(options)
    page = page_file(options.html, options.force, [*spread(sources), config.path, options.names])
    # The names are read once, and here: a worker need not see their file.
    names = Sources(names=options.names).reading.names
    selection = Selection(options.select, options.exclude)
    request = Request(selection, config, options.raw, names, os.getcwd())
    workers = Workers(options.jobs, options.scheduler, runtime)
    run, remarks = gather(sources, request, workers)
    run.later_records = later_log(sources, run)
    case = judge(run)
    require_one_run(case)
    signs = without_ignored(case.signs, config)
    good, faults = last_good(run, signs, request, workers._replace(scheduler=None))
    # The faults of a checkpoint that was passed over come from the rules of `check`.
    explained = explanations(CHECK_RULES, {fault.rule for fault in faults})
    explained |= explanations(RULES, {sign.rule for sign in signs})
    signs = in_order([*signs, *faults])
    result = report(case, signs, good, remarks, options, config)
    result = replace(result, chart=history_chart(case, signs), explanations=explained)
    if page:
        result = page.save(result)
    return result
