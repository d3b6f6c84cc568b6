"""Analyses the arrays that `check` has selected, and makes the cases that its rules look at."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kfac_cli.choices import DampingMode
from kfac_cli.commands.check.judge import ON_EIGENVALUES, apply_rules
from kfac_cli.commands.check.subjects import ArrayCase, Case, FactorCase, LayerCase, StackCase
from kfac_cli.measuring.jobs import measuring, narrow_ones, own_damping, run_each
from kfac_cli.model.arrays import LazyArray, is_square
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.views import Divided
from kfac_cli.numerics.finite import BadValues, bad_values, is_mask
from kfac_cli.numerics.precision import coarsest, float_type
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.profile import WEIGHT_ASYMMETRY
from kfac_cli.options.config import Config
from kfac_cli.options.settings import Settings
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.factors import Factor, Found
from kfac_cli.sources.opening import passed_over
from kfac_cli.sources.selection import Selection
from kfac_cli.text import natural

# Bounds save little on a narrow factor, and need SciPy, which this much work (width**3) repays.
BOUNDED_WIDTH, BOUNDED_WORK = 200, 1000**3


def array_cases(
    snapshots: Sequence[Snapshot], selection: Selection, config: Config, workers: Workers
) -> tuple[list[ArrayCase], list[Remark]]:
    """The arrays that are not factors."""
    remarks, jobs = list[Remark](), dict[Entry, Job[BadValues]]()
    for s in snapshots:
        for p in filter(selection.covers, s.problems):
            harmless = p.auxiliary and not p.floats
            remarks.append(
                Message("warning", f"not checked: {p.message}")
                if harmless
                else Message("error", p.message)
            )
        for entry in filter(selection.covers, s.others + s.auxiliary):
            jobs[entry] = Job(partial(unmeant, entry.array, entry.role), entry.array.label)
        names = [entry.name for entry in s.others if entry in jobs]
        remarks += passed_over(s.source, names, "not factors, so only searched for NaN and Inf")
    (found, errors), beside = (
        run_each(jobs, workers, "Reading", reading=True),
        {e for s in snapshots for e in s.auxiliary},
    )
    return [
        ArrayCase(
            *entry.key,
            config.settings([entry.name], entry.model_name),
            entry.array.dtype,
            bad,
            entry in beside,
            layer=entry.model_name,
        )
        for entry, bad in sorted(found.items(), key=lambda item: natural(item[0].name))
    ], remarks + errors


def unmeant(array: LazyArray, role: Role) -> BadValues:
    """Its NaN and Inf, unless they are the infinities of a constant or an attention mask."""
    bad = bad_values(array)
    if (
        bad.total
        and not bad.nans
        and (role is Role.CONSTANT or (role is Role.UNKNOWN and is_mask(array)))
    ):
        return BadValues()
    return bad


def factor_cases(
    found: Found,
    config: Config,
    corrected: Container[Entry | None],
    workers: Workers,
    exact: bool = False,
) -> tuple[list[Case], list[Remark]]:
    """`corrected` are the eigenvalues that stand for their layers, in place of G (x) A.

    Unless `exact` eigenvalues are asked for, a wide factor may get only bounds that clear it.
    """
    settings = {f: _settings(config, f, _names(f)) for f in found.factors}
    cases = partial(_cases, found, config, corrected, settings)

    def measure(
        factors: Collection[Factor], bounded: Container[Factor] = ()
    ) -> tuple[dict[Factor, Measurements], list[Remark]]:
        entries = {f: _as_inverted(f, settings[f]) for f in factors}
        bulk = narrow_ones({entry: settings[f].precision for f, entry in entries.items()}, workers)
        jobs = {
            entry: measuring(
                entry,
                _sure_damping(f, settings[f]),
                precision=settings[f].precision,
                skip_weight=f.layer.presumed,
                bounds=f in bounded,
                count=True,
            )
            for f, entry in entries.items()
            if entry not in bulk
        }
        results, remarks = run_each(jobs, workers)
        results |= bulk
        return {f: results[entry] for f, entry in entries.items() if entry in results}, remarks

    measured, remarks = measure(settings, () if exact else _worth_bounding(settings))
    if inner := {f: x._replace(extremes=x.inner) for f, x in measured.items() if x.inner}:
        both = [*cases(measured), *cases(measured | inner)]
        doubted = {key for x in apply_rules(both, ON_EIGENVALUES) for key in x.arrays}
        # A finding on one factor of a layer may quote the other.
        layers = ({x.a.key, x.g.key} for x in found.layers)
        doubted = doubted.union(*(keys for keys in layers if keys & doubted))
        again, more = measure(todo := [f for f in inner if f.entry.key in doubted])
        measured = {f: again.get(f, x) for f, x in measured.items() if f in again or f not in todo}
        remarks += more
    remarks += found.warn_of_halves(
        lambda f: settings[f].mode is not DampingMode.FACTOR and f.layer.corrected not in corrected
    )
    return cases(measured), remarks


def _worth_bounding(settings: Mapping[Factor, Settings]) -> set[Factor]:
    """With a damping and no limit on the condition, a sound factor's eigenvalues are not needed."""
    if any(x.max_condition for x in settings.values()):
        return set()
    widths = {f: f.entry.array.shape[0] for f, x in settings.items() if x.damping}
    wide = {f for f, width in widths.items() if width >= BOUNDED_WIDTH}
    return wide if sum(widths[f] ** 3 for f in wide) >= BOUNDED_WORK else set()


def _cases(
    found: Found,
    config: Config,
    corrected: Container[Entry | None],
    settings: Mapping[Factor, Settings],
    measured: Mapping[Factor, Measurements],
) -> list[Case]:
    stacks = defaultdict[Entry, list[Factor]](list)
    for factor in measured:
        stacks[factor.entry.whole].append(factor)

    cases: dict[Factor, FactorCase] = {}
    wholes: list[Case] = []
    for whole, members in stacks.items():
        profiles, stacked = [measured[f].profile for f in members], bool(members[0].entry.stack)
        # A few small members of a stack of weights are nearly symmetric by chance.
        skew = math.hypot(*(p.asymmetry * p.frobenius for p in profiles))
        weights = skew > WEIGHT_ASYMMETRY * math.hypot(*(p.frobenius for p in profiles))
        for f, profile in zip(members, profiles, strict=True):
            weight = f.layer.presumed and (weights or profile.asymmetry > WEIGHT_ASYMMETRY)
            weight = weight or f.layer.is_weight or not is_square(profile.shape)
            cases[f] = FactorCase(
                *f.entry.key,
                settings[f],
                measured[f],
                weight,
                stacked,
                f.layer.corrected in corrected,
                **place(f.layer),
            )
            if (
                f.layer.presumed
                and profile.bad.total
                and not unmeant(f.entry.array, f.entry.role).total
            ):
                wholes.append(
                    ArrayCase(*f.entry.key, settings[f], profile.dtype, BadValues(), False)
                )
                del cases[f]
        if (
            stacked
            and sum(f in cases for f in members) == whole.array.shape[0]
            and not members[0].layer.is_weight
        ):
            shared = _settings(config, members[0], [whole.name])
            wholes.append(
                StackCase(
                    *whole.key, shared, [cases[f] for f in members], **place(members[0].layer)
                )
            )
    _excuse_dead_pieces(cases)
    factors = {factor.entry: factor for factor in found.factors}
    for pair in found.layers:
        name, a, g = pair.name, factors[pair.a], factors[pair.g]
        sides = [cases[f] for f in (a, g) if f in cases]
        if len(sides) == 2 and all(x.measured.extremes and not x.judged_as_layer for x in sides):
            # Where A and G are given different limits, the stricter holds for their layer.
            limit = min(filter(None, (side.settings.max_condition for side in sides)), default=None)
            shared = _settings(config, a, _names(a) + _names(g))._replace(max_condition=limit)
            wholes.append(
                layer := LayerCase(a.entry.source, name, shared, *sides, **place(a.layer))
            )
            for side in sides:
                side.judged_as_layer, side.within = shared.mode is not DampingMode.FACTOR, layer
    return [*cases.values(), *wholes]


def _excuse_dead_pieces(cases: dict[Factor, FactorCase]) -> None:
    """A piece of a parameter that gets no gradient is only dead units, if another piece does."""
    alive = {
        f.layer for f, case in cases.items() if f.layer.owner and case.measured.profile.frobenius
    }
    owners = {(block.entries[0].source, block.owner) for block in alive}
    for factor, case in cases.items():
        case.stacked |= factor.layer not in alive and (case.source, factor.layer.owner) in owners


def place(block: Layer) -> dict[str, Any]:
    return {"block": block, "layer": block.model_name}


def _names(factor: Factor) -> list[str]:
    return [factor.entry.name, factor.entry.whole.name, *factor.layer_names]


def _as_inverted(factor: Factor, settings: Settings) -> Entry:
    """The scale that a library puts on G (x) A before it adds the damping goes on G."""
    entry, library = factor.entry, factor.layer.library
    if (
        library
        and library.scale != 1
        and settings.mode is DampingMode.EXACT
        and factor.layer.sides.get("G") is entry
    ):
        return replace(entry, array=Divided(entry.array, 1 / library.scale))
    return entry


def _settings(config: Config, factor: Factor, names: list[str]) -> Settings:
    """What the caller gave, then the config, then what the dump records."""
    settings, library = config.settings(names, factor.layer.model_name), factor.layer.library
    if (terms := factor.layer.summed_in) and not settings.precision:
        settings = settings._replace(
            precision=float_type(coarsest([factor.entry.array.dtype, terms]))
        )
    if settings.damping is None and library:
        own = (part.damping for part in factor.layer.axes if part.covariance is factor.entry)
        recorded = next((x for x in own if x is not None), library.damping)
        settings = settings._replace(damping=None if recorded is None else Damping(recorded))
    # With no damping, a library's way of adding one says nothing about how to judge.
    default = DampingMode.FACTOR if settings.damping is None else factor.layer.mode
    return settings._replace(damping_mode=settings.damping_mode or default)


def _sure_damping(factor: Factor, settings: Settings) -> Damping:
    mode = settings.mode if factor.layer_names else DampingMode.FACTOR
    return (
        own_damping(settings.damping, mode) if is_square(factor.entry.array.shape) else NO_DAMPING
    )
