"""Measures the factors that `check` has selected, no more exactly than its rules need."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.factor_cases import FactorCases
from kfac_cli.commands.check.judge import RULES, apply_rules
from kfac_cli.commands.check.samples import needs_rank, telling_counts
from kfac_cli.commands.check.settings import factor_names, factor_settings
from kfac_cli.commands.check.subjects import Case
from kfac_cli.measuring.jobs import measuring, narrow_ones, own_damping, run_each
from kfac_cli.model.arrays import is_square
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.views import Divided
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.options.config import Config
from kfac_cli.options.settings import Settings
from kfac_cli.report.remarks import Remark
from kfac_cli.rules.rule import Need
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.factors import Factor, Found

# Bounds save little on a factor that is narrower than this.
BOUNDED_WIDTH = 200
# They need SciPy, whose import this much work (a sum of width**3) repays.
BOUNDED_WORK = 1000**3


def factor_cases(
    snapshots: Sequence[Snapshot],
    found: Found,
    config: Config,
    corrected: Container[Entry | None],
    workers: Workers,
    exact: bool = False,
) -> tuple[list[Case], list[Remark]]:
    """Return the cases of the factors in `found`, and of the stacks and layers that they make up.

    `corrected` are the EK-FAC eigenvalues that stand for their layers, in place of G (x) A. Unless
    `exact` eigenvalues are asked for, a wide factor may get only bounds that clear it.
    """
    settings = {f: factor_settings(config, f, factor_names(f)) for f in found.factors}
    cases = FactorCases(found, config, corrected, settings)
    bounded = set() if exact else _worth_bounding(settings)
    measured, remarks = _measure(settings, bounded, workers)
    if doubted := _not_cleared_by_bounds(cases, measured):
        exactly, errors = _measure({factor: settings[factor] for factor in doubted}, (), workers)
        remarks += errors
        for factor in doubted:
            if factor in exactly:
                measured[factor] = exactly[factor]
            else:
                del measured[factor]
    samples = telling_counts(snapshots, measured, settings)
    if unranked := {f: settings[f] for f in samples if needs_rank(measured[f], samples[f])}:
        ranked, errors = _measure(unranked, (), workers, complete=True)
        measured |= ranked
        remarks += errors

    def is_damped_as_layer(factor: Factor) -> bool:
        is_ekfac = factor.layer.corrected in corrected
        return settings[factor].mode is not DampingMode.FACTOR and not is_ekfac

    remarks += found.warn_of_halves(is_damped_as_layer)
    return replace(cases, samples=samples).given(measured), remarks


def _worth_bounding(settings: Mapping[Factor, Settings]) -> set[Factor]:
    """Return the factors for which bounds on the eigenvalues are tried first.

    With a damping and no limit on the condition, a sound factor's eigenvalues are not needed.
    """
    if any(own.max_condition for own in settings.values()):
        return set()
    wide = {
        factor
        for factor, own in settings.items()
        if own.damping and factor.entry.array.shape[0] >= BOUNDED_WIDTH
    }
    work = sum(factor.entry.array.shape[0] ** 3 for factor in wide)
    return wide if work >= BOUNDED_WORK else set()


def _measure(
    settings: Mapping[Factor, Settings],
    bounded: Container[Factor],
    workers: Workers,
    complete: bool = False,
) -> tuple[dict[Factor, Measurements], list[Remark]]:
    """Return the measurements of the factors in `settings`, and the errors of those with none.

    `complete` asks for every eigenvalue, and so for the rank.
    """
    entries = {factor: _as_inverted(factor, own) for factor, own in settings.items()}
    precisions = {entry: settings[factor].precision for factor, entry in entries.items()}
    in_bulk = narrow_ones(precisions, workers)
    jobs = {
        entry: measuring(
            entry,
            _sure_damping(factor, settings[factor]),
            precision=precisions[entry],
            skip_weight=factor.layer.presumed,
            bounds=factor in bounded,
            complete=complete,
            count=True,
        )
        for factor, entry in entries.items()
        if entry not in in_bulk
    }
    results, errors = run_each(jobs, workers)
    results |= in_bulk
    measured = {factor: results[entry] for factor, entry in entries.items() if entry in results}
    return measured, errors


def _not_cleared_by_bounds(
    cases: FactorCases, measured: Mapping[Factor, Measurements]
) -> Collection[Factor]:
    """Return the factors that have only bounds, and on which a rule fires at one end of them."""
    innermost = {
        factor: bounds._replace(extremes=bounds.inner)
        for factor, bounds in measured.items()
        if bounds.inner
    }
    if not innermost:
        return []
    at_both_ends = cases.given(measured) + cases.given({**measured, **innermost})
    rules = [rule for rule in RULES if Need.EIGENVALUES in rule.needs]
    doubted = {key for finding in apply_rules(at_both_ends, rules) for key in finding.arrays}
    # A finding on one factor of a layer may quote the other.
    for layer in cases.found.layers:
        if layer.a.key in doubted or layer.g.key in doubted:
            doubted |= {layer.a.key, layer.g.key}
    return [factor for factor in innermost if factor.entry.key in doubted]


def _as_inverted(factor: Factor, settings: Settings) -> Entry:
    """Return its entry. The scale that a library puts on G (x) A before damping it goes on G."""
    entry = factor.entry
    library = factor.layer.library
    is_scaled = library is not None and library.scale != 1 and settings.mode is DampingMode.EXACT
    if library and is_scaled and factor.layer.sides.get("G") is entry:
        return replace(entry, array=Divided(entry.array, 1 / library.scale))
    return entry


def _sure_damping(factor: Factor, settings: Settings) -> Damping:
    """Return the least that is added to the factor itself, which bounds the accuracy it needs."""
    if not is_square(factor.entry.array.shape):
        return NO_DAMPING
    mode = settings.mode if factor.layer_names else DampingMode.FACTOR
    return own_damping(settings.damping, mode)
