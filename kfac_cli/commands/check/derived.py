"""Makes the cases of `check` for derived arrays, for layers under EK-FAC, and for missing ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.check.caveats import WHY_PARTIAL, WHY_SKIPPED
from kfac_cli.commands.check.factors import place
from kfac_cli.commands.check.subjects import (
    Case,
    CorrectedCase,
    DerivedCase,
    FactorCase,
    MissingCase,
)
from kfac_cli.measuring.curvature import is_corrected, require_compatible, scale_problem
from kfac_cli.measuring.jobs import run_each
from kfac_cli.model.damping import Damping
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.derived.examine import (
    ROOT_COPIES,
    AxisArrays,
    Recipe,
    examine_axis,
    examine_corrected,
)
from kfac_cli.numerics.derived.verdicts import Partial, Verdict
from kfac_cli.numerics.spectra.damping import split
from kfac_cli.numerics.spectra.measure import measure_diagonal
from kfac_cli.options.config import Config
from kfac_cli.options.settings import Settings
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.factors import Found
from kfac_cli.sources.selection import Selection
from kfac_cli.text import count, some


def _settings(config: Config, block: Layer, *entries: Entry) -> Settings:
    names = [block.name] * block.is_layer + [entry.name for entry in entries]
    return config.settings(names, block.model_name)


def under_ekfac(found: Found, config: Config, curvature: Curvature | None) -> dict[Entry, Settings]:
    """The corrected eigenvalues that stand for their layers, each with that layer's settings."""
    chosen = {}
    for entry, block in found.derived.items():
        if entry is block.corrected:
            settings = _settings(config, block, *block.entries)
            require_compatible(curvature, settings.damping_mode)
            if is_corrected(block, curvature, settings.damping_mode):
                amount = block.library.damping if block.library else None
                recorded = Settings(None if amount is None else Damping(amount))
                chosen[entry] = recorded.under(settings)._replace(damping_mode=DampingMode.EXACT)
    return chosen


def derived_cases(
    found: Found, factors: Sequence[Case], config: Config, workers: Workers
) -> tuple[list[DerivedCase], list[Remark]]:
    profiles = {
        (x.source, x.name): x.measured.profile for x in factors if isinstance(x, FactorCase)
    }
    jobs, roles = dict[Entry, Job[dict[str, Verdict]]](), dict[Entry, dict[str, Entry]]()
    # A root takes factorisations, where a basis takes little more than reading it.
    root_jobs = dict[Entry, Job[dict[str, Verdict]]]()
    for block in dict.fromkeys(found.derived.values()):
        # A plain file's types are all that is known of how it was made.
        base = Recipe(
            block.schedule,
            solver="float32" if block.library else "float64",
            summed_in=block.summed_in,
        )
        means = [profiles[x.key].mean_eigenvalue for x in block.covariances if x.key in profiles]
        for part in block.axes:
            if held := {
                r: x for r, x in vars(part).items() if x in part.derived and x in found.derived
            }:
                first = next(iter(held.values()))
                recipe = base._replace(
                    exponent=part.exponent,
                    packing=part.packing,
                    precision=_settings(config, block, *held.values()).precision,
                )
                run = partial(
                    examine_axis, AxisArrays.of(part), _damped(recipe, block, part, means)
                )
                roles[first] = held
                if "inverse" in held:
                    width = first.array.shape[-1]
                    root_jobs[first] = Job(run, first.array.label, width, copies=ROOT_COPIES)
                else:
                    jobs[first] = Job(run, first.array.label, held=16 * first.array.size)
        if (entry := block.corrected) and entry in found.derived:
            widths = tuple(
                x.array.shape[-1]
                for p in block.weight_axes
                if (x := p.eigenvectors or p.covariance)
            )
            shape = widths if block.is_layer and len(widths) == 2 else None
            recipe = base._replace(precision=_settings(config, block, entry).precision)
            run = partial(
                examine_corrected, entry.array, shape, [x.array for x in block.covariances], recipe
            )
            jobs[entry], roles[entry] = Job(run, entry.array.label), {"corrected": entry}
    verdicts, remarks = run_each(jobs, workers, "Examining", reading=True)
    of_roots, errors = run_each(root_jobs, workers, "Examining")
    verdicts |= of_roots
    remarks += errors
    cases = []
    for first in filter(verdicts.__contains__, roles):
        by_role = verdicts[first]
        block = found.derived[first]
        known = [profiles[x.key] for x in block.covariances if x.key in profiles]
        sound = bool(known) and not any(profile.bad.total for profile in known)
        for role, entry in roles[first].items():
            verdict = by_role[role]
            if verdict.skipped:
                remarks.append(Skipped(*entry.key, WHY_SKIPPED[verdict.skipped]))
            else:
                settings = _settings(config, block, entry)
                cases.append(
                    DerivedCase(
                        *entry.key, settings, role, entry.array, verdict, sound, **place(block)
                    )
                )
    return cases, [*remarks, *_partly_judged(cases)]


def _damped(recipe: Recipe, block: Layer, part: Axis, means: list[float]) -> Recipe:
    """A K-FAC library takes an inverse with the damping that it records."""
    library = block.library
    if not (library and part.inverse) or block.schedule.lags or block.schedule.epsilon is None:
        return recipe
    shift = library.damping if part.damping is None else part.damping
    if shift is not None and library.mode is DampingMode.PI:
        shifts = (
            split(Damping(shift), library.mode, means[0], means[1], library.least_shift)
            if means[1:]
            else None
        )
        shift = shifts and (shifts.a if part.side == "A" else shifts.g)
    return recipe._replace(schedule=block.schedule._replace(epsilon=shift))


def _partly_judged(cases: list[DerivedCase]) -> Iterator[Remark]:
    names = defaultdict[Partial | None, list[str]](list)
    for case in cases:
        names[case.verdict.partial].append(case.name)
    for why, which in names.items():
        if why:
            yield Message(
                "note",
                f"{count(len(which), 'derived array')} judged only in part, as {WHY_PARTIAL[why]}: "
                f"{some(which, 3)}.",
            )


def corrected_cases(
    chosen: dict[Entry, Settings], found: Found, cases: Sequence[Case], workers: Workers
) -> tuple[list[CorrectedCase], list[Remark]]:
    jobs, remarks, members = {}, list[Remark](), defaultdict[Entry, list[Case]](list)
    for entry, x in chosen.items():
        if problem := scale_problem(found.derived[entry], x.damping):
            remarks.append(Message("error", problem))
        elif entry.array.size and (x.damping is not None or x.max_condition):
            jobs[entry] = Job(
                partial(measure_diagonal, entry.array, x.precision), entry.array.label
            )
    for case in cases:
        if (
            case.block
            and case.block.corrected
            and (isinstance(case, FactorCase) or getattr(case, "role", "") == "corrected")
        ):
            members[case.block.corrected].append(case)
    measured, errors = run_each(jobs, workers)
    return [
        CorrectedCase(entry.source, block.name, chosen[entry], x, members[entry], **place(block))
        for entry, x in measured.items()
        if x.extremes and (block := found.derived[entry])
    ], remarks + errors


def missing_cases(
    snapshots: Sequence[Snapshot], selection: Selection, config: Config
) -> Iterator[MissingCase]:
    for snapshot in snapshots:
        # What could not be read is trouble of its own, and is not absent.
        unread = {problem.name for problem in snapshot.problems}
        for block in snapshot.layers if any(b.entries for b in snapshot.layers) else ():
            absent = tuple(name for name in block.absent if name not in unread)
            if absent and selection.covers(block, *absent):
                settings = config.settings([block.name, *absent], block.model_name)
                yield MissingCase(
                    snapshot.source,
                    block.name,
                    settings,
                    absent,
                    not block.covariances,
                    **place(block),
                )
