"""The eigenvalue work that `condition`, `spectrum` and `check` share."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from kfac_cli.choices import DampingMode
from kfac_cli.commands.selection import Factor, Found, Pair
from kfac_cli.core.conditioning import Analysis, analyse
from kfac_cli.core.damping import FORMULAS, Layer
from kfac_cli.core.preconditioning import asymmetry_message
from kfac_cli.errors import KfacError
from kfac_cli.report import Report
from kfac_cli.workers import Job, Workers

T = TypeVar("T")
Subject = TypeVar("Subject")


def analysis_job(
    factor: Factor,
    damping: float,
    precision: str | None,
    complete: bool = False,
    skip_weight: bool = False,
) -> Job[Analysis]:
    run = partial(
        analyse,
        factor.array,
        damping,
        precision=precision,
        complete=complete,
        skip_weight=skip_weight,
    )
    return Job(run, factor.array.label, max(factor.array.shape))


def succeeded(
    subjects: Sequence[Subject], results: Sequence[T | KfacError], report: Report
) -> Iterator[tuple[Subject, T]]:
    """The subjects whose job gave a result. The others' errors go in `report`."""
    for subject, result in zip(subjects, results, strict=True):
        if isinstance(result, KfacError):
            report.errors.append(str(result))
        else:
            yield subject, result


def analyse_layers(
    found: Found,
    damping: float | None,
    mode: DampingMode | None,
    precision: str | None,
    workers: Workers,
    report: Report,
    complete: bool = False,
) -> Iterator[tuple[Pair, Layer, DampingMode]]:
    """Each layer with its factors' analyses and its damping mode, which `report` then states."""
    factors = [side for pair in found.layers for side in (pair.a, pair.g)]
    jobs = [
        analysis_job(f, own_damping(damping, mode or f.mode), precision, complete) for f in factors
    ]
    analyses = {}
    for factor, analysis in succeeded(factors, workers.each(jobs), report):
        if analysis.singular_values is None:
            analyses[factor.key] = analysis
        else:
            report.errors.append(asymmetry_message(factor.array.label, analysis.profile.asymmetry))
    state_modes([mode or pair.a.mode for pair in found.layers], damping, report)
    for pair in found.layers:
        if pair.a.key in analyses and pair.g.key in analyses:
            yield pair, Layer(analyses[pair.a.key], analyses[pair.g.key]), mode or pair.a.mode


def own_damping(damping: float | None, mode: DampingMode) -> float:
    """The least that a layer's factor is sure to get, which bounds the accuracy it needs."""
    return damping if damping and mode is DampingMode.FACTOR else 0.0


def state_modes(modes: Sequence[DampingMode], damping: float | None, report: Report) -> None:
    distinct = list(dict.fromkeys(modes))
    report.parameters["damping_mode"] = ", ".join(distinct) or None
    if damping is not None:
        report.heading += [f"damping mode {m}: {FORMULAS[m]}, L = {damping:g}" for m in distinct]
