"""`fisher`: how good an approximation K-FAC and its kin are of a layer's empirical Fisher."""

from collections import Counter
from collections.abc import Sequence

from kfac_cli.commands.reference.recordings import open_recording
from kfac_cli.commands.reference.samples import LayerOptions, on_padding, on_rows, open_layer
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.fisher import Errors, fisher_errors
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.opening import Sources
from kfac_cli.sources.selection import Selection
from kfac_cli.text import count, some

COLUMNS = (
    Column("name", "name"),
    Column("examples", "examples"),
    Column("weights", "weights"),
    *(Column(f"error_{kind}", kind) for kind in Errors._fields),
    Column("closest", "closest"),
    Column("gradient_error"),
)
FORMULA = "error = |approximation - F| / |F|, for the empirical Fisher F, in Frobenius norm"
# An error is the root of a difference, so it has half of float64's digits.
TIE = 1e-7


def fisher(inputs: str, grads: str, options: LayerOptions, workers: Workers) -> Result:
    """Of two arrays."""
    with Sources(options.raw) as opened:
        layer, _, _, given, heading = open_layer(opened, inputs, grads, options)
        rows = [_row("layer", layer, workers) | {"gradient_error": None}]
        remarks = on_padding(layer, workers) + on_rows(layer) + _caveats(rows)
    parameters = {"groups": options.groups} | given
    return Result("fisher", COLUMNS, parameters, rows, remarks, [FORMULA, *heading])


def recorded_fisher(
    text: str, options: LayerOptions, selection: Selection, workers: Workers
) -> Result:
    """Of each module of a recording."""
    with Sources(raw=True) as opened:
        recording = open_recording(opened, text, options, selection, lambda x: x.factor_tasks())
        done = recording.each(lambda x, layer: _row(x.name or "layer", layer, workers), workers)
        rows = [row | {"gradient_error": error} for _, row, error in done]
    wins = Counter(row["closest"] for row in rows if row["closest"]).most_common()
    tally = ", ".join(f"{kind} in {count(n, 'module')}" for kind, n in wins)
    return Result(
        "fisher",
        COLUMNS,
        {},
        rows,
        recording.remarks + _caveats(rows),
        [FORMULA, f"{text}: {count(len(rows), 'module')}"],
        [f"Closest: {tally}."] * bool(wins and rows[1:]) + recording.closing,
        gate_failed=bool(recording.unsound),
    )


def _row(name: str, layer: LayerSamples, workers: Workers) -> Row:
    errors = fisher_errors(layer, workers.total)
    found = errors._asdict() if errors else {}
    closest = next((kind for kind in found if found[kind] <= min(found.values()) + TIE), None)
    weights = layer.groups * layer.group_in * layer.group_out
    row: Row = {
        "name": name,
        "examples": layer.examples_or_rows,
        "weights": weights,
        "closest": closest,
    }
    return row | {f"error_{kind}": found.get(kind) for kind in Errors._fields}


def _caveats(rows: Sequence[Row]) -> list[Remark]:
    few = [row["name"] for row in rows if row["closest"] and row["examples"] < row["weights"]]
    zero = [row["name"] for row in rows if not row["closest"]]
    return [
        Message("warning", f"{some(names, 3)}: {text}")
        for names, text in (
            (
                few,
                "with fewer examples than weights F has low rank, which makes every error "
                "large. Compare the errors with one another, or record more examples.",
            ),
            (zero, "every example's gradient is zero, so there is nothing to approximate."),
        )
        if names
    ]
