"""`factors`: the Kronecker factors A and G of a layer, or of each module of a recording."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kfac_cli.choices import Normalize
from kfac_cli.commands.reference.caveats import masked_gradient, rows_as_examples, warning_for
from kfac_cli.commands.reference.layer import open_layer, require_no_globs
from kfac_cli.commands.reference.modules import open_recording
from kfac_cli.commands.reference.options import FactorsOptions
from kfac_cli.commands.reference.recording import RecordedLayer, Recording
from kfac_cli.model.arrays import Array, Floats
from kfac_cli.model.recording import FISHER_KEY
from kfac_cli.numerics.precision import narrow
from kfac_cli.options.groups import Writing
from kfac_cli.output.writer import Writer, small_values, written_type
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Remark
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.embedding import EmbeddingSamples
from kfac_cli.samples.factors import CORRECTED, Method, require_grad_scale
from kfac_cli.samples.norms import CURVATURE
from kfac_cli.samples.recorded import ScaleSamples
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.opening import Source, Sources
from kfac_cli.spelling import option
from kfac_cli.text import join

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
NORM_FORMULA = "F[c] = mean_n [u, w]^T [u, w], with u = sum_t g xhat and w = sum_t g"
# Which gradient the factors are the right preconditioner for.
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
# The divisors of A and G in words, for a recording, where each module has numbers of its own.
DIVISOR_NAMES = {
    Normalize.SAMPLES: ("samples", "samples"),
    Normalize.EXAMPLES: ("samples", "examples"),
    Normalize.NONE: ("1", "1"),
}


class LayerFactors(NamedTuple):
    """What was worked out for one layer."""

    arrays: dict[str, Array]  # by name, in the type that they are saved in
    rows: list[Row]  # one for each array
    counts: Row  # samples, examples and locations


def factors(
    source: Source, grads: Source | None, options: FactorsOptions, runtime: Runtime
) -> Result:
    """Return a row for each factor, A [in, in] and G [out, out], and save them if asked to.

    `source` is a recording if `grads` is None, and else the inputs of one layer.
    """
    require_grad_scale(options.grad_scale)
    method = Method(options.normalize, options.grad_scale, options.approximation, options.ekfac)
    workers = Workers(options.jobs, options.scheduler, runtime)
    if grads is None:
        with Sources(raw=True) as sources:
            recording = open_recording(sources, source, options, partial(_plan, method))
            return _of_recording(recording, method, options, workers, runtime)

    require_no_globs(options.select, options.exclude)
    with Sources(options.raw) as sources:
        opened = open_layer(sources, source, grads, options, options.groups)
        layer = opened.samples
        divisors = layer.divisors(method.normalize, method.reduce)
        writer = Writer(
            options,
            method.names(layer),
            opened.snapshots,
            from_samples=True,
            hold=runtime.returns_arrays,
        )
        computed = _layer_factors(layer, method, written_type(options, opened.arrays), workers)
        remarks = masked_gradient(layer, workers.total)
    if method.by_example:
        remarks += rows_as_examples(layer)
    parameters = {
        "groups": options.groups,
        **_method_parameters(method),
        **opened.parameters,
        **computed.counts,
    }
    heading = [*_formulas(method, *divisors), *opened.heading, _describe_samples(layer)]
    closing = [] if method.reduce else [PAIRING[method.normalize]]
    result = Result("factors", COLUMNS, parameters, computed.rows, remarks, heading, closing)
    return writer.save(result, computed.arrays)


def _plan(method: Method, layer: RecordedLayer) -> None:
    """Raise if `method` cannot be applied to a recorded module. No values are read."""
    if method.by_example:
        layer.require_example_gradients()
    method.tasks(layer.samples)


def _of_recording(
    recording: Recording,
    method: Method,
    options: Writing,
    workers: Workers,
    runtime: Runtime,
) -> Result:
    """Work out and save each module's factors. The command line holds one module's at a time."""
    names = []
    for module, layer in recording.layers.items():
        names += [_saved_name(recording, module, name) for name in method.names(layer.samples)]
    # With no module to work on, the error to give is the recording's and not the destination's.
    writer = Writer(
        options if names else Writing(),
        names,
        recording.snapshots,
        from_samples=True,
        hold=runtime.returns_arrays,
    )
    rows: list[Row] = []
    shown: dict[str, list[list[float]]] = {}

    def compute(layer: RecordedLayer) -> LayerFactors:
        dtype = written_type(options, layer.module.floats)
        return _layer_factors(layer.samples, method, dtype, workers)

    def arrays_to_save() -> Iterator[tuple[str, Array]]:
        """Yield each array as the writer asks for it, and add its row to `rows`."""
        for module, computed in recording.each(compute, workers):
            of_module = {"layer": module or None, "gradient_error": recording.audits[module].error}
            for row in computed.rows:
                name = _saved_name(recording, module, row["name"])
                values = computed.arrays[row["name"]]
                rows.append(row | of_module | {"name": name})
                writer.attributes[writer.place(name)] = dict(computed.counts)
                if len(recording.layers) == 1:
                    shown.update(small_values({name: values}))
                yield name, values

    heading = _formulas(method, *DIVISOR_NAMES[method.normalize])
    if any(isinstance(layer.samples, ScaleSamples) for layer in recording.layers.values()):
        heading.append(NORM_FORMULA)
    heading.append(recording.heading())
    parameters = _method_parameters(method)
    if recording.fisher:
        parameters[FISHER_KEY] = recording.fisher
    header = Result("factors", COLUMNS, parameters, heading=heading)
    written = writer.stream(header, arrays_to_save())
    return replace(
        written,
        rows=rows,
        values=shown,
        remarks=[*recording.remarks(), *_dense_embeddings(recording, method), *written.remarks],
        closing=recording.closing(),
        gate_failed=bool(recording.failed()),
    )


def _saved_name(recording: Recording, module: str, name: str) -> str:
    """Return `<module>/<name>`, less the group that the recording's address names."""
    return join(module.removeprefix(recording.group).lstrip("/"), name)


def _dense_embeddings(recording: Recording, method: Method) -> list[Remark]:
    """Return a warning for the Embeddings whose A_diagonal is only a part of their A."""
    if not method.reduce:
        return []
    layers = recording.layers
    embeddings = [name for name in layers if isinstance(layers[name].samples, EmbeddingSamples)]
    return warning_for(embeddings, "under reduce an Embedding's A is dense. This is its diagonal.")


def _layer_factors(
    layer: LayerSamples, method: Method, dtype: str, workers: Workers
) -> LayerFactors:
    """Work out one layer's arrays as `dtype`, with a row for each."""
    counts = _counts(layer, method)
    divisors = layer.divisors(method.normalize, method.reduce)
    # EK-FAC's arrays are no sums, so they have no divisor, and their trace means nothing.
    divisor_of = {"A": divisors.a, "A_diagonal": divisors.a, "G": divisors.g}
    divisor_of[CURVATURE] = layer.examples_or_rows
    arrays = {}
    rows = []
    for name, values in method.results(layer, workers.total, dtype).items():
        arrays[name] = narrow(values, dtype, name)
        row: Row = {
            "name": name,
            "size": values.shape[-1],
            "shape": values.shape,
            "dtype": dtype,
            "divisor": divisor_of[name] // layer.passes if name in divisor_of else None,
            "trace": _trace(values) if name in divisor_of else None,
            "layer": None,
            "gradient_error": None,
        }
        rows.append(row | counts)
    return LayerFactors(arrays, rows, counts)


def _counts(layer: LayerSamples, method: Method) -> Row:
    """Return the samples that were summed, N, and the mean T. The last two may be None."""
    examples = layer.examples_or_rows if method.by_example else layer.examples
    samples = layer.samples // layer.passes
    if examples is None:
        return {"samples": samples, "examples": None, "locations": None}
    examples //= layer.passes
    locations = samples // examples if samples % examples == 0 else samples / examples
    if method.reduce:
        samples = examples
    return {"samples": samples, "examples": examples, "locations": locations}


def _trace(factor: Floats) -> float:
    """Return the trace of a diagonal [d] or a matrix [d, d], or the sum of a stack's traces."""
    diagonal = factor if factor.ndim == 1 else factor.diagonal(axis1=-2, axis2=-1)
    return float(diagonal.sum())


def _describe_samples(layer: LayerSamples) -> str:
    """Return the heading's line on N and T."""
    if layer.examples is None:
        return f"N * T = {layer.samples} samples (2-D input does not tell N from T)"
    return f"N = {layer.examples} examples, T = {layer.samples / layer.examples:g} locations each"


def _formulas(method: Method, a_divisor: int | str, g_divisor: int | str) -> list[str]:
    """Return the heading's lines on how the arrays were made."""
    formula = f"A = sum(a a^T) / {a_divisor}, G = sum(g g^T) / {g_divisor}"
    if method.grad_scale != 1:
        formula += f", with g = {method.grad_scale:g} * grads"
    lines = [formula]
    if method.reduce:
        lines.append("reduce: a is an example's mean input, and g its summed gradient")
    if method.ekfac:
        lines.append(f"{CORRECTED} = mean_n (QG^T D[n] QA)^2")
    return lines


def _method_parameters(method: Method) -> Row:
    """Return the method for the report. Reduce and EK-FAC are there only if they are in use."""
    parameters: Row = {"normalize": method.normalize, "grad_scale": method.grad_scale}
    if method.reduce:
        parameters["approximation"] = method.approximation
    if method.ekfac:
        parameters["ekfac"] = True
    return parameters
