"""`factors`: the Kronecker factors A and G of one layer."""

from kfac_cli.choices import Normalize
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.samples import LayerOptions, open_layer
from kfac_cli.core.precision import narrow
from kfac_cli.core.statistics import normalized, require_grad_scale
from kfac_cli.report import Column, Report
from kfac_cli.workers import Workers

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
)
PAIRING = {
    Normalize.SAMPLES: (
        "These pair with conv-stat's result. Autograd's gradient of the mean loss is T times "
        "that, and pairs with --normalize examples."
    ),
    Normalize.EXAMPLES: (
        "These pair with autograd's gradient of the mean loss. conv-stat's result is that over "
        "T, and pairs with --normalize samples."
    ),
    Normalize.NONE: "These are plain sums, as kronfluence stores them. Divide them before use.",
}


def factors(
    inputs: str,
    grads: str,
    groups: int,
    normalize: Normalize,
    grad_scale: float,
    options: LayerOptions,
    output: Output,
    workers: Workers,
) -> Report:
    require_grad_scale(grad_scale)
    parameters = {"groups": groups, "normalize": normalize, "grad_scale": grad_scale}
    report = Report("factors", COLUMNS, parameters)
    layer, sources, arrays = open_layer(inputs, grads, options, groups, report)
    divisors = layer.divisors(normalize)
    writer = Writer(output, ["A", "G"], sources, report)

    examples, samples = layer.examples, layer.samples
    locations = None if examples is None else samples / examples
    if locations is not None and locations.is_integer():
        locations = int(locations)
    report.parameters |= {"samples": samples, "examples": examples, "locations": locations}
    scaled = "" if grad_scale == 1 else f", with g = {grad_scale:g} * grads"
    report.heading.insert(
        0, f"A = sum(a a^T) / {divisors[0]}, G = sum(g g^T) / {divisors[1]}{scaled}"
    )
    report.heading.append(
        f"N * T = {samples} samples (2-D input does not tell N from T)"
        if examples is None
        else f"N = {examples} examples, T = {locations:g} locations each"
    )
    report.summary.append(PAIRING[normalize])

    results = {}
    values = normalized(workers.total(layer.factor_tasks()), divisors, grad_scale)
    for name, factor, divisor in zip("AG", values, divisors, strict=True):
        results[name] = narrow(factor, output.result_type(arrays), name)
        report.rows.append(
            {
                "name": name,
                "size": factor.shape[-1],
                "shape": factor.shape,
                "dtype": results[name].dtype.name,
                "samples": samples,
                "examples": examples,
                "locations": locations,
                "divisor": divisor,
                "trace": float(factor.trace(axis1=-2, axis2=-1).sum()),
            }
        )
    writer.save(results)
    return report
