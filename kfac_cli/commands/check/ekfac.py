"""Makes the cases of `check` for layers whose corrected eigenvalues stand for G (x) A."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.check.settings import derived_settings, recorded_damping
from kfac_cli.commands.check.subjects import Case, CorrectedCase, DerivedCase, FactorCase
from kfac_cli.measuring.curvature import is_corrected, require_compatible, scale_problem
from kfac_cli.measuring.jobs import run_each
from kfac_cli.model.layer import Entry
from kfac_cli.numerics.spectra.measure import measure_diagonal
from kfac_cli.options.config import Config
from kfac_cli.options.settings import Settings
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.factors import Found


def under_ekfac(found: Found, config: Config, curvature: Curvature | None) -> dict[Entry, Settings]:
    """Return the corrected eigenvalues that stand for their layers, with each layer's settings."""
    chosen = {}
    for entry, layer in found.derived.items():
        if entry is not layer.corrected:
            continue
        given = derived_settings(config, layer, layer.entries)
        require_compatible(curvature, given.damping_mode)
        if is_corrected(layer, curvature, given.damping_mode):
            settings = Settings(recorded_damping(layer)).under(given)
            chosen[entry] = settings._replace(damping_mode=DampingMode.EXACT)
    return chosen


def corrected_cases(
    chosen: Mapping[Entry, Settings], found: Found, cases: Sequence[Case], workers: Workers
) -> tuple[list[CorrectedCase], list[Remark]]:
    """Return a case for each of the `chosen` that has a damping or a limit to be held against.

    `cases` are those of the factors and derived arrays, whose rows its findings count against.
    """
    jobs = {}
    remarks: list[Remark] = []
    for entry, settings in chosen.items():
        if problem := scale_problem(found.derived[entry], settings.damping):
            remarks.append(Message("error", problem))
        elif entry.array.size and (settings.damping is not None or settings.max_condition):
            run = partial(measure_diagonal, entry.array, settings.precision)
            jobs[entry] = Job(run, entry.array.label)
    members: defaultdict[Entry | None, list[Case]] = defaultdict(list)
    for case in cases:
        is_corrected_array = isinstance(case, DerivedCase) and case.role == "corrected"
        if case.layer and (is_corrected_array or isinstance(case, FactorCase)):
            members[case.layer.corrected].append(case)
    measurements, errors = run_each(jobs, workers)
    layers = [
        CorrectedCase(
            source=entry.source,
            name=found.derived[entry].name,
            settings=chosen[entry],
            layer=found.derived[entry],
            measured=measured,
            members=members[entry],
        )
        for entry, measured in measurements.items()
        if measured.extremes
    ]
    return layers, remarks + errors
