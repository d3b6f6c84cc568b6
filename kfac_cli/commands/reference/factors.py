"""`factors`: the Kronecker factors A and G of a layer, or of each module of a recording."""

from collections.abc import Iterator
from dataclasses import replace

from kfac_cli.choices import Normalize
from kfac_cli.commands.reference.recordings import open_recording
from kfac_cli.commands.reference.samples import LayerOptions, on_padding, on_rows, open_layer
from kfac_cli.model.arrays import Array
from kfac_cli.model.recording import Module
from kfac_cli.numerics.precision import narrow
from kfac_cli.output.writer import Output, Writer, small_values
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message
from kfac_cli.report.result import Result
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.embedding import EmbeddingSamples
from kfac_cli.samples.factors import CORRECTED, Method, require_grad_scale
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.opening import Sources
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import count, join, some

COLUMNS = (
    Column("name", "name"),
    Column("size", "size"),
    Column("shape", "shape"),
    Column("dtype", "type"),
    Column("samples", "samples"),
    Column("examples"),
    Column("locations"),
    Column("divisor", "divisor"),
    Column("trace", "trace"),
    Column("layer"),
    Column("gradient_error"),
)
COUNTS = "samples", "examples", "locations"
PAIRING = {
    Normalize.SAMPLES: (
        "These pair with conv-stat's result. Autograd's gradient of the mean loss is T times "
        f"that, and pairs with {option('normalize', 'examples')}."
    ),
    Normalize.EXAMPLES: (
        "These pair with autograd's gradient of the mean loss. conv-stat's result is that over "
        f"T, and pairs with {option('normalize', 'samples')}."
    ),
    Normalize.NONE: "These are plain sums, as kronfluence stores them. Divide them before use.",
}


def factors(
    inputs: str, grads: str, method: Method, options: LayerOptions, output: Output, workers: Workers
) -> Result:
    """Of two arrays."""
    require_grad_scale(method.grad_scale)
    with Sources(options.raw) as opened:
        layer, snapshots, arrays, given, described = open_layer(opened, inputs, grads, options)
        divisors = layer.divisors(method.normalize, method.reduce)
        writer = Writer(output, method.names(layer), snapshots, from_samples=True)
        saved, rows = _results(layer, method, output.result_type(arrays), workers)
        remarks = on_padding(layer, workers) + on_rows(layer) * (method.reduce or method.ekfac)
    counts = {key: rows[0][key] for key in COUNTS}
    heading = [
        *_formulas(method, *divisors),
        *described,
        f"N * T = {layer.samples} samples (2-D input does not tell N from T)"
        if layer.examples is None
        else f"N = {layer.examples} examples, T = {counts['locations']:g} locations each",
    ]
    parameters = {"groups": options.groups} | _parameters(method) | given | counts
    closing = [PAIRING[method.normalize]] * (not method.reduce)
    return writer.save(
        Result("factors", COLUMNS, parameters, rows, remarks, heading, closing), saved
    )


def recorded_factors(
    text: str,
    method: Method,
    options: LayerOptions,
    selection: Selection,
    output: Output,
    workers: Workers,
) -> Result:
    """Of each module of a recording. Only one module's factors are held at a time."""
    require_grad_scale(method.grad_scale)
    rows, shown = list[Row](), dict[str, list[list[float]]]()
    with Sources(raw=True) as opened:
        recording = open_recording(opened, text, options, selection, method.tasks)

        def place(module: str, name: str) -> str:
            return join(module.removeprefix(recording.group).lstrip("/"), name)

        names = [
            place(m, x) for m, (_, layer) in recording.layers.items() for x in method.names(layer)
        ]
        writer = Writer(
            output if names else Output(), names, [recording.snapshot], from_samples=True
        )

        def work(module: Module, layer: LayerSamples) -> tuple[dict[str, Array], list[Row]]:
            return _results(layer, method, output.result_type(module.floats), workers)

        def items() -> Iterator[tuple[str, Array]]:
            for name, (saved, found), error in recording.each(work, workers):
                for row in found:
                    at = place(name, row["name"])
                    rows.append(row | {"name": at, "layer": name or None, "gradient_error": error})
                    writer.attributes[writer.place(at)] = {key: row[key] for key in COUNTS}
                saved = {place(name, key): values for key, values in saved.items()}
                shown.update(small_values(saved) if len(recording.layers) == 1 else {})
                yield from saved.items()

        over = {Normalize.SAMPLES: ("samples",) * 2, Normalize.NONE: ("1", "1")}
        heading = _formulas(method, *over.get(method.normalize, ("samples", "examples")))
        heading.append(f"{text}: {count(len(recording.layers), 'module')}")
        start = Result("factors", COLUMNS, _parameters(method), heading=heading)
        result = writer.stream(start, items())
    lookups = [name for name, (_, x) in recording.layers.items() if isinstance(x, EmbeddingSamples)]
    partly = f"{some(lookups, 3)}: under reduce an Embedding's A is dense. This is its diagonal."
    remarks = recording.remarks + [Message("warning", partly)] * bool(lookups and method.reduce)
    return replace(
        result,
        rows=rows,
        values=shown,
        remarks=[*remarks, *result.remarks],
        closing=recording.closing,
        gate_failed=bool(recording.unsound),
    )


def _results(
    layer: LayerSamples, method: Method, dtype: str, workers: Workers
) -> tuple[dict[str, Array], list[Row]]:
    examples = layer.examples_or_rows if method.reduce or method.ekfac else layer.examples
    locations = None if examples is None else layer.samples / examples
    if locations is not None and locations.is_integer():
        locations = int(locations)
    counts = {"samples": examples if method.reduce else layer.samples, "examples": examples}
    divisors = iter(layer.divisors(method.normalize, method.reduce))
    saved, rows = {}, list[Row]()
    for name, values in method.results(layer, workers.total).items():
        saved[name], divisor = narrow(values, dtype, name), next(divisors, None)
        along = values if values.ndim == 1 else values.diagonal(axis1=-2, axis2=-1)
        row = {"name": name, "size": values.shape[-1], "shape": values.shape, "dtype": dtype}
        row |= {"locations": locations, "divisor": divisor, "trace": divisor and float(along.sum())}
        rows.append(row | counts | {"layer": None, "gradient_error": None})
    return saved, rows


def _formulas(method: Method, over_a: object, over_g: object) -> list[str]:
    scaled = "" if method.grad_scale == 1 else f", with g = {method.grad_scale:g} * grads"
    lines = [f"A = sum(a a^T) / {over_a}, G = sum(g g^T) / {over_g}{scaled}"]
    lines += ["reduce: a is an example's mean input, and g its summed gradient"] * method.reduce
    return lines + [f"{CORRECTED} = mean_n (QG^T D[n] QA)^2"] * method.ekfac


def _parameters(method: Method) -> Row:
    """Those that are newer than 0.1 are there only if they are in use."""
    given, plain = method._asdict(), Method()._asdict()
    return {k: v for k, v in given.items() if k in ("normalize", "grad_scale") or v != plain[k]}
