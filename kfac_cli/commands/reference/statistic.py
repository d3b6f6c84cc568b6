"""`conv-stat` and `grouped`: the mean over samples of g a^T."""

from dataclasses import replace

from kfac_cli.choices import GroupLayout
from kfac_cli.commands.reference.caveats import masked_gradient
from kfac_cli.commands.reference.layer import open_layer
from kfac_cli.commands.reference.options import ConvStatOptions, GroupedOptions
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import narrow
from kfac_cli.output.writer import Writer, written_type
from kfac_cli.report.content import Column
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.statistics import arrange
from kfac_cli.sources.opening import Sources
from kfac_cli.text import dims

CONV_COLUMNS = (
    Column("samples", "samples"),
    Column("in_features", "in features"),
    Column("out_features", "out features"),
    Column("in_channels", "in channels"),
    Column("bias", "bias column"),
    Column("frobenius", "Frobenius norm"),
)
GROUPED_COLUMNS = (
    Column("samples", "samples"),
    Column("groups", "groups"),
    Column("in_features", "in features"),
    Column("out_features", "out features"),
    Column("frobenius", "Frobenius norm"),
)


def conv_stat(patches: str, grads: str, options: ConvStatOptions, runtime: Runtime) -> Result:
    """Return a row that describes mean(g a^T) [out, in], and save that matrix if asked to."""
    header = Result("conv-stat", CONV_COLUMNS, heading=["grads^T @ patches / samples"])
    return _statistic(header, patches, grads, options, runtime)


def grouped(inputs: str, grads: str, options: GroupedOptions, runtime: Runtime) -> Result:
    """Do as `conv_stat` does for each group, and join the matrices as `options.layout` says."""
    parameters = {"groups": options.groups, "layout": options.layout}
    heading = [f"grads^T @ input / samples for each group, in the {options.layout} layout"]
    header = Result("grouped", GROUPED_COLUMNS, parameters, heading=heading)
    return _statistic(header, inputs, grads, options, runtime, options.groups, options.layout)


def _statistic(
    header: Result,
    inputs: str,
    grads: str,
    options: ConvStatOptions,
    runtime: Runtime,
    groups: int = 1,
    layout: GroupLayout = GroupLayout.DENSE,
) -> Result:
    """Work out and save the statistic. Return `header`, the command's empty result, filled in."""
    workers = Workers(options.jobs, options.scheduler, runtime)
    with Sources(options.raw) as sources:
        opened = open_layer(sources, inputs, grads, options, groups)
        layer = opened.samples
        writer = Writer(options, ["result"], opened.snapshots)
        dtype = written_type(options, opened.arrays)
        mean = layer.cross_sum(workers.total, dtype) / layer.samples
        remarks = masked_gradient(layer, workers.total)
    values = narrow(arrange(mean, layout), dtype)
    row = {
        "samples": layer.samples,
        "groups": groups,
        "in_features": groups * layer.group_in,
        "out_features": groups * layer.group_out,
        "in_channels": layer.in_channels,
        "bias": layer.has_bias,
        "frobenius": frobenius(mean),
    }
    parameters = {**header.parameters, **opened.parameters, "samples": layer.samples}
    heading = [*header.heading, *opened.heading, f"result: {dims(values.shape)} {values.dtype}"]
    result = replace(header, parameters=parameters, rows=[row], remarks=remarks, heading=heading)
    return writer.save(result, {"result": values})
