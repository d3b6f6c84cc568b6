"""`bn-stats`: each channel's mean and biased variance."""

import numpy as np

from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.samples import describe_input, require_samples
from kfac_cli.core.batch import channel_samples
from kfac_cli.core.precision import narrow
from kfac_cli.core.statistics import moment_tasks
from kfac_cli.errors import require_range
from kfac_cli.io.address import resolve
from kfac_cli.io.source import open_address
from kfac_cli.report import Column, Report
from kfac_cli.workers import Workers

COLUMNS = Column("channel", "channel"), Column("mean", "mean"), Column("var", "var")


def bn_stats(
    text: str, eps: float, channel_axis: int | None, raw: bool, output: Output, workers: Workers
) -> Report:
    require_range("--eps", eps, 0)
    report = Report("bn-stats", COLUMNS, {"eps": eps, "channel_axis": channel_axis})
    sources = [open_address(address, raw) for address in resolve(text)]
    arrays = [source.single().array for source in sources]
    batches = [channel_samples(array, channel_axis) for array in arrays]
    require_samples(arrays)
    destination = output.destination()
    as_rows = destination and destination.kind == "npy"
    writer = Writer(output, ["result"] if as_rows else ["mean", "var"], sources, report)

    moments = workers.total(moment_tasks(batches))
    mean = narrow(moments.mean, "float64", "the mean")
    var = narrow(moments.squares / moments.count + eps, "float64", "the variance")
    report.parameters["samples"] = moments.count
    report.heading += [
        f"mean, and var = mean((x - mean)^2) + {eps:g}, over {moments.count} samples",
        describe_input(text, arrays),
    ]
    report.rows += [
        {"channel": channel, "mean": m, "var": v}
        for channel, (m, v) in enumerate(zip(mean.tolist(), var.tolist(), strict=True))
    ]
    results = {"result": np.stack([mean, var])} if as_rows else {"mean": mean, "var": var}
    dtype = output.result_type(arrays)
    writer.stream(writer.result(name, narrow(v, dtype, name)) for name, v in results.items())
    return report
