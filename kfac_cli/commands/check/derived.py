"""Holds each derived array against its factor, and makes the cases of `check` for them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.caveats import WHY_PARTIAL, WHY_SKIPPED
from kfac_cli.commands.check.settings import derived_settings, recorded_damping
from kfac_cli.commands.check.subjects import Case, DerivedCase, FactorCase
from kfac_cli.measuring.jobs import run_each
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.numerics.derived.examine import (
    ROOT_COPIES,
    AxisArrays,
    Recipe,
    examine_axis,
    examine_corrected,
)
from kfac_cli.numerics.derived.missed import FLAWS_OF_AGE, fits_earlier_refresh
from kfac_cli.numerics.derived.verdicts import Partial, Verdict
from kfac_cli.numerics.spectra.damping import split
from kfac_cli.numerics.spectra.profile import Profile
from kfac_cli.options.config import Config
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.factors import Found
from kfac_cli.text import count, some

# The bytes that examining a basis holds for each of its entries: it and its factor, in float64.
BASIS_BYTES = 16


class Examination(NamedTuple):
    """One job, which gives a verdict for each of some derived arrays, by their role."""

    layer: Layer
    entries: dict[str, Entry]
    job: Job[dict[str, Verdict]]

    @property
    def first(self) -> Entry:
        """The array that stands for the job."""
        return next(iter(self.entries.values()))


def derived_cases(
    found: Found, factors: Sequence[Case], config: Config, workers: Workers
) -> tuple[list[DerivedCase], list[Remark]]:
    """Return the cases of the derived arrays in `found`. `factors` are their factors' cases."""
    by_key = {case.key: case.profile for case in factors if isinstance(case, FactorCase)}
    profiles = {
        layer: [by_key[entry.key] for entry in layer.covariances if entry.key in by_key]
        for layer in dict.fromkeys(found.derived.values())
    }
    examinations = [
        examination
        for layer in profiles
        for examination in _examinations(layer, found.derived, profiles[layer], config)
    ]
    # A root takes factorisations, where a basis takes little more than reading it.
    root_jobs = {x.first: x.job for x in examinations if "inverse" in x.entries}
    other_jobs = {x.first: x.job for x in examinations if "inverse" not in x.entries}
    verdicts, remarks = run_each(other_jobs, workers, "Examining", reading=True)
    root_verdicts, errors = run_each(root_jobs, workers, "Examining")
    verdicts |= root_verdicts
    remarks += errors
    remarks += _excuse_missed_refreshes(examinations, verdicts, profiles, config, workers)

    cases = []
    for examination in examinations:
        layer = examination.layer
        are_finite = not any(profile.bad.total for profile in profiles[layer])
        if examination.first not in verdicts:
            continue
        for role, entry in examination.entries.items():
            verdict = verdicts[examination.first][role]
            if verdict.skipped:
                remarks.append(Skipped(*entry.key, WHY_SKIPPED[verdict.skipped]))
                continue
            case = DerivedCase(
                source=entry.source,
                name=entry.name,
                settings=derived_settings(config, layer, [entry]),
                layer=layer,
                role=role,
                array=entry.array,
                verdict=verdict,
                sound_factors=bool(profiles[layer]) and are_finite,
            )
            cases.append(case)
    return cases, [*remarks, *_partly_judged(cases)]


def _examinations(
    layer: Layer, selected: Mapping[Entry, Layer], factors: Sequence[Profile], config: Config
) -> Iterator[Examination]:
    """Yield the work on the `selected` derived arrays of `layer`, whose `factors` are measured."""
    for axis in layer.axes:
        entries = {role: x for role, x in axis.derived_by_field.items() if x in selected}
        if not entries:
            continue
        recipe = _axis_recipe(layer, axis, list(entries.values()), factors, config)
        run = partial(examine_axis, AxisArrays.of(axis), recipe)
        array = next(iter(entries.values())).array
        if "inverse" in entries:
            job = Job(run, array.label, width=array.shape[-1], copies=ROOT_COPIES)
        else:
            job = Job(run, array.label, held=BASIS_BYTES * array.size)
        yield Examination(layer, entries, job)
    if layer.corrected and layer.corrected in selected:
        entry = layer.corrected
        recipe = _recipe(layer, [entry], config)
        axes = [AxisArrays.of(axis) for axis in layer.axes]
        run = partial(examine_corrected, entry.array, _weight_shape(layer), axes, recipe)
        yield Examination(layer, {"corrected": entry}, Job(run, entry.array.label))


def _recipe(layer: Layer, entries: Sequence[Entry], config: Config) -> Recipe:
    """Return how the library of `layer` made its derived arrays `entries`."""
    # A plain file's types are all that is known of how it was made.
    solver = "float32" if layer.library else "float64"
    precision = derived_settings(config, layer, entries).precision
    return Recipe(layer.schedule, precision=precision, solver=solver, summed_in=layer.summed_in)


def _axis_recipe(
    layer: Layer, axis: Axis, entries: Sequence[Entry], factors: Sequence[Profile], config: Config
) -> Recipe:
    """Return the recipe for the `entries` of one `axis`, given the layer's measured `factors`."""
    return _recipe(layer, entries, config)._replace(
        schedule=layer.schedule._replace(epsilon=_epsilon(layer, axis, factors)),
        exponent=axis.exponent,
        packing=axis.packing,
    )


def _excuse_missed_refreshes(
    examinations: Sequence[Examination],
    verdicts: dict[Entry, dict[str, Verdict]],
    profiles: Mapping[Layer, Sequence[Profile]],
    config: Config,
    workers: Workers,
) -> list[Remark]:
    """Take out of `verdicts` the flaws that a missed refresh explains. Return any job's errors."""
    suspects = _may_have_missed(examinations, verdicts)
    jobs = {}
    for layer, flawed in suspects.items():
        axes = [
            (AxisArrays.of(axis), _axis_recipe(layer, axis, axis.derived, profiles[layer], config))
            for axis in layer.axes
            if axis.derived
        ]
        run = partial(fits_earlier_refresh, axes, layer.laws.equal_traces)
        width = max(entry.array.shape[-1] for axis in layer.axes for entry in axis.derived)
        jobs[flawed[0]] = Job(run, flawed[0].array.label, width=width, copies=ROOT_COPIES)
    if not jobs:
        return []

    fits, errors = run_each(jobs, workers, "Examining")
    excused = [first for flawed in suspects.values() if fits.get(flawed[0]) for first in flawed]
    for first in excused:
        for role, verdict in verdicts[first].items():
            if verdict.flaw:
                verdicts[first][role] = Verdict(partial=Partial.MISSED_REFRESH)
    return errors


def _may_have_missed(
    examinations: Sequence[Examination], verdicts: Mapping[Entry, dict[str, Verdict]]
) -> dict[Layer, list[Entry]]:
    """Return the layers that look too old and share a counter, with the jobs that say so."""
    flawed: defaultdict[Layer, list[Entry]] = defaultdict(list)
    owners: defaultdict[str, set[str]] = defaultdict(set)
    for examination in examinations:
        layer = examination.layer
        found = verdicts.get(examination.first, {}).values()
        if layer.schedule.shared_by > 1 and any(x.flaw in FLAWS_OF_AGE for x in found):
            flawed[layer].append(examination.first)
            owners[examination.first.source].add(layer.owner)
    # Some parameter had a gradient, or there would have been no step.
    return {
        layer: firsts
        for layer, firsts in flawed.items()
        if len(owners[firsts[0].source]) < layer.schedule.shared_by
    }


def _weight_shape(layer: Layer) -> tuple[int, ...] | None:
    """Return [out, in] of a K-FAC layer, if its bases or factors give both."""
    matrices = [axis.eigenvectors or axis.covariance for axis in layer.weight_axes]
    widths = tuple(matrix.array.shape[-1] for matrix in matrices if matrix)
    return widths if layer.is_layer and len(widths) == 2 else None


def _epsilon(layer: Layer, axis: Axis, factors: Sequence[Profile]) -> float | None:
    """Return what was added to the factor before it was inverted, or None if that is unknown.

    An optimiser's schedule has it. A K-FAC library inverts with the damping that it records.
    """
    library = layer.library
    if not (library and axis.inverse) or layer.schedule.lags or layer.schedule.epsilon is None:
        return layer.schedule.epsilon
    damping = recorded_damping(layer) if axis.damping is None else Damping(axis.damping)
    if damping is None:
        return None
    if library.mode is not DampingMode.PI:
        return damping.amount
    if len(factors) < 2:
        return None
    mean_a, mean_g = (factor.mean_eigenvalue for factor in factors)
    shifts = split(damping, library.mode, mean_a, mean_g, library.least_shift)
    return shifts.a if axis.side == "A" else shifts.g


def _partly_judged(cases: Sequence[DerivedCase]) -> Iterator[Remark]:
    """Yield a note for each reason why some arrays could not be held against their factors."""
    names: defaultdict[Partial, list[str]] = defaultdict(list)
    for case in cases:
        if case.verdict.partial:
            names[case.verdict.partial].append(case.name)
    for reason, which in names.items():
        arrays = count(len(which), "derived array")
        text = f"{arrays} judged only in part, as {WHY_PARTIAL[reason]}: {some(which, 3)}."
        yield Message("note", text)
