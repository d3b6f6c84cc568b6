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
    # A plain file's types are all that is known of how it was made.
    solver = "float32" if layer.library else "float64"
    common = Recipe(layer.schedule, solver=solver, summed_in=layer.summed_in)
    for axis in layer.axes:
        entries = {role: x for role, x in axis.derived_by_field.items() if x in selected}
        if not entries:
            continue
        recipe = common._replace(
            schedule=layer.schedule._replace(epsilon=_epsilon(layer, axis, factors)),
            exponent=axis.exponent,
            packing=axis.packing,
            precision=derived_settings(config, layer, list(entries.values())).precision,
        )
        run = partial(examine_axis, AxisArrays.of(axis), recipe)
        array = next(iter(entries.values())).array
        if "inverse" in entries:
            job = Job(run, array.label, width=array.shape[-1], copies=ROOT_COPIES)
        else:
            job = Job(run, array.label, held=BASIS_BYTES * array.size)
        yield Examination(layer, entries, job)
    if layer.corrected and layer.corrected in selected:
        entry = layer.corrected
        recipe = common._replace(precision=derived_settings(config, layer, [entry]).precision)
        covariances = [covariance.array for covariance in layer.covariances]
        run = partial(examine_corrected, entry.array, _weight_shape(layer), covariances, recipe)
        yield Examination(layer, {"corrected": entry}, Job(run, entry.array.label))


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
