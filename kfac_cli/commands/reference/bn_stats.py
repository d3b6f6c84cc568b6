"""`bn-stats`: each channel's mean and biased variance."""

import numpy as np

from kfac_cli.commands.reference.samples import describe_input, require_samples
from kfac_cli.errors import require_range
from kfac_cli.numerics.precision import narrow
from kfac_cli.output.writer import Output, Writer
from kfac_cli.report.content import Column
from kfac_cli.report.result import Result
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.moments import moment_tasks
from kfac_cli.samples.pairing import channel_samples
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.opening import Sources

COLUMNS = Column("channel", "channel"), Column("mean", "mean"), Column("var", "var")


def bn_stats(
    text: str, eps: float, channel_axis: int | None, raw: bool, output: Output, workers: Workers
) -> Result:
    require_range("eps", eps, 0)
    with Sources(raw) as opened:
        snapshots = [opened.at(address) for address in resolve(text)]
        arrays = [snapshot.single().array for snapshot in snapshots]
        batches = [channel_samples(array, channel_axis) for array in arrays]
        require_samples(arrays)
        as_rows = (destination := output.destination()) and destination.kind == "npy"
        writer = Writer(output, ["result"] if as_rows else ["mean", "var"], snapshots)
        moments = workers.total(moment_tasks(batches))
    mean = narrow(moments.mean, "float64", "the mean")
    var = narrow(moments.squares / moments.count + eps, "float64", "the variance")
    parameters = {"eps": eps, "channel_axis": channel_axis, "samples": moments.count}
    formula = f"mean, and var = mean((x - mean)^2) + {eps:g}, over {moments.count} samples"
    rows = [{"channel": i, "mean": float(m), "var": float(var[i])} for i, m in enumerate(mean)]
    result = Result(
        "bn-stats", COLUMNS, parameters, rows, (), [formula, describe_input(text, arrays)]
    )
    saved = {"result": np.stack([mean, var])} if as_rows else {"mean": mean, "var": var}
    dtype = output.result_type(arrays)
    return writer.stream(result, ((name, narrow(v, dtype, name)) for name, v in saved.items()))
