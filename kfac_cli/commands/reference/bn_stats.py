"""`bn-stats`: each channel's mean and biased variance."""

import numpy as np

from kfac_cli.commands.reference.layer import describe_input, require_filled
from kfac_cli.commands.reference.options import BnStatsOptions
from kfac_cli.numerics.precision import narrow
from kfac_cli.output.writer import Writer, destination_of, written_type
from kfac_cli.report.content import Column
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.moments import moment_tasks
from kfac_cli.samples.pairing import channel_samples
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.opening import Sources

COLUMNS = Column("channel", "channel"), Column("mean", "mean"), Column("var", "var")


def bn_stats(inputs: str, options: BnStatsOptions, runtime: Runtime) -> Result:
    """Return a row for each channel of `inputs`, and save mean [C] and var [C] if asked to.

    The variance is mean((x - mean)^2) + eps, as batch normalisation takes it in training.
    """
    with Sources(options.raw) as sources:
        snapshots = [sources.at(address) for address in resolve(inputs)]
        arrays = [snapshot.single().array for snapshot in snapshots]
        batches = [channel_samples(array, options.channel_axis) for array in arrays]
        require_filled(arrays)
        # A .npy holds one array, so there the two are its rows.
        destination = destination_of(options)
        stacked = destination is not None and destination.kind == "npy"
        writer = Writer(options, ["result"] if stacked else ["mean", "var"], snapshots)
        moments = Workers(options.jobs, runtime=runtime).total(moment_tasks(batches))
    mean = narrow(moments.mean, "float64", "the mean")
    var = narrow(moments.squares / moments.count + options.eps, "float64", "the variance")

    rows = [
        {"channel": channel, "mean": float(mean[channel]), "var": float(var[channel])}
        for channel in range(len(mean))
    ]
    parameters = {
        "eps": options.eps,
        "channel_axis": options.channel_axis,
        "samples": moments.count,
    }
    heading = [
        f"mean, and var = mean((x - mean)^2) + {options.eps:g}, over {moments.count} samples",
        describe_input(inputs, arrays),
    ]
    result = Result("bn-stats", COLUMNS, parameters, rows, heading=heading)
    saved = {"result": np.stack([mean, var])} if stacked else {"mean": mean, "var": var}
    dtype = written_type(options, arrays)
    items = ((name, narrow(values, dtype, name)) for name, values in saved.items())
    return writer.stream(result, items)
