"""Analyses the arrays that `check` has selected, and makes the cases that its rules look at."""

import math
from collections import defaultdict
from functools import partial

from kfac_cli.choices import DampingMode
from kfac_cli.commands.analysis import analysis_job, own_damping, succeeded
from kfac_cli.commands.selection import (
    Factor,
    Found,
)
from kfac_cli.core.conditioning import Analysis
from kfac_cli.core.profile import WEIGHT_ASYMMETRY
from kfac_cli.core.survey import bad_values, is_square
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.report import Report
from kfac_cli.rules.cases import ArrayCase, Case, FactorCase, LayerCase, StackCase
from kfac_cli.rules.config import Config
from kfac_cli.rules.settings import Settings
from kfac_cli.workers import Job, Workers


def array_cases(
    found: Found, config: Config, workers: Workers, report: Report
) -> tuple[list[ArrayCase], set[tuple[str, str]]]:
    """The arrays that are not factors, and the keys of those that get a row only if they fail."""
    subjects = []
    for source, entry in found.others:
        if not isinstance(entry.array, Unreadable):
            subjects.append((source, entry))
        elif entry.beside and not isinstance(entry.array, NotNumbers):
            report.warnings.append(f"not checked: {entry.array.error()}")
        elif not isinstance(entry.array, NotNumbers):
            report.errors.append(str(entry.array.error()))
    jobs = [Job(partial(bad_values, entry.array), entry.array.label) for _, entry in subjects]
    cases = [
        ArrayCase(source.text, entry.name, config.settings([entry.name]), entry.array.dtype, bad)
        for (source, entry), bad in succeeded(subjects, workers.each(jobs, "Reading"), report)
    ]
    return cases, {(source.text, entry.name) for source, entry in subjects if entry.beside}


def factor_cases(found: Found, config: Config, workers: Workers, report: Report) -> list[Case]:
    # The layers of a pair of stacks also go by the name that they share.
    layer_of = {
        side.key: [name, name.rpartition("/")[0] if a.stacked else name]
        for name, a, g in found.layers
        for side in (a, g)
    }
    settings = {
        f.key: _settings(config, f, [f.name, f.entry.name, *layer_of.get(f.key, [])])
        for f in found.factors
    }
    found.warn_of_halves(lambda f: settings[f.key].mode is not DampingMode.FACTOR, report)
    jobs = [
        analysis_job(
            f,
            _sure_damping(f, settings[f.key], f.key in layer_of),
            settings[f.key].precision,
            skip_weight=not f.trusted,
        )
        for f in found.factors
    ]
    analysed = list(succeeded(found.factors, workers.each(jobs), report))
    stacks = defaultdict[tuple[str, str], list[tuple[Factor, Analysis]]](list)
    for factor, analysis in analysed:
        stacks[factor.source.text, factor.entry.name].append((factor, analysis))

    cases: dict[tuple[str, str], FactorCase] = {}
    wholes: list[Case] = []
    for (source, name), members in stacks.items():
        profiles, first = [analysis.profile for _, analysis in members], members[0][0]
        # A few small members of a stack of weights are nearly symmetric by chance.
        skew = math.hypot(*(p.asymmetry * p.frobenius for p in profiles))
        weights = skew > WEIGHT_ASYMMETRY * math.hypot(*(p.frobenius for p in profiles))
        for factor, analysis in members:
            weight = not factor.trusted and (
                weights or analysis.profile.asymmetry > WEIGHT_ASYMMETRY
            )
            weight = weight or factor.array.shape[0] != factor.array.shape[1]
            cases[factor.key] = FactorCase(
                *factor.key, settings[factor.key], analysis, weight, factor.stacked
            )
        if first.stacked and len(members) == first.entry.array.shape[0]:
            whole = [cases[factor.key] for factor, _ in members]
            wholes.append(StackCase(source, name, _settings(config, first, [name]), whole))
    for name, a, g in found.layers:
        sides = [cases[x.key] for x in (a, g) if x.key in cases]
        if len(sides) == 2 and all(side.analysis.eigenvalues is not None for side in sides):
            names = [*layer_of[a.key], a.name, g.name, a.entry.name, g.entry.name]
            # Where A and G are given different limits, the stricter holds for their layer.
            limit = min(filter(None, (side.settings.max_condition for side in sides)), default=None)
            shared = _settings(config, a, names)._replace(max_condition=limit)
            layer = LayerCase(a.source.text, name, shared, *sides)
            for side in sides:
                side.judged_as_layer = layer.settings.damping_mode is not DampingMode.FACTOR
            wholes.append(layer)
    return [*cases.values(), *wholes]


def _settings(config: Config, factor: Factor, names: list[str]) -> Settings:
    """Flags, then the config, then what the dump records."""
    settings, layout = config.settings(names), factor.entry.layout
    if settings.damping is None and layout:
        settings = settings._replace(damping=layout.damping)
    # With no damping, a library's way of adding one says nothing about how to judge.
    default = DampingMode.FACTOR if settings.damping is None else factor.mode
    return settings._replace(damping_mode=settings.damping_mode or default)


def _sure_damping(factor: Factor, settings: Settings, in_layer: bool) -> float:
    if not is_square(factor.array.shape):
        return 0.0
    mode = settings.damping_mode if in_layer else None
    return own_damping(settings.damping, mode or DampingMode.FACTOR)
