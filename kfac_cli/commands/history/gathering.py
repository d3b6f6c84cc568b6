"""Reads the checkpoints in the order of their steps, and makes a Run of them."""

import os
import re
from collections.abc import Hashable, Sequence
from functools import partial

from kfac_cli.commands.history.finding.contents import Inspector
from kfac_cli.commands.history.finding.grouping import Save
from kfac_cli.commands.history.finding.plan import plan_reading
from kfac_cli.commands.history.finding.steps import Failure, Placed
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
from kfac_cli.sources.opening import Source
from kfac_cli.sources.selection import Selection
from kfac_cli.text import count, natural, some

CAUSES_SHOWN = 2
# The homes of checkpoints that a run keeps apart from its others, and that lie among them.
KEPT_APART = re.compile(
    r"best|last|final|backup|keep|milestone|permanent|archive|export|te?mp", re.I
)


def gather(
    sources: Sequence[Source], request: Request, workers: Workers
) -> tuple[Run, list[Remark]]:
    """Return the run that `sources` hold, and what is to be said of its files."""
    plan = plan_reading(sources, Inspector(request.raw, request.config))
    candidates = [save.candidate for save, _ in plan.placed]
    jobs = [Job(partial(read_checkpoint, x, request), x.text) for x in candidates]
    gathered = _Gathered(request)
    failures = list(plan.failures)
    for placed, outcome in zip(plan.placed, workers.stream(jobs, "Reading"), strict=True):
        if isinstance(outcome, WorkerError | InvalidParameterError):
            raise outcome
        if isinstance(outcome, KfacError):
            failures.append(Failure(placed.save, outcome))
        else:
            gathered.add(placed, outcome)
    if not gathered.run.checkpoints:
        raise _no_checkpoint(sources, failures)
    gathered.require_matches()
    remarks = [*plan.remarks, *gathered.remarks]
    for failure in failures:
        remarks += _on_failure(failure, gathered.families)
    idle = [glob for glob in request.config.override_globs if glob in gathered.idle_globs]
    return gathered.run, remarks + request.config.warn_of_overrides(idle)


class _Gathered:
    """The run so far, and what its checkpoints have in common."""

    def __init__(self, request: Request) -> None:
        self.selection = request.selection
        self.run = Run()
        self.last: Placed | None = None
        self.homes: set[str] = set()
        self.families: set[Hashable] = set()
        self.remarks: list[Remark] = []
        self.topics: set[Hashable] = set()
        # A layer may be absent from some checkpoints, so a glob need match in only one.
        self.idle_globs = {*request.selection.select, *request.config.override_globs}

    def add(self, placed: Placed, outcome: Outcome) -> None:
        """Append a checkpoint to the run, unless it is a copy of the last."""
        save = placed.save
        if self.last and self.last.position == placed.position:
            self._pass_over_copy(save, self.last.save, outcome)
            return
        if self.last and save.home in self.homes and _are_siblings(save, self.last.save):
            raise _overlap(save, self.last.save)
        self.run.add(save.candidate, outcome.stats)
        self.last = placed
        self.homes.add(save.home)
        self.families.add((save.home, save.family))
        self.idle_globs &= outcome.idle_globs
        # What holds for every checkpoint is said of the first alone.
        for remark in outcome.remarks:
            if _topic(remark) not in self.topics:
                self.topics.add(_topic(remark))
                self.remarks.append(remark)

    def _pass_over_copy(self, save: Save, original: Save, outcome: Outcome) -> None:
        """Skip a second save of one step. Raise SourceError unless it is a copy of the first."""
        text = save.candidate.text
        first = original.candidate
        if self.run.repeats(outcome.stats):
            self.remarks.append(Skipped(text, None, f"it is a copy of {first.text}."))
        elif _are_siblings(save, original):
            raise _overlap(save, original)
        else:
            raise two_runs(f"{first.text} and {text} differ, and both are at step {first.step}")

    def require_matches(self) -> None:
        """Raise NothingFoundError if a glob matched in no checkpoint, or no layer is left."""
        if idle := [glob for glob in self.selection.select if glob in self.idle_globs]:
            globs = Selection(idle).as_options
            raise NothingFoundError(f"no array in any checkpoint matched {globs}.")
        if not self.run.tracks:
            source = self.run.checkpoints[0].source
            raise NothingFoundError(f"no layer in {source} matched {self.selection.as_options}.")


def _are_siblings(one: Save, other: Save) -> bool:
    """Return whether they lie in two folders, each of which would hold a run of its own."""
    homes = [os.path.abspath(save.home) for save in (one, other)]
    shared = os.path.commonpath(homes)
    if shared in homes:
        return False
    return not any(KEPT_APART.search(os.path.relpath(home, shared)) for home in homes)


def _overlap(one: Save, other: Save) -> SourceError:
    first, second = sorted((one.home, other.home), key=natural)
    return two_runs(f"the steps in {first} and in {second} overlap")


def _topic(remark: Remark) -> Hashable:
    """Return what `remark` is about, whichever checkpoint it was made of."""
    if isinstance(remark, Recognised):
        return remark.layout
    if isinstance(remark, Skipped):
        return remark.name or os.path.basename(remark.source)
    return remark


def _no_checkpoint(sources: Sequence[Source], failures: Sequence[Failure]) -> NothingFoundError:
    where = some(x for x in sources if isinstance(x, str | os.PathLike)) or "these sources"
    # A file that is named like a checkpoint says more of the cause than a log does.
    ranked = sorted(failures, key=lambda failure: not _looks_like_one(failure.save))
    causes = [failure.error.text for failure in ranked[:CAUSES_SHOWN]]
    if len(failures) > CAUSES_SHOWN:
        others = count(
            len(failures) - CAUSES_SHOWN, "other file or folder", "other files or folders"
        )
        causes.append(f"No checkpoint could be read from {others} either.")
    why = " ".join(causes) or "It holds no file that kfac reads."
    return NothingFoundError(f"found no checkpoint in {where}. {why}")


def _looks_like_one(save: Save) -> bool:
    """Return whether its extension, or for a folder its name or its files, are a checkpoint's."""
    for item in save.items:
        if item.is_array_file or (item.is_folder and (item.name.is_marked or item.is_signed)):
            return True
    return False


def _on_failure(failure: Failure, families: set[Hashable]) -> list[Remark]:
    """Pass over what is no checkpoint. It is an error if its name says that it should be one."""
    save, error = failure
    source = save.candidate.text
    is_one_of_many = bool(save.name.place) and (save.home, save.family) in families
    reason = error.text.removeprefix(f"{source}: ")
    is_empty = isinstance(error, NothingFoundError)
    # Whatever lacks a file has been reported for that.
    if is_empty and save.candidate.lacks:
        return [Skipped(source, None, reason)]
    if not (save.is_demanded or is_one_of_many) and (is_empty or not _looks_like_one(save)):
        return [Skipped(source, None, reason)]
    if is_empty:
        reason += " It may be half written."
    text = reason if reason.startswith(source) else f"{source}: {reason}"
    return [Message("error", text), Skipped(source, None, reason)]
