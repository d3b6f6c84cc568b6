"""`conv-stat` and `grouped`: the mean over samples of g a^T."""

from kfac_cli.choices import GroupLayout
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.samples import LayerOptions, OpenLayer, open_layer
from kfac_cli.core.precision import narrow
from kfac_cli.core.statistics import arrange
from kfac_cli.core.survey import frobenius
from kfac_cli.report import Column, Report, Row
from kfac_cli.text import dims
from kfac_cli.workers import Workers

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
) -> Report:
    report = Report("conv-stat", CONV_COLUMNS, heading=["grads^T @ patches / samples"])
    opened = open_layer(patches, grads, options, 1, report)
    row = _statistic(opened, GroupLayout.DENSE, output, workers, report)
    report.rows.append(
        row | {"in_channels": opened.layer.in_channels, "bias": opened.layer.has_bias}
    )
    return report


def grouped(
    inputs: str,
    grads: str,
    groups: int,
    layout: GroupLayout,
    options: LayerOptions,
    output: Output,
    workers: Workers,
) -> Report:
    report = Report("grouped", GROUPED_COLUMNS, {"groups": groups, "layout": layout})
    report.heading.append(f"grads^T @ input / samples for each group, in the {layout} layout")
    opened = open_layer(inputs, grads, options, groups, report)
    report.rows.append(_statistic(opened, layout, output, workers, report) | {"groups": groups})
    return report


def _statistic(
    opened: OpenLayer, layout: GroupLayout, output: Output, workers: Workers, report: Report
) -> Row:
    layer, writer = opened.layer, Writer(output, ["result"], opened.sources, report)
    mean = workers.total(layer.cross_tasks()).terms[0] / layer.samples
    result = narrow(arrange(mean, layout), output.result_type(opened.arrays))
    report.parameters["samples"] = layer.samples
    report.heading.append(f"result: {dims(result.shape)} {result.dtype}")
    writer.save({"result": result})
    return {
        "samples": layer.samples,
        "in_features": layer.groups * layer.group_in,
        "out_features": layer.groups * layer.group_out,
        "frobenius": frobenius(mean),
    }
