"""`history`: when a run went bad, where, and why."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial

from kfac_cli.commands.gates import require_known_rules
from kfac_cli.commands.history.checkpoints import Candidate, candidates, step_of
from kfac_cli.commands.history.judge import judge
from kfac_cli.commands.history.mixing import mixed
from kfac_cli.commands.history.options import HistoryOptions
from kfac_cli.commands.history.reading import read_checkpoint
from kfac_cli.commands.history.report import report
from kfac_cli.commands.history.run import Run
from kfac_cli.errors import (
    InvalidParameterError,
    KfacError,
    NothingFoundError,
    SourceError,
    WorkerError,
)
from kfac_cli.options.config import Config
from kfac_cli.output.page import page_file
from kfac_cli.report.remarks import Message, Recognised, Remark, Skipped
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.opening import Names, Source, Sources, spread
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import some

APART = "Give one run's checkpoints, by a glob or in a folder of their own."


def history(
    sources: Sequence[Source], options: HistoryOptions, config: Config, runtime: Runtime
) -> Result:
    """The first bad and the last good of a run's checkpoints, and the likeliest cause."""
    config = config.under(options)
    options = config.fill(options)
    require_known_rules(config)
    selection = Selection(
        options.select, options.exclude, options.raw, config.settings().precision, config
    )
    workers = Workers(options.jobs, options.scheduler, runtime)
    names, html, layers = options.names, options.html, options.layers
    page = page_file(html, options.force, [*spread(sources), config.path, names])
    # Read once, and here: a worker need not see the file.
    given = Sources(names=names).reading.names
    run, remarks = _read(sources, selection, given, workers)
    if not any(track.listed for track in run.tracks.values()):
        globs = " ".join(
            option(key, glob) for key in ("select", "exclude") for glob in getattr(selection, key)
        )
        raise NothingFoundError(f"no layer in {run.checkpoints[0].source} matched {globs}.")
    judgement = judge(run)
    upheavals = {
        at for x in judgement.signs if x.rule in ("blow-up", "non-finite") for _, at in x.marks
    }
    if evidence := mixed(run, upheavals):
        raise SourceError(f"these checkpoints are of two runs: {evidence}. {APART}")
    result = report(
        run,
        judgement,
        remarks,
        config,
        layers,
        bool(options.strict),
        html is not None,
    )
    return page.save(result) if page else result


def _read(
    sources: Sequence[Source], selection: Selection, names: Names, workers: Workers
) -> tuple[Run, list[Remark]]:
    found, remarks = candidates(sources)
    failures, placed = list[tuple[Candidate, KfacError]](), list[Candidate]()
    for candidate in found:
        try:
            with Sources(selection.raw, selection.config) as opened:
                step = step_of(candidate, opened)
                if step is None and found[1:]:
                    why = (
                        "no step is in its name or in it"
                        if candidate.open(opened).layers
                        else "it holds no factors"
                    )
                    raise (SourceError if "step" in why else NothingFoundError)(
                        f"{candidate.text}: {why}."
                    )
            placed.append(candidate._replace(step=step or 0))
        except KfacError as error:
            failures.append((candidate, error))
    # Of two names for one checkpoint, such as last.pt, the one that most others share goes first.
    kin = Counter(candidate.family for candidate in placed)
    placed.sort(key=lambda x: (x.step, -kin[x.family]))
    tasks = [
        Job(partial(read_checkpoint, x, selection, names, os.getcwd()), x.text) for x in placed
    ]
    run, families, said = Run(), set[str](), set[object]()
    # A layer may be absent from some checkpoints, so a glob need match in only one.
    idle_globs = {*selection.select, *selection.config.override_globs}
    for candidate, outcome in zip(placed, workers.stream(tasks, "Reading"), strict=True):
        if isinstance(outcome, WorkerError | InvalidParameterError):
            raise outcome
        if isinstance(outcome, KfacError):
            failures.append((candidate, outcome))
        elif run.checkpoints and run.checkpoints[-1].step == candidate.step:
            first = run.checkpoints[-1].source
            if not run.repeats(outcome.reading):
                raise SourceError(
                    f"these checkpoints are of two runs: {first} and {candidate.text} differ, "
                    f"and both are at step {candidate.step}. {APART}"
                )
            remarks.append(Skipped(candidate.text, None, f"it is a copy of {first}."))
        else:
            run.add(candidate.text, candidate.step, outcome.reading)
            families.add(candidate.family)
            idle_globs &= outcome.idle_globs
            # What holds for every checkpoint is said of the first alone.
            for remark in outcome.remarks:
                key = (
                    remark.layout
                    if isinstance(remark, Recognised)
                    else (remark.name or os.path.basename(remark.source))
                    if isinstance(remark, Skipped)
                    else remark
                )
                remarks += [] if key in said else [remark]
                said.add(key)
    for candidate, failure in failures:
        remarks += _failed(candidate, failure, candidate.named or candidate.family in families)
    if not run.checkpoints:
        causes = (
            some((failure.text for _, failure in failures), 2)
            or "It holds no file that kfac reads."
        )
        where = some(source for source in sources if isinstance(source, str | os.PathLike))
        raise NothingFoundError(
            f"found no checkpoint with factors in {where or 'these sources'}. {causes}"
        )
    if idle := [option("select", glob) for glob in selection.select if glob in idle_globs]:
        raise NothingFoundError(f"no array in any checkpoint matched {' '.join(idle)}.")
    idle = [glob for glob in selection.config.override_globs if glob in idle_globs]
    return run, remarks + selection.config.warn_of_overrides(idle)


def _failed(candidate: Candidate, error: KfacError, expected: bool) -> list[Remark]:
    """Something that is no checkpoint is passed over, unless its name says that it should be."""
    reason = error.text.removeprefix(f"{candidate.text}: ")
    if isinstance(error, NothingFoundError):
        if not expected:
            return [Skipped(candidate.text, None, reason)]
        reason += " It may be half written."
    elif not (expected or candidate.looks_like_one):
        return [Skipped(candidate.text, None, reason)]
    text = reason if reason.startswith(candidate.text) else f"{candidate.text}: {reason}"
    return [Message("error", text), Skipped(candidate.text, None, reason)]
