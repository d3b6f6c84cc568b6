"""`conv-stat` and `grouped`: the mean over samples of g a^T."""

from dataclasses import replace

from kfac_cli.choices import GroupLayout
from kfac_cli.commands.reference.samples import LayerOptions, on_padding, open_layer
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import narrow
from kfac_cli.output.writer import Output, Writer
from kfac_cli.report.content import Column
from kfac_cli.report.result import Result
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.statistics import arrange
from kfac_cli.sources.opening import Sources
from kfac_cli.text import dims

_SIZES = Column("in_features", "in features"), Column("out_features", "out features")
CONV_COLUMNS = (
    Column("samples", "samples"),
    *_SIZES,
    Column("in_channels", "in channels"),
    Column("bias", "bias column"),
    Column("frobenius", "Frobenius norm"),
)
GROUPED_COLUMNS = (
    Column("samples", "samples"),
    Column("groups", "groups"),
    *_SIZES,
    Column("frobenius", "Frobenius norm"),
)


def conv_stat(
    patches: str, grads: str, options: LayerOptions, output: Output, workers: Workers
) -> Result:
    start = Result("conv-stat", CONV_COLUMNS, heading=["grads^T @ patches / samples"])
    return _statistic(start, patches, grads, 1, GroupLayout.DENSE, options, output, workers)


def grouped(
    inputs: str,
    grads: str,
    groups: int,
    layout: GroupLayout,
    options: LayerOptions,
    output: Output,
    workers: Workers,
) -> Result:
    heading = [f"grads^T @ input / samples for each group, in the {layout} layout"]
    start = Result(
        "grouped", GROUPED_COLUMNS, {"groups": groups, "layout": layout}, heading=heading
    )
    return _statistic(start, inputs, grads, groups, layout, options, output, workers)


def _statistic(
    start: Result,
    inputs: str,
    grads: str,
    groups: int,
    layout: GroupLayout,
    options: LayerOptions,
    output: Output,
    workers: Workers,
) -> Result:
    with Sources(options.raw) as opened:
        layer, snapshots, arrays, given, heading = open_layer(
            opened, inputs, grads, options._replace(groups=groups)
        )
        writer = Writer(output, ["result"], snapshots)
        mean = workers.total(layer.cross_tasks()).terms[0] / layer.samples
        remarks = on_padding(layer, workers)
    values = narrow(arrange(mean, layout), output.result_type(arrays))
    row = {
        "samples": layer.samples,
        "groups": groups,
        "in_features": groups * layer.group_in,
        "out_features": groups * layer.group_out,
        "in_channels": layer.in_channels,
        "bias": layer.has_bias,
        "frobenius": frobenius(mean),
    }
    parameters = {**start.parameters, **given, "samples": layer.samples}
    heading = [*start.heading, *heading, f"result: {dims(values.shape)} {values.dtype}"]
    result = replace(start, parameters=parameters, rows=[row], remarks=remarks, heading=heading)
    return writer.save(result, {"result": values})
