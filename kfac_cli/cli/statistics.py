"""The commands that stream over samples."""

from functools import partial
from typing import Annotated

from typer import Argument

from kfac_cli.cli.view import show
from kfac_cli.commands.reference.options import (
    BnStatsOptions,
    ConvStatOptions,
    FactorsOptions,
    FisherOptions,
    GroupedOptions,
)
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE

Patches = Annotated[str, Argument(metavar="PATCHES", help="Patches, or activations.")]
Input = Annotated[str, Argument(metavar="INPUT", help="The layer's inputs, or a quoted glob.")]
Grads = Annotated[str, Argument(metavar="GRADS", help="The gradients of the layer's outputs.")]
Recorded = Annotated[
    str, Argument(metavar="RECORDING|INPUT", help="A recording, or else the layer's inputs.")
]
OptionalGrads = Annotated[
    str | None, Argument(metavar="[GRADS]", help="After INPUT: the gradients of its outputs.")
]


def conv_stat(patches: Patches, grads: Grads, options: ConvStatOptions, view: Viewing) -> int:
    """The mean product of a layer's gradients and patches.

    \b
    Formula: grads^T @ patches / samples
    Shapes:  [samples, in] and [samples, out] give [out, in]. They may also be
             [N, T, features], [N, features, T] or, with --kernel, [N, C, ...].
    Example: kfac conv-stat patches.npy grads.npy --kernel 3x3 -o stat.npy
    """
    from kfac_cli.commands.reference import statistic

    run = partial(statistic.conv_stat, patches, grads, options, COMMAND_LINE)
    return show(view, statistic.CONV_COLUMNS, run, options.output)


def grouped(input: Input, grads: Grads, options: GroupedOptions, view: Viewing) -> int:
    """conv-stat for each group of a grouped convolution.

    \b
    Formula: grads[:, group]^T @ input[:, group] / samples
    Shapes:  [samples, in] and [samples, out] give block-diagonal [out, in]
             (dense), [out, in / groups] (weight) or [in, out] (in-out).
    Example: kfac grouped input.npy grads.npy --groups 2 --layout weight
    """
    from kfac_cli.commands.reference import statistic

    run = partial(statistic.grouped, input, grads, options, COMMAND_LINE)
    return show(view, statistic.GROUPED_COLUMNS, run, options.output)


def bn_stats(input: Input, options: BnStatsOptions, view: Viewing) -> int:
    """Each channel's mean and variance, and with --grads its curvature.

    \b
    Formula: mean = sum(x) / samples, var = sum((x - mean)^2) / samples + eps
             F = mean_n [u, w]^T [u, w], with u = sum_t g xhat, w = sum_t g
    Shapes:  [samples, C] or [N, C, H, W] gives mean [C] and var [C], which a
             .npy holds as two rows. F is [C, 2, 2].
    Example: kfac bn-stats input.npy --eps 1e-5 -o stats.h5
    """
    from kfac_cli.commands.reference import bn_stats as command

    run = partial(command.bn_stats, input, options, COMMAND_LINE)
    return show(view, command.columns(options), run, options.output)


def factors(
    input: Recorded, grads: OptionalGrads = None, *, options: FactorsOptions, view: Viewing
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

    run = partial(command.factors, input, grads, options, COMMAND_LINE)
    return show(view, command.COLUMNS, run, options.output)


def fisher(
    input: Recorded, grads: OptionalGrads = None, *, options: FisherOptions, view: Viewing
) -> int:
    """How far K-FAC and its kin are from a layer's Fisher.

    \b
    Formula: |approximation - F| / |F|, with F = mean_n vec(D[n]) vec(D[n])^T
             and D[n] example n's gradient. F is never formed. It is the
             Fisher that was recorded: empirical, exact or sampled.
    Shapes:  a recording, or two arrays as for factors.
    Example: kfac fisher step.h5 --select 'blocks.0.*'
    """
    from kfac_cli.commands.reference import fisher as command

    run = partial(command.fisher, input, grads, options, COMMAND_LINE)
    return show(view, command.COLUMNS, run)
