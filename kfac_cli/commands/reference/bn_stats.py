"""`bn-stats`: each channel's mean and biased variance, and with gradients its curvature."""

from collections.abc import Sequence

import numpy as np

from kfac_cli.commands.reference.layer import describe_input, open_partners, require_filled
from kfac_cli.commands.reference.options import BnStatsOptions
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.arrays import Floats
from kfac_cli.numerics.precision import narrow
from kfac_cli.output.writer import Writer, destination_of, written_type
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.factors import require_grad_scale
from kfac_cli.samples.moments import moment_tasks
from kfac_cli.samples.norms import CURVATURE, ByChannel, NormSamples, norm_batch
from kfac_cli.samples.pairing import channel_samples
from kfac_cli.sources.opening import Sources
from kfac_cli.spelling import option
from kfac_cli.text import count, some

COLUMNS = Column("channel", "channel"), Column("mean", "mean"), Column("var", "var")
# Where each of a row's further keys lies in its channel's F.
ENTRIES = {"scale_scale": (0, 0), "scale_shift": (0, 1), "shift_shift": (1, 1)}
CURVATURE_COLUMNS = (*COLUMNS, *(Column(key, key) for key in ENTRIES))


def columns(options: BnStatsOptions) -> Sequence[Column]:
    """Return the keys of a row, of which there are more with gradients."""
    return COLUMNS if options.grads is None else CURVATURE_COLUMNS


def bn_stats(inputs: str, options: BnStatsOptions, runtime: Runtime) -> Result:
    """Return a row for each channel of `inputs`, and save mean [C] and var [C] if asked to.

    The variance is mean((x - mean)^2) + eps, as batch normalisation takes it in training. With
    gradients there is also the curvature F [C, 2, 2] of the scale and the shift.
    """
    _require_usable_scale(options)
    workers = Workers(options.jobs, runtime=runtime)
    with Sources(options.raw) as sources:
        input_files = sources.batches(inputs, "inputs")
        grad_files = []
        if options.grads is not None:
            grad_files = open_partners(sources, inputs, len(input_files), options.grads, "grads")
        arrays = [snapshot.single().array for snapshot in input_files]
        grads = [snapshot.single().array for snapshot in grad_files]
        samples = [channel_samples(array, options.channel_axis) for array in arrays]
        batches = [
            norm_batch(batch.array, batch_grads, batch.axis)
            for batch, batch_grads in zip(samples, grads, strict=False)
        ]
        require_filled(arrays)
        names = _saved_names(options)
        writer = Writer(options, names, [*input_files, *grad_files])

        moments = workers.total(moment_tasks(samples))
        mean = narrow(moments.mean, "float64", "the mean")
        var = narrow(moments.squares / moments.count + options.eps, "float64", "the variance")
        computed = {"mean": mean, "var": var}
        layer = NormSamples(batches, ByChannel(mean, var)) if batches else None
        if layer:
            curvature = layer.curvature(workers.total, options.grad_scale)
            computed[CURVATURE] = narrow(curvature, "float64", CURVATURE)

    parameters: Row = {
        "eps": options.eps,
        "channel_axis": options.channel_axis,
        "samples": moments.count,
    }
    heading = [
        f"mean, and var = mean((x - mean)^2) + {options.eps:g}, over {moments.count} samples",
        describe_input(inputs, arrays),
    ]
    remarks: list[Remark] = []
    if layer and options.grads:
        parameters |= {"grad_scale": options.grad_scale, "examples": layer.examples}
        heading += [_formula(layer, options.grad_scale), describe_input(options.grads, grads)]
        remarks = _constant_channels(var)
    result = Result("bn-stats", columns(options), parameters, _rows(computed), remarks, heading)

    saved = {"result": np.stack([mean, var])} if names == ["result"] else computed
    dtype = written_type(options, [*arrays, *grads])
    items = ((name, narrow(values, dtype, name)) for name, values in saved.items())
    return writer.stream(result, items)


def _require_usable_scale(options: BnStatsOptions) -> None:
    """Raise if the gradients' scale is 0 or not finite, or there are no gradients to scale."""
    require_grad_scale(options.grad_scale)
    if options.grads is None and options.grad_scale != 1:
        raise InvalidParameterError(f"{option('grad_scale')} needs {option('grads')}.")


def _saved_names(options: BnStatsOptions) -> list[str]:
    """Return the names of the arrays to save. A .npy holds one, with mean and var as its rows."""
    if options.grads is not None:
        return ["mean", "var", CURVATURE]
    destination = destination_of(options)
    if destination is not None and destination.kind == "npy":
        return ["result"]
    return ["mean", "var"]


def _rows(computed: dict[str, Floats]) -> list[Row]:
    """Return a row for each channel, from `mean`, `var` and perhaps the curvature."""
    rows = []
    for channel, (mean, var) in enumerate(zip(computed["mean"], computed["var"], strict=True)):
        row = {"channel": channel, "mean": float(mean), "var": float(var)}
        if CURVATURE in computed:
            for key, entry in ENTRIES.items():
                row[key] = float(computed[CURVATURE][channel][entry])
        rows.append(row)
    return rows


def _formula(layer: NormSamples, grad_scale: float) -> str:
    """Return the heading's line on the curvature."""
    formula = (
        f"F = mean_n [u, w]^T [u, w] over {count(layer.examples, 'example')}, "
        "with u = sum_t g xhat and w = sum_t g"
    )
    if grad_scale != 1:
        formula += f", for g = {grad_scale:g} * grads"
    return formula


def _constant_channels(var: Floats) -> list[Remark]:
    """Return a warning for the channels whose xhat is 0 / 0, if there are any."""
    channels = [str(channel) for channel in np.flatnonzero(var == 0)]
    if not channels:
        return []
    text = (
        f"xhat is taken as 0 in {count(len(channels), 'channel')} with a variance of 0 "
        f"({some(channels)}). Give the layer's {option('eps')}."
    )
    return [Message("warning", text)]
