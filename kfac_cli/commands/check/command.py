"""`check`: runs the rules on every array, factor and layer of some sources."""

from collections.abc import Sequence
from dataclasses import replace

from kfac_cli.commands.check.arrays import array_cases, missing_cases
from kfac_cli.commands.check.chart import check_chart
from kfac_cli.commands.check.company import mark_company
from kfac_cli.commands.check.derived import derived_cases
from kfac_cli.commands.check.doubts import on_doubts
from kfac_cli.commands.check.ekfac import corrected_cases, under_ekfac
from kfac_cli.commands.check.excuses import excuse_zeros
from kfac_cli.commands.check.factors import factor_cases
from kfac_cli.commands.check.judge import RULES, apply_rules
from kfac_cli.commands.check.options import CheckOptions
from kfac_cli.commands.check.parameters import (
    measure_parameters,
    on_optimisers,
    parameter_cases,
    stateless_cases,
)
from kfac_cli.commands.check.report import Examined, report
from kfac_cli.commands.check.subjects import Case
from kfac_cli.globs import unmatched
from kfac_cli.measuring.curvature import on_relative, require_compatible, unavailable
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.config import Config
from kfac_cli.output.page import page_file
from kfac_cli.report.remarks import Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.rules.explained import explanations
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.factors import find_factors
from kfac_cli.sources.opening import Source, Sources, spread
from kfac_cli.sources.selection import Selection, selectable


def check(
    sources: Sequence[Source], options: CheckOptions, config: Config, runtime: Runtime
) -> Result:
    """Return the findings on `sources`, with a row for each array, and write the page if asked."""
    config = config.under(options)
    options = config.fill(options)
    require_compatible(options.curvature, options.damping_mode)
    page = page_file(options.html, options.force, [*spread(sources), config.path, options.names])
    workers = Workers(options.jobs, options.scheduler, runtime)
    with Sources(options.raw, config, options.names) as opened:
        snapshots, remarks = opened.many(sources)
        examined = _examine(snapshots, remarks, options, config, workers)
    findings = apply_rules(examined.cases)
    result = report(examined, findings, options, config)
    result = replace(
        result,
        chart=check_chart(examined.cases, result.rows, findings),
        explanations=explanations(RULES, {finding.rule for finding in findings}),
    )
    if page:
        result = page.save(result)
    return result.delivered()


def _examine(
    snapshots: Sequence[Snapshot],
    on_opening: Sequence[Remark],
    options: CheckOptions,
    config: Config,
    workers: Workers,
) -> Examined:
    """Read and measure all that is selected, and return the cases for the rules."""
    selection = Selection(options.select, options.exclude)
    found = find_factors(snapshots, selection, by_layer=True)
    remarks = [*on_opening, *found.remarks, *unavailable(found, options.curvature)]
    remarks += on_relative(snapshots, config.settings().damping)
    for snapshot in snapshots:
        if not (snapshot.subjects or snapshot.parameters):
            remarks.append(Selection().nothing_matched([snapshot], "factor"))

    missing: list[Case] = [*missing_cases(snapshots, selection, config)]
    missing += stateless_cases(snapshots, selection, config)
    parameters, on_parameters = measure_parameters(snapshots, selection, workers)
    arrays, on_arrays = array_cases(snapshots, parameters, selection, config, workers)
    remarks += [*on_optimisers(parameters), *on_parameters, *on_arrays]
    if not (found.factors or found.derived or arrays or missing or troubled(remarks)):
        raise selection.nothing_matched(snapshots, "array")

    ekfac = under_ekfac(found, config, options.curvature)
    # The page draws each factor's eigenvalues, so for it bounds will not do.
    factors, on_factors = factor_cases(
        snapshots, found, config, ekfac, workers, exact=bool(options.html)
    )
    derived, on_derived = derived_cases(found, factors, config, workers)
    layers, on_layers = corrected_cases(ekfac, found, [*factors, *derived], workers)
    remarks += on_factors + on_derived + on_layers
    if config.overrides:
        held = list(selectable(snapshots, by_layer=True))
        remarks += config.warn_of_overrides(unmatched(config.override_globs, held))
    cases = [*missing, *arrays, *factors, *derived, *layers]
    remarks += excuse_zeros(snapshots, factors)
    mark_company(cases)
    of_parameters = parameter_cases(parameters, factors, config)
    cases += of_parameters
    remarks += on_doubts(snapshots, of_parameters)
    return Examined(snapshots, cases, remarks, under_ekfac=bool(ekfac))
