"""`fisher`: how good an approximation K-FAC and its kin are of a layer's Fisher."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kfac_cli.commands.reference.caveats import masked_gradient, rows_as_examples, warning_for
from kfac_cli.commands.reference.layer import open_layer, require_no_globs
from kfac_cli.commands.reference.modules import open_recording
from kfac_cli.commands.reference.options import FisherOptions
from kfac_cli.commands.reference.recording import RecordedLayer, Recording
from kfac_cli.errors import NothingFoundError
from kfac_cli.model.recording import FISHER_KEY, NORMS
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.factors import require_grad_scale
from kfac_cli.samples.fisher import Errors, fisher_errors
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.opening import Source, Sources
from kfac_cli.text import count, some

COLUMNS = (
    Column("name", "name"),
    Column("examples", "examples"),
    Column("weights", "weights"),
    *(Column(f"error_{kind}", kind) for kind in Errors._fields),
    Column("closest", "closest"),
    Column("gradient_error"),
)
SCALE_CANCELS = "the gradients' scale changes F and each approximation alike, and so no error"
# Errors this close are equal. Each is the root of a difference, so it has half of float64's digits.
TIE = 1e-7
# What a row calls a layer that has no name.
UNNAMED = "layer"


def fisher(
    source: Source, grads: Source | None, options: FisherOptions, runtime: Runtime
) -> Result:
    """Return a row for each layer, with each approximation's distance from its Fisher.

    `source` is a recording if `grads` is None, and else the inputs of one layer.
    """
    require_grad_scale(options.grad_scale)
    workers = Workers(options.jobs, runtime=runtime)
    if grads is None:
        result = _of_recording(source, options, workers)
    else:
        result = _of_arrays(source, grads, options, workers)
    if options.grad_scale == 1:
        return result
    parameters = {**result.parameters, "grad_scale": options.grad_scale}
    return replace(result, parameters=parameters, heading=[*result.heading, SCALE_CANCELS])


def _of_arrays(inputs: Source, grads: Source, options: FisherOptions, workers: Workers) -> Result:
    """Return the result for one layer's two arrays."""
    require_no_globs(options.select, options.exclude)
    with Sources(options.raw) as sources:
        opened = open_layer(sources, inputs, grads, options, options.groups)
        layer = opened.samples
        rows = [_row(UNNAMED, layer, workers)]
        remarks = masked_gradient(layer, workers.total) + rows_as_examples(layer)
        remarks += _caveats(rows, {UNNAMED: 1})
    parameters = {"groups": options.groups, **opened.parameters}
    return Result("fisher", COLUMNS, parameters, rows, remarks, [_formula(), *opened.heading])


def _of_recording(source: Source, options: FisherOptions, workers: Workers) -> Result:
    """Return the result for each chosen module of a recording."""
    rows = []
    with Sources(raw=True) as sources:
        recording = open_recording(sources, source, options, _plan)
        _leave_out_norms(recording)
        measured = recording.each(
            lambda layer: _row(layer.module.name or UNNAMED, layer.samples, workers), workers
        )
        for name, row in measured:
            rows.append(row | {"gradient_error": recording.audits[name].error})
    passes = {name or UNNAMED: layer.samples.passes for name, layer in recording.layers.items()}
    return Result(
        "fisher",
        COLUMNS,
        parameters={FISHER_KEY: recording.fisher} if recording.fisher else {},
        rows=rows,
        remarks=recording.remarks() + _caveats(rows, passes),
        heading=[_formula(recording.fisher), recording.heading()],
        closing=_tally(rows) + recording.closing(),
        gate_failed=bool(recording.failed()),
    )


def _formula(fisher_type: str = "") -> str:
    """Return the heading's line on the error. The type is "" where it was not recorded."""
    name = f"the {fisher_type} Fisher F" if fisher_type else "these gradients' Fisher F"
    return f"error = |approximation - F| / |F|, for {name}, in Frobenius norm"


def _plan(layer: RecordedLayer) -> None:
    """Raise if a recorded module cannot be measured. No values are read."""
    layer.require_example_gradients()
    layer.samples.factor_tasks()


def _leave_out_norms(recording: Recording) -> None:
    """Drop the norm layers, with a note. Raise if there is nothing else."""
    norms = [name for name, layer in recording.layers.items() if layer.module.kind in NORMS]
    if not norms:
        return
    reason = "a norm layer has no Kronecker factors to judge."
    text = f"{some(norms, 3)}: {reason}"
    if len(norms) == len(recording.layers):
        raise NothingFoundError(text)
    for name in norms:
        del recording.layers[name]
        recording.omissions.append(Skipped(recording.path, name, reason))
    recording.omissions.append(Message("note", f"left out {text}"))


def _row(name: str, layer: LayerSamples, workers: Workers) -> Row:
    """Measure a layer, and return its row. Its errors are None if all its gradients are zero."""
    errors = fisher_errors(layer, workers.total, workers.track)
    row: Row = {
        "name": name,
        "examples": layer.examples_or_rows // layer.passes,
        "weights": layer.weights,
        "closest": _closest(errors) if errors else None,
        "gradient_error": None,
    }
    for kind in Errors._fields:
        row[f"error_{kind}"] = getattr(errors, kind) if errors else None
    return row


def _closest(errors: Errors) -> str | None:
    """Return the name of the approximation with the least error. A tie goes to the first."""
    for kind, error in errors._asdict().items():
        if error <= min(errors) + TIE:
            return kind
    return None


def _tally(rows: Sequence[Row]) -> list[str]:
    """Return a line on how often each approximation is the closest, if there are several rows."""
    wins = Counter(row["closest"] for row in rows if row["closest"])
    if len(rows) < 2 or not wins:
        return []
    phrases = [f"{kind} in {count(number, 'module')}" for kind, number in wins.most_common()]
    return [f"Closest: {', '.join(phrases)}."]


def _caveats(rows: Sequence[Row], passes: Mapping[str, int]) -> list[Remark]:
    """Return warnings for the layers whose errors say little, or that have none.

    `passes` has each layer's backward passes, each of which adds 1 to F's rank for an example.
    """
    low_rank = [
        row["name"]
        for row in rows
        if row["closest"] and row["examples"] * passes[row["name"]] < row["weights"]
    ]
    zero = [row["name"] for row in rows if not row["closest"]]
    remarks = warning_for(
        low_rank,
        "with fewer examples than weights F has low rank, which makes every error large. "
        "Compare the errors with one another, or record more examples.",
    )
    remarks += warning_for(
        zero, "every example's gradient is zero, so there is nothing to approximate."
    )
    return remarks
