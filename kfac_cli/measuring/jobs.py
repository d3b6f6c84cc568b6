"""The eigenvalue work that `condition`, `spectrum` and `check` share."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.errors import KfacError
from kfac_cli.measuring.curvature import (
    FORMULA,
    FORMULAS,
    corrected_layers,
    on_relative,
    other_curvature,
)
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.spectra.damping import KroneckerProduct
from kfac_cli.numerics.spectra.measure import measure, measure_diagonal
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.narrow import NARROW, TOGETHER, measure_narrow
from kfac_cli.options.damping import worded
from kfac_cli.refusals import describe_asymmetry
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.factors import Found, require_factors
from kfac_cli.sources.selection import Selection
from kfac_cli.sources.skipped import left_out
from kfac_cli.spelling import option

T = TypeVar("T")
# The mean entries of an array from which reading several at once on threads pays.
LARGE = 2**17


def measuring(entry: Entry, damping: Damping, **options: Any) -> Job[Measurements]:
    run = partial(measure, entry.array, damping, **options)
    return Job(run, entry.array.label, max(entry.array.shape) * (entry.array.ndim > 1))


def run_each(
    jobs: dict[Entry, Job[T]], workers: Workers, label: str = "Analysing", reading: bool = False
) -> tuple[dict[Entry, T], list[Remark]]:
    """The results of the jobs that gave one, and the errors of the others.

    With `reading`, the jobs take little more than the time to read their arrays.
    """
    reading = reading and all(x.array.concurrent for x in jobs)
    threaded = reading and len(jobs) > 1 and sum(x.array.size for x in jobs) > LARGE * len(jobs)
    outcomes = (workers.stream if threaded else workers.each)(list(jobs.values()), label)
    results, remarks = {}, list[Remark]()
    for entry, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, KfacError):
            remarks += failed(entry, outcome.text)
        else:
            results[entry] = outcome
    return results, remarks


def narrow_ones(
    precisions: Mapping[Entry, str | None], workers: Workers
) -> dict[Entry, Measurements]:
    """The measurements of as many of these as can be taken in bulk."""
    widths, found = defaultdict[int, list[Entry]](list), dict[Entry, Measurements]()
    for entry in precisions:
        if len(shape := entry.array.shape) == 2 and shape[0] == shape[1] <= NARROW:
            widths[shape[0]].append(entry)
    many = (entries for entries in widths.values() if len(entries) >= TOGETHER)
    batches = [x[i : i + TOGETHER] for x in many for i in range(0, len(x), TOGETHER)]
    for batch in workers.track(batches, len(batches), "Analysing"):
        # One that cannot be read is then met again, and reported, on its own.
        with suppress(KfacError):
            each = measure_narrow([x.array for x in batch], [precisions[x] for x in batch])
            found |= {entry: x for entry, x in zip(batch, each, strict=True) if x}
    return found


def failed(entry: Entry, message: str) -> list[Remark]:
    return [
        Message("error", message),
        Skipped(*entry.key, message.removeprefix(f"{entry.array.label}: ")),
    ]


def not_measured(
    snapshots: Sequence[Snapshot], selection: Selection, found: Found, used: Collection[Entry]
) -> list[Remark]:
    """What `condition` and `spectrum` pass over."""

    def why(entry: Entry) -> str:
        return (
            "it is derived from a factor, and `kfac check` judges it."
            if entry in derived
            else "it is not a factor."
        )

    derived = {entry for s in snapshots for block in s.layers for entry in block.derived}
    alone = [
        Skipped(
            *f.entry.key,
            "its layer's corrected eigenvalues stand for it."
            if f.layer.corrected in used
            else "it has no partner.",
        )
        for f in found.factors
        if f.entry not in used
    ]
    wholes = {entry for s in snapshots for block in s.layers for entry in block.covariances}
    return [*alone, *left_out(snapshots, selection, wholes | {x.whole for x in used}, why)]


class Subjects(NamedTuple):
    """What `condition` and `spectrum` give a row for: `singles`, or else layers of either kind."""

    found: Found
    singles: dict[Entry, tuple[str, str | None]]  # the name and the layer of each
    corrected: bool  # are the singles layers, which go by their corrected eigenvalues?
    remarks: list[Remark]
    unpaired: list[Entry]  # factors of a layer that have no row, because they have no partner

    def jobs(
        self, damping: Damping, precision: str | None, complete: bool = False
    ) -> dict[Entry, Job[Measurements]]:
        if self.corrected:
            return {
                e: Job(partial(measure_diagonal, e.array, precision, complete), e.array.label)
                for e in self.singles
            }
        return {
            e: measuring(e, damping, precision=precision, complete=complete) for e in self.singles
        }


def subjects(
    snapshots: Sequence[Snapshot],
    selection: Selection,
    layers: bool,
    curvature: Curvature | None,
    mode: DampingMode | None,
    damping: Damping | None,
) -> Subjects:
    found = require_factors(snapshots, selection, layers)
    remarks = found.remarks + on_relative(snapshots, damping)
    if layers:
        found, chosen, said = corrected_layers(found, curvature, mode, damping)
        singles = {entry: (block.name, block.model_name) for entry, block in chosen.items()}
    else:
        singles = {f.entry: (f.entry.name, f.layer.model_name) for f in found.factors}
        found = found._replace(layers=[])
        blocks = [] if curvature else [factor.layer for factor in found.factors]
        said = other_curvature(blocks, option("layers", True))
    used = {*singles, *(entry for pair in found.layers for entry in (pair.a, pair.g))}
    remarks += said + not_measured(snapshots, selection, found, used)
    unpaired = [
        entry
        for entry, block, _ in found.factors
        if block.is_layer and entry not in used and block.corrected not in used
    ]
    return Subjects(found, singles, layers, remarks, unpaired)


class MeasuredLayer(NamedTuple):
    pair: Layer
    layer: KroneckerProduct
    mode: DampingMode


def measure_layers(
    found: Found,
    damping: Damping | None,
    mode: DampingMode | None,
    workers: Workers,
    **options: Any,
) -> tuple[list[MeasuredLayer], list[Remark]]:
    jobs = {
        entry: measuring(entry, own_damping(damping, mode or pair.mode), **options)
        for pair in found.layers
        for entry in (pair.a, pair.g)
    }
    measured, remarks = run_each(jobs, workers)
    for entry in [entry for entry, x in measured.items() if x.singular_values is not None]:
        asymmetry = measured.pop(entry).profile.asymmetry
        remarks += failed(entry, describe_asymmetry(entry.array.label, asymmetry))
    for pair in found.layers:
        if pair.a not in measured or pair.g not in measured:
            why = "its partner could not be measured."
            remarks += [Skipped(*entry.key, why) for entry in (pair.a, pair.g)]
    return [
        MeasuredLayer(p, KroneckerProduct(measured[p.a], measured[p.g]), mode or p.mode)
        for p in found.layers
        if p.a in measured and p.g in measured
    ], remarks


def own_damping(damping: Damping | None, mode: DampingMode) -> Damping:
    """The least that a layer's factor is sure to get, which bounds the accuracy it needs."""
    return damping if damping and mode is DampingMode.FACTOR else NO_DAMPING


def stated_modes(
    modes: Sequence[DampingMode], damping: Damping | None
) -> tuple[str | None, list[str]]:
    """The modes as a parameter, and as lines for the heading."""
    distinct = list(dict.fromkeys(modes))
    shown = () if damping is None else distinct
    lines = [
        f"damping mode {mode}: {FORMULAS[mode]}, L = {worded(damping or NO_DAMPING)}"
        for mode in shown
    ]
    return ", ".join(distinct) or None, lines


def layer_heading(
    todo: Subjects, damping: Damping | None, mode: DampingMode | None
) -> tuple[dict[str, Any], list[str]]:
    """What a report on layers took for their eigenvalues: as parameters, and in words."""
    modes, lines = stated_modes([mode or x.mode for x in todo.found.layers], damping)
    kinds = [Curvature.KFAC] * bool(todo.found.layers) + [Curvature.EKFAC] * bool(todo.singles)
    if todo.singles:
        lines.append(f"curvature ekfac: {FORMULA}, L = {worded(damping or NO_DAMPING)}")
    return {"damping_mode": modes, "curvature": ", ".join(kinds) or None}, lines
