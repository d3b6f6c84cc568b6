"""Reads the checkpoints in the order of their steps, and makes a Run of them."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from kfac_cli.commands.history.checkpoints import Candidate, candidates, step_of
from kfac_cli.commands.history.mixing import two_runs
from kfac_cli.commands.history.reading import Outcome, Request, read_checkpoint
from kfac_cli.commands.history.run import Run
from kfac_cli.errors import (
    InvalidParameterError,
    KfacError,
    NothingFoundError,
    SourceError,
    WorkerError,
)
from kfac_cli.report.remarks import Message, Recognised, Remark, Skipped
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.opening import Source, Sources
from kfac_cli.sources.selection import Selection
from kfac_cli.text import some


class Failure(NamedTuple):
    """Something that might have been a checkpoint, and why it gave none."""

    candidate: Candidate
    error: KfacError


def gather(
    sources: Sequence[Source], request: Request, workers: Workers
) -> tuple[Run, list[Remark]]:
    """Return the run that `sources` hold, and what is to be said of its files."""
    found, remarks = candidates(sources)
    placed, failures = _in_order(found, request)
    jobs = [Job(partial(read_checkpoint, x, request), x.text) for x in placed]
    gathered = _Gathered(request)
    for candidate, outcome in zip(placed, workers.stream(jobs, "Reading"), strict=True):
        if isinstance(outcome, WorkerError | InvalidParameterError):
            raise outcome
        if isinstance(outcome, KfacError):
            failures.append(Failure(candidate, outcome))
        else:
            gathered.add(candidate, outcome)
    if not gathered.run.checkpoints:
        raise _no_checkpoint(sources, failures)
    gathered.require_matches()
    remarks += gathered.remarks
    for failure in failures:
        remarks += _on_failure(failure, gathered.families)
    idle = [glob for glob in request.config.override_globs if glob in gathered.idle_globs]
    return gathered.run, remarks + request.config.warn_of_overrides(idle)


def _in_order(
    found: Sequence[Candidate], request: Request
) -> tuple[list[Candidate], list[Failure]]:
    """Return the candidates that have a step, in that order, and the failures of the others."""
    placed = []
    failures = []
    for candidate in found:
        try:
            with Sources(request.raw, request.config) as opened:
                step = step_of(candidate, opened)
                if step is None and len(found) > 1:
                    if not candidate.open(opened).layers:
                        raise NothingFoundError(f"{candidate.text}: it holds no factors.")
                    raise SourceError(f"{candidate.text}: no step is in its name or in it.")
            placed.append(candidate._replace(step=step or 0))
        except KfacError as error:
            failures.append(Failure(candidate, error))
    # Of two names for one checkpoint, such as last.pt, the one that most others share goes first.
    kin = Counter(candidate.family for candidate in placed)
    placed.sort(key=lambda candidate: (candidate.step, -kin[candidate.family]))
    return placed, failures


class _Gathered:
    """The run so far, and what its checkpoints have in common."""

    def __init__(self, request: Request) -> None:
        self.selection = request.selection
        self.run = Run()
        self.families: set[str] = set()
        self.remarks: list[Remark] = []
        self.topics: set[Hashable] = set()
        # A layer may be absent from some checkpoints, so a glob need match in only one.
        self.idle_globs = {*request.selection.select, *request.config.override_globs}

    def add(self, candidate: Candidate, outcome: Outcome) -> None:
        """Append a checkpoint to the run, unless it is a copy of the last."""
        last = self.run.checkpoints[-1] if self.run.checkpoints else None
        if last and last.step == candidate.step:
            if not self.run.repeats(outcome.stats):
                raise two_runs(
                    f"{last.source} and {candidate.text} differ, and both are at step {last.step}"
                )
            self.remarks.append(Skipped(candidate.text, None, f"it is a copy of {last.source}."))
            return
        self.run.add(candidate, outcome.stats)
        self.families.add(candidate.family)
        self.idle_globs &= outcome.idle_globs
        # What holds for every checkpoint is said of the first alone.
        for remark in outcome.remarks:
            if _topic(remark) not in self.topics:
                self.topics.add(_topic(remark))
                self.remarks.append(remark)

    def require_matches(self) -> None:
        """Raise NothingFoundError if a glob matched in no checkpoint, or no layer is left."""
        if idle := [glob for glob in self.selection.select if glob in self.idle_globs]:
            globs = Selection(idle).as_options
            raise NothingFoundError(f"no array in any checkpoint matched {globs}.")
        if not any(track.has_row for track in self.run.tracks):
            source = self.run.checkpoints[0].source
            raise NothingFoundError(f"no layer in {source} matched {self.selection.as_options}.")


def _topic(remark: Remark) -> Hashable:
    """Return what `remark` is about, whichever checkpoint it was made of."""
    if isinstance(remark, Recognised):
        return remark.layout
    if isinstance(remark, Skipped):
        return remark.name or os.path.basename(remark.source)
    return remark


def _no_checkpoint(sources: Sequence[Source], failures: Sequence[Failure]) -> NothingFoundError:
    where = some(x for x in sources if isinstance(x, str | os.PathLike)) or "these sources"
    causes = [failure.error.text for failure in failures[:2]]
    if len(failures) > 2:
        causes.append(f"Nor did {len(failures) - 2} more give one.")
    why = " ".join(causes) or "It holds no file that kfac reads."
    return NothingFoundError(f"found no checkpoint with factors in {where}. {why}")


def _on_failure(failure: Failure, families: set[str]) -> list[Remark]:
    """Pass over what is no checkpoint. It is an error if its name says that it should be one."""
    candidate, error = failure
    is_expected = candidate.named or candidate.family in families
    reason = error.text.removeprefix(f"{candidate.text}: ")
    is_empty = isinstance(error, NothingFoundError)
    if not is_expected and (is_empty or not candidate.looks_like_one):
        return [Skipped(candidate.text, None, reason)]
    if is_empty:
        reason += " It may be half written."
    text = reason if reason.startswith(candidate.text) else f"{candidate.text}: {reason}"
    return [Message("error", text), Skipped(candidate.text, None, reason)]
