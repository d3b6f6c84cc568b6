"""The rules of `check` that need no factorisation, for `history` to hold a checkpoint to."""

from functools import partial

from kfac_cli.commands.check.arrays import missing_cases
from kfac_cli.commands.check.derived import derived_cases
from kfac_cli.commands.check.excuses import excuse_zeros
from kfac_cli.commands.check.factor_cases import FactorCases
from kfac_cli.commands.check.judge import RULES, apply_rules
from kfac_cli.commands.check.parameters import measure_parameters, parameter_cases
from kfac_cli.commands.check.settings import factor_names, factor_settings
from kfac_cli.commands.check.subjects import Case
from kfac_cli.errors import SourceError
from kfac_cli.measuring.jobs import run_each
from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.precision import float_type
from kfac_cli.numerics.spectra.measure import measure_diagonal
from kfac_cli.numerics.spectra.measurements import Measurements
from kfac_cli.numerics.spectra.profile import Profile
from kfac_cli.numerics.survey import survey
from kfac_cli.options.config import Config
from kfac_cli.report.content import Finding
from kfac_cli.report.remarks import as_message
from kfac_cli.rules.rule import Need
from kfac_cli.runtime.workers import Job, Workers
from kfac_cli.sources.factors import find_factors
from kfac_cli.sources.selection import Selection

QUICK_RULES = [rule for rule in RULES if Need.EIGENVALUES not in rule.needs]


def quick_errors(
    snapshot: Snapshot, selection: Selection, config: Config, workers: Workers
) -> list[Finding]:
    """Return the errors in a checkpoint whose arrays are known to be finite.

    Roots are left out, since judging one takes a factorisation. Raise SourceError if an array
    cannot be read.
    """
    found = find_factors([snapshot], selection, by_layer=True, must_match=False)
    roots = {axis.inverse for layer in snapshot.layers for axis in layer.axes}
    found = found._replace(derived={x: y for x, y in found.derived.items() if x not in roots})
    settings = {f: factor_settings(config, f, factor_names(f)) for f in found.factors}
    jobs = {
        f.entry: Job(partial(_profiled, f.entry.array, own.precision), f.entry.array.label)
        for f, own in settings.items()
    }
    profiles, remarks = run_each(jobs, workers, "Verifying", reading=True)
    measured = {f: profiles[f.entry] for f in found.factors if f.entry in profiles}
    factors = FactorCases(found, config, (), settings).given(measured)
    excuse_zeros([snapshot], factors)
    derived, on_derived = derived_cases(found, factors, config, workers)
    parameters, on_parameters = measure_parameters([snapshot], selection, workers)
    for message in map(as_message, remarks + on_derived + on_parameters):
        if message and message.kind == "error":
            raise SourceError(message.text)
    cases: list[Case] = [*missing_cases([snapshot], selection, config), *factors, *derived]
    cases += parameter_cases(parameters, factors, config)
    return [finding for finding in apply_rules(cases, QUICK_RULES) if finding.severity == "error"]


def _profiled(array: LazyArray, precision: str | None) -> Measurements:
    """Return a factor's measurements with no eigenvalues, without holding it whole."""
    if array.ndim == 1:
        return measure_diagonal(array, precision)
    stats = survey(array)
    profile = Profile(
        shape=stats.shape,
        dtype=stats.dtype,
        bad=stats.bad,
        frobenius=stats.frobenius,
        trace=stats.trace,
        asymmetry=stats.asymmetry,
        precision=precision or float_type(stats.dtype),
    )
    return Measurements(profile)
