"""The commands that stream over samples."""

from typing import Annotated

from typer import Argument, Option

from kfac_cli.choices import Approximation, GroupLayout, Normalize
from kfac_cli.cli.options import (
    ChannelAxis,
    Cluster,
    Cores,
    LayerShape,
    Modules,
    Raw,
    Writing,
)
from kfac_cli.cli.view import show
from kfac_cli.errors import InvalidParameterError
from kfac_cli.options.groups import Viewing

Input = Annotated[str, Argument(metavar="INPUT", help="The layer's inputs, or a quoted glob.")]
Grads = Annotated[str, Argument(metavar="GRADS", help="The gradients of the layer's outputs.")]
Recorded = Annotated[
    str, Argument(metavar="RECORDING|INPUT", help="A recording, or else the layer's inputs.")
]
OptionalGrads = Annotated[
    str | None, Argument(metavar="[GRADS]", help="After INPUT: the gradients of its outputs.")
]
Groups = Annotated[int, Option(metavar="N", help="The number of groups of contiguous channels.")]


def conv_stat(
    patches: Annotated[str, Argument(metavar="PATCHES", help="Patches, or activations.")],
    grads: Grads,
    layer: LayerShape,
    output: Writing,
    view: Viewing,
    workers: Cluster,
) -> int:
    """The mean product of a layer's gradients and patches.

    \b
    Formula: grads^T @ patches / samples
    Shapes:  [samples, in] and [samples, out] give [out, in]. They may also be
             [N, T, features], [N, features, T] or, with --kernel, [N, C, ...].
    Example: kfac conv-stat patches.npy grads.npy --kernel 3x3 -o stat.npy
    """
    from kfac_cli.commands.reference import statistic

    return show(
        view,
        statistic.CONV_COLUMNS,
        lambda: statistic.conv_stat(patches, grads, layer, output, workers),
        output.output,
    )


def grouped(
    *,
    input: Input,
    grads: Grads,
    groups: Groups,
    layout: Annotated[GroupLayout, Option(help="The shape of the result.")] = GroupLayout.DENSE,
    layer: LayerShape,
    output: Writing,
    view: Viewing,
    workers: Cluster,
) -> int:
    """conv-stat for each group of a grouped convolution.

    \b
    Formula: grads[:, group]^T @ input[:, group] / samples
    Shapes:  [samples, in] and [samples, out] give block-diagonal [out, in]
             (dense), [out, in / groups] (weight) or [in, out] (in-out).
    Example: kfac grouped input.npy grads.npy --groups 2 --layout weight
    """
    from kfac_cli.commands.reference import statistic

    return show(
        view,
        statistic.GROUPED_COLUMNS,
        lambda: statistic.grouped(input, grads, groups, layout, layer, output, workers),
        output.output,
    )


def bn_stats(
    *,
    input: Input,
    eps: Annotated[float, Option(metavar="E", help="Added to the variance.")] = 0.0,
    channel_axis: ChannelAxis = None,
    raw: Raw = False,
    output: Writing,
    view: Viewing,
    workers: Cores,
) -> int:
    """Each channel's mean and variance, as batch norm takes them.

    \b
    Formula: mean = sum(x) / samples, var = sum((x - mean)^2) / samples + eps
    Shapes:  [samples, C] or [N, C, H, W] gives mean [C] and var [C], which a
             .npy holds as two rows.
    Example: kfac bn-stats input.npy --eps 1e-5 -o stats.h5
    """
    from kfac_cli.commands.reference import bn_stats as command

    return show(
        view,
        command.COLUMNS,
        lambda: command.bn_stats(input, eps, channel_axis, raw, output, workers),
        output.output,
    )


def factors(
    *,
    input: Recorded,
    grads: OptionalGrads = None,
    groups: Groups = 1,
    normalize: Annotated[Normalize, Option(help="What to divide by.")] = Normalize.SAMPLES,
    grad_scale: Annotated[
        float, Option(metavar="S", help="Multiply the gradients first: N for a mean loss.")
    ] = 1.0,
    approximation: Annotated[
        Approximation, Option(help="What a sample is: a position, or a whole example.")
    ] = Approximation.EXPAND,
    ekfac: Annotated[
        bool, Option("--ekfac", help="Also QA, QG and the corrected eigenvalues.")
    ] = False,
    layer: LayerShape,
    modules: Modules,
    output: Writing,
    view: Viewing,
    workers: Cluster,
) -> int:
    """The Kronecker factors A and G of a layer, or of a whole recording.

    \b
    Formula: A = sum(a a^T) / (N T), and G = sum(g g^T) over N T (samples) or
             over N (examples). With none, both are plain sums.
    Shapes:  inputs as for conv-stat give A [in, in] and G [out, out], or stacks
             with --groups. g is the gradient of the summed loss.
    Example: kfac factors acts.npy grads.npy --kernel 3 --bias -o f.h5:conv1
             kfac factors step.h5 --normalize examples -o reference.h5
    """
    from kfac_cli.commands.reference import factors as command
    from kfac_cli.samples.factors import Method

    method = Method(normalize, grad_scale, approximation, ekfac)
    layer = layer._replace(groups=groups)
    _require_recording(grads, modules)
    return show(
        view,
        command.COLUMNS,
        lambda: (
            command.recorded_factors(input, method, layer, modules, output, workers)
            if grads is None
            else command.factors(input, grads, method, layer, output, workers)
        ),
        output.output,
    )


def fisher(
    *,
    input: Recorded,
    grads: OptionalGrads = None,
    groups: Groups = 1,
    layer: LayerShape,
    modules: Modules,
    view: Viewing,
    workers: Cores,
) -> int:
    """How far K-FAC and its kin are from a layer's empirical Fisher.

    \b
    Formula: |approximation - F| / |F|, with F = mean_n vec(D[n]) vec(D[n])^T
             and D[n] example n's gradient. F is never formed.
    Shapes:  a recording, or two arrays as for factors.
    Example: kfac fisher step.h5 --select 'blocks.0.*'
    """
    from kfac_cli.commands.reference import fisher as command

    layer = layer._replace(groups=groups)
    _require_recording(grads, modules)
    return show(
        view,
        command.COLUMNS,
        lambda: (
            command.recorded_fisher(input, layer, modules, workers)
            if grads is None
            else command.fisher(input, grads, layer, workers)
        ),
    )


def _require_recording(grads: str | None, modules: Modules) -> None:
    if grads is not None and (modules.select or modules.exclude):
        raise InvalidParameterError("--select and --exclude choose among a recording's modules.")
