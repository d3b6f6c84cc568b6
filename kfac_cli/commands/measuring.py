"""The eigenvalue work that `condition`, `spectrum` and `check` share."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kfac_cli.choices import DampingMode
from kfac_cli.commands.selection import Found, Pair, Selection
from kfac_cli.commands.skipped import left_out
from kfac_cli.core.spectra.damping import FORMULAS, Layer
from kfac_cli.core.spectra.measurements import Measurements, measure
from kfac_cli.core.spectra.preconditioning import asymmetry_message
from kfac_cli.errors import KfacError
from kfac_cli.model.result import Remark, Said, Skipped
from kfac_cli.model.snapshot import Entry, Snapshot
from kfac_cli.workers import Job, Workers

T = TypeVar("T")


def measuring(entry: Entry, damping: float, **options: Any) -> Job[Measurements]:
    run = partial(measure, entry.array, damping, **options)
    return Job(run, entry.array.label, max(entry.array.shape))


def run_each(
    jobs: dict[Entry, Job[T]], workers: Workers, label: str = "Analysing"
) -> tuple[dict[Entry, T], list[Remark]]:
    """The results of the jobs that gave one, and the errors of the others."""
    results, remarks, outcomes = {}, list[Remark](), workers.each(list(jobs.values()), label)
    for entry, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, KfacError):
            remarks += failed(entry, outcome.text)
        else:
            results[entry] = outcome
    return results, remarks


def failed(entry: Entry, message: str) -> list[Remark]:
    return [
        Said("error", message),
        Skipped(*entry.key, message.removeprefix(f"{entry.array.label}: ")),
    ]


def not_measured(
    snapshots: Sequence[Snapshot], selection: Selection, found: Found, layers: bool
) -> list[Remark]:
    """What `condition` and `spectrum` pass over."""
    used = (
        {f.entry for pair in found.layers for f in pair[1:]}
        if layers
        else {f.entry for f in found.factors}
    )
    alone = [
        Skipped(*f.entry.key, "it has no partner.") for f in found.factors if f.entry not in used
    ]
    wholes = {entry for s in snapshots for block in s.blocks for entry in block.covariances}
    return [*alone, *left_out(snapshots, selection, wholes, "it is not a factor.")]


class MeasuredLayer(NamedTuple):
    pair: Pair
    layer: Layer
    mode: DampingMode


def measure_layers(
    found: Found, damping: float | None, mode: DampingMode | None, workers: Workers, **options: Any
) -> tuple[list[MeasuredLayer], list[Remark]]:
    jobs = {
        f.entry: measuring(f.entry, own_damping(damping, mode or f.block.mode), **options)
        for pair in found.layers
        for f in (pair.a, pair.g)
    }
    measured, remarks = run_each(jobs, workers)
    for entry in [entry for entry, x in measured.items() if x.singular_values is not None]:
        asymmetry = measured.pop(entry).profile.asymmetry
        remarks += failed(entry, asymmetry_message(entry.array.label, asymmetry))
    for _, *sides in found.layers:
        if not all(f.entry in measured for f in sides):
            remarks += [Skipped(*f.entry.key, "its partner could not be measured.") for f in sides]
    return [
        MeasuredLayer(p, Layer(measured[p.a.entry], measured[p.g.entry]), mode or p.a.block.mode)
        for p in found.layers
        if p.a.entry in measured and p.g.entry in measured
    ], remarks


def own_damping(damping: float | None, mode: DampingMode) -> float:
    """The least that a layer's factor is sure to get, which bounds the accuracy it needs."""
    return damping if damping and mode is DampingMode.FACTOR else 0.0


def stated_modes(
    modes: Sequence[DampingMode], damping: float | None
) -> tuple[str | None, list[str]]:
    """The modes as a parameter, and as lines for the heading."""
    distinct = list(dict.fromkeys(modes))
    shown = () if damping is None else distinct
    lines = [f"damping mode {mode}: {FORMULAS[mode]}, L = {damping:g}" for mode in shown]
    return ", ".join(distinct) or None, lines
