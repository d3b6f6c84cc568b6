"""Makes the cases of `check` for arrays that are no curvature, and for arrays that are absent."""

from collections.abc import Iterator, Sequence
from functools import partial

from kfac_cli.commands.check.parameters import Parameter
from kfac_cli.commands.check.subjects import ArrayCase, MissingCase
from kfac_cli.measuring.jobs import run_each
from kfac_cli.measuring.meant import unmeant_values
from kfac_cli.model.arrays import is_square
from kfac_cli.model.layer import Entry, Role
from kfac_cli.model.snapshot import Problem, Snapshot
from kfac_cli.numerics.finite import BadValues
from kfac_cli.options.config import Config
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.opening import passed_over
from kfac_cli.sources.sample_counts import SampleCounts
from kfac_cli.sources.selection import Selection
from kfac_cli.text import natural


def array_cases(
    snapshots: Sequence[Snapshot],
    parameters: Sequence[Parameter],
    selection: Selection,
    config: Config,
    workers: Workers,
) -> tuple[list[ArrayCase], list[Remark]]:
    """Return the cases of the selected arrays that are no curvature.

    Those that were not read in measuring `parameters` are searched for NaN and Inf.
    """
    read = {
        (parameter.source, name): stats.bad
        for parameter in parameters
        for name, stats in parameter.measured.stats.items()
    }
    remarks: list[Remark] = []
    bad_values: dict[Entry, BadValues] = {}
    jobs: dict[Entry, Job[BadValues]] = {}
    for snapshot in snapshots:
        for problem in filter(selection.covers, snapshot.problems):
            remarks.append(_on_unreadable(problem, snapshot))
        for entry in filter(selection.covers, snapshot.others + snapshot.auxiliary):
            if entry.key in read:
                bad_values[entry] = read[entry.key]
            else:
                run = partial(unmeant_values, entry)
                jobs[entry] = Job(run, entry.array.label)
        # Beside an optimiser, the last line counts them: a model's weights need no excuse.
        if not snapshot.parameters:
            counts = SampleCounts(snapshot).arrays_in_use()
            names = [x.name for x in snapshot.others if x in jobs and x not in counts]
            why = "not factors, so only searched for NaN and Inf"
            remarks += passed_over(snapshot.source, names, why)
    searched, errors = run_each(jobs, workers, "Reading", reading=True)
    bad_values |= searched
    auxiliary = {entry for snapshot in snapshots for entry in snapshot.auxiliary}
    cases = [
        ArrayCase(
            source=entry.source,
            name=entry.name,
            settings=config.settings([entry.name], entry.model_name),
            dtype=entry.array.dtype,
            bad=bad_values[entry],
            is_setting=entry.role is Role.SETTING,
            quiet=entry in auxiliary and entry.key not in read,
            owner=entry.model_name,
        )
        for entry in sorted(bad_values, key=lambda entry: natural(entry.name))
    ]
    return cases, remarks + errors


def _on_unreadable(problem: Problem, snapshot: Snapshot) -> Message:
    """Return an error, or a warning for what holds no real floats and cannot be a factor."""
    has_other_shape = problem.shape is not None and not is_square(problem.shape)
    is_no_factor = problem.auxiliary or (has_other_shape and len(snapshot.subjects) > 1)
    if is_no_factor and not problem.floats:
        return Message("warning", f"not checked: {problem.message}")
    return Message("error", problem.message)


def missing_cases(
    snapshots: Sequence[Snapshot], selection: Selection, config: Config
) -> Iterator[MissingCase]:
    """Yield a case for each selected layer that lacks arrays which its fellows have."""
    for snapshot in snapshots:
        if not any(layer.entries for layer in snapshot.layers):
            continue
        # What could not be read is trouble of its own, and is not absent.
        unreadable = {problem.name for problem in snapshot.problems}
        for layer in snapshot.layers:
            absent = tuple(name for name in layer.absent if name not in unreadable)
            if absent and selection.covers(layer, *absent):
                yield MissingCase(
                    source=snapshot.source,
                    name=layer.name,
                    settings=config.settings([layer.name, *absent], layer.model_name),
                    layer=layer,
                    absent=absent,
                )
