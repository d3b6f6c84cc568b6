"""`condition`: the 2-norm condition number of factors or of layers."""

from collections.abc import Mapping, Sequence

from kfac_cli.commands.measure.condition_gate import Conditioned, with_verdict
from kfac_cli.commands.measure.eigenvalues import (
    MeasuredLayer,
    measure_factors,
    measure_layers,
    measure_singles,
)
from kfac_cli.commands.measure.options import ConditionOptions
from kfac_cli.commands.measure.subjects import (
    RowName,
    find_subjects,
    layer_formulas,
    layer_parameters,
    require_consistent,
)
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.model.layer import Entry
from kfac_cli.numerics.precision import coarsest
from kfac_cli.numerics.spectra.measurements import Conditioning, Measurements
from kfac_cli.options.config_file import load_config
from kfac_cli.options.damping import as_parameters, worded
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import Source, Sources
from kfac_cli.text import some

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("size", "size"),
    Column("dtype", "type"),
    Column("condition", "condition"),
    Column("min_eigenvalue", "min eig"),
    Column("max_eigenvalue", "max eig"),
    Column("status", "status"),
    Column("layer", "layer"),
)


def condition(sources: Sequence[Source], options: ConditionOptions, runtime: Runtime) -> Result:
    """Return a row with the condition number of each damped factor, or of each damped layer."""
    damping = options.given_damping() or NO_DAMPING
    require_consistent(options)
    limit = options.max_condition
    workers = Workers(options.jobs, options.scheduler, runtime)
    config = load_config(options.config)
    with Sources(options.raw, config, options.names) as opened:
        snapshots, remarks = opened.many(sources)
        subjects = find_subjects(snapshots, options)
        layers, layer_errors = measure_layers(subjects.layers, options, workers)
        singles, errors = measure_singles(subjects.singles, options, workers)
        remarks += warn_of_unapplied(config, options, runtime) + subjects.remarks + errors
        shown = [_of_layer(layer, damping) for layer in layers]
        for entry, measured in singles.items():
            shown.append(_of_single(subjects.singles[entry], measured, damping))

        # A factor with no partner has no row among layers, and must not slip past the gate.
        unshown = []
        if limit is not None and not any(subject.fails(limit) for subject in shown):
            unpaired, errors = measure_factors(
                subjects.unpaired, damping, options.precision, workers
            )
            remarks += errors
            for entry, measured in unpaired.items():
                unshown.append(_of_single(RowName.of_factor(entry), measured, damping))
    remarks += layer_errors

    parameters: Row = {
        **as_parameters(options.given_damping()),
        "max_condition": limit,
        "layers": options.layers,
        "precision": options.precision,
    }
    if options.layers:
        parameters |= layer_parameters(subjects, options)
        matrix = "the layer" if singles and not layers else "G (x) A"
        heading = [f"condition = largest / smallest eigenvalue of {matrix}"]
        heading += layer_formulas(subjects, options)
    else:
        matrix = f"M + {worded(damping)} I" if damping else "M"
        heading = [f"condition = largest / smallest singular value of {matrix}"]
        remarks += _on_asymmetry(singles)
    rows = [subject.row for subject in shown]
    result = Result("condition", COLUMNS, parameters, rows, remarks, heading)
    if limit is not None:
        relative = options.relative_damping is not None
        result = with_verdict(result, [*shown, *unshown], limit, relative)
    return result.delivered()


def _of_layer(measured: MeasuredLayer, damping: Damping) -> Conditioned:
    dtype = coarsest(factor.profile.dtype for factor in measured.product)
    row = _row(RowName.of_layer(measured.layer), measured.size, dtype, measured.under(damping))
    return Conditioned(row, measured.under)


def _of_single(name: RowName, measured: Measurements, damping: Damping) -> Conditioned:
    row = _row(name, measured.profile.size, measured.profile.dtype, measured.under(damping))
    return Conditioned(row, measured.under)


def _row(name: RowName, size: int, dtype: str, conditioning: Conditioning) -> Row:
    """Return the report's row for one factor or layer."""
    return {
        **name.cells(),
        "size": size,
        "dtype": dtype,
        "condition": conditioning.condition,
        "min_eigenvalue": conditioning.low,
        "max_eigenvalue": conditioning.high,
        "status": conditioning.status,
    }


def _on_asymmetry(factors: Mapping[Entry, Measurements]) -> list[Remark]:
    """Return a note that names the factors whose rows have no eigenvalues."""
    names = [
        entry.name for entry, measured in factors.items() if measured.singular_values is not None
    ]
    if not names:
        return []
    return [Message("note", f"not symmetric, so judged by singular values: {some(names, 3)}.")]
