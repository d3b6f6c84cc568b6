"""Runs work on many arrays, and keeps one bad array from hiding the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from kfac_cli.choices import DampingMode
from kfac_cli.errors import KfacError
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry
from kfac_cli.numerics.spectra.measure import measure
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.narrow import NARROW, TOGETHER, measure_narrow
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.runtime.workers import Job, Workers

T = TypeVar("T")
# The mean entries of an array from which reading several at once on threads pays.
LARGE = 2**17


def measuring(entry: Entry, damping: Damping, **options: Any) -> Job[Measurements]:
    """Return the job that measures a matrix [m, n], or a diagonal [n], which will get `damping`.

    `options` are the keywords of `measure`.
    """
    array = entry.array
    width = max(array.shape) if array.ndim > 1 else 0
    return Job(partial(measure, array, damping, **options), array.label, width)


def own_damping(damping: Damping | None, mode: DampingMode) -> Damping:
    """Return the least damping that a layer's factor is sure to get, which bounds its accuracy.

    Under `pi` its share depends on the other factor, and under `exact` it gets none.
    """
    if damping and mode is DampingMode.FACTOR:
        return damping
    return NO_DAMPING


def run_each(
    jobs: dict[Entry, Job[T]], workers: Workers, label: str = "Analysing", reading: bool = False
) -> tuple[dict[Entry, T], list[Remark]]:
    """Return the results of the jobs that gave one, in their order, and the errors of the others.

    `label` names the progress bar. `reading` says that the jobs take little more than the time
    to read their arrays.
    """
    run = workers.stream if reading and _repays_threads(jobs) else workers.each
    outcomes = run(list(jobs.values()), label)
    results: dict[Entry, T] = {}
    remarks: list[Remark] = []
    for entry, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, KfacError):
            remarks += failed(entry, outcome.text)
        else:
            results[entry] = outcome
    return results, remarks


def _repays_threads(entries: Collection[Entry]) -> bool:
    """Return whether these arrays can be read at the same time, and are large enough to gain."""
    if len(entries) < 2 or not all(entry.array.concurrent for entry in entries):
        return False
    return sum(entry.array.size for entry in entries) > LARGE * len(entries)


def failed(entry: Entry, message: str) -> list[Remark]:
    """Return the error `message` about `entry`, and the record that `entry` was skipped."""
    reason = message.removeprefix(f"{entry.array.label}: ")
    return [Message("error", message), Skipped(*entry.key, reason)]


def narrow_ones(
    precisions: Mapping[Entry, str | None], workers: Workers
) -> dict[Entry, Measurements]:
    """Return the measurements of those entries that are narrow and plain enough to take in bulk.

    `precisions` has the type whose rounding each carries, or None for its stored type. The caller
    measures the others one by one.
    """
    batches = _narrow_batches(precisions)
    measurements = {}
    for batch in workers.track(batches, len(batches), "Analysing"):
        arrays = [entry.array for entry in batch]
        try:
            outcomes = measure_narrow(arrays, [precisions[entry] for entry in batch])
        except KfacError:
            # The one that cannot be read is met again, and reported, on its own.
            continue
        for entry, measured in zip(batch, outcomes, strict=True):
            if measured is not None:
                measurements[entry] = measured
    return measurements


def _narrow_batches(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Return the narrow square matrices in batches of one width, if a width fills a batch."""
    by_width: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        shape = entry.array.shape
        if len(shape) == 2 and shape[0] == shape[1] <= NARROW:
            by_width[shape[0]].append(entry)
    batches = []
    for alike in by_width.values():
        if len(alike) >= TOGETHER:
            batches += [alike[i : i + TOGETHER] for i in range(0, len(alike), TOGETHER)]
    return batches
