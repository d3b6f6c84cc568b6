"""`factors`: the Kronecker factors A and G of one layer."""

from kfac_cli.choices import Normalize
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.samples import LayerOptions, open_layer
from kfac_cli.commands.sources import Sources
from kfac_cli.core.precision import narrow
from kfac_cli.core.samples.statistics import normalized, require_grad_scale
from kfac_cli.model.result import Column, Result
from kfac_cli.spelling import option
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
        f"that, and pairs with {option('normalize', 'examples')}."
    ),
    Normalize.EXAMPLES: (
        "These pair with autograd's gradient of the mean loss. conv-stat's result is that over "
        f"T, and pairs with {option('normalize', 'samples')}."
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
) -> Result:
    require_grad_scale(grad_scale)
    with Sources(options.raw) as opened:
        layer, snapshots, arrays, given, heading = open_layer(
            opened, inputs, grads, options, groups
        )
        divisors, writer = layer.divisors(normalize), Writer(output, ["A", "G"], snapshots)
        values = normalized(workers.total(layer.factor_tasks()), divisors, grad_scale)

    examples, samples = layer.examples, layer.samples
    locations = None if examples is None else samples / examples
    if locations is not None and locations.is_integer():
        locations = int(locations)
    counts = {"samples": samples, "examples": examples, "locations": locations}
    scaled = "" if grad_scale == 1 else f", with g = {grad_scale:g} * grads"
    heading = [
        f"A = sum(a a^T) / {divisors[0]}, G = sum(g g^T) / {divisors[1]}{scaled}",
        *heading,
        f"N * T = {samples} samples (2-D input does not tell N from T)"
        if examples is None
        else f"N = {examples} examples, T = {locations:g} locations each",
    ]
    saved, rows, dtype = {}, [], output.result_type(arrays)
    for name, factor, divisor in zip("AG", values, divisors, strict=True):
        saved[name], trace = narrow(factor, dtype, name), factor.trace(axis1=-2, axis2=-1).sum()
        row = {"name": name, "size": factor.shape[-1], "shape": factor.shape, "dtype": dtype}
        rows.append(row | counts | {"divisor": divisor, "trace": float(trace)})
    parameters = (
        {"groups": groups, "normalize": normalize, "grad_scale": grad_scale} | given | counts
    )
    result = Result("factors", COLUMNS, parameters, rows, (), heading, [PAIRING[normalize]])
    return writer.save(result, saved)
