"""The commands that make new arrays from factors."""

from functools import partial
from typing import Annotated

from typer import Argument

from kfac_cli.cli.view import show
from kfac_cli.commands.transform.options import PreconditionOptions, RegularizeOptions
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE


def regularize(
    source: Annotated[str, Argument(metavar="SOURCE", help="FILE, FILE:NAME, a folder or -.")],
    options: RegularizeOptions,
    view: Viewing,
) -> int:
    """Damp factors and clamp their eigenvalues.

    \b
    Formula: Q clamp(w) Q^T, where (M + M^T) / 2 + L I = Q diag(w) Q^T. The
             bounds hold for the file as written.
    Shapes:  [d, d] or [k, d, d]. Other arrays are copied.
    Example: kfac regularize factors.h5 --max-condition 1e6 -o fixed.h5
    """
    from kfac_cli.commands.transform import regularize as command

    run = partial(command.regularize, source, options, COMMAND_LINE)
    return show(view, command.COLUMNS, run, options.output)


def precondition(
    *,
    grad: Annotated[str, Argument(metavar="GRAD", help="The gradient of the layer's weight.")],
    layer: Annotated[str, Argument(metavar="LAYER|A", help="One layer, one matrix H, or A.")],
    g: Annotated[str | None, Argument(metavar="[G]", help="G, after A.")] = None,
    options: PreconditionOptions,
    view: Viewing,
) -> int:
    """The K-FAC update of a layer's gradient.

    \b
    Formula: G^-1 @ grad @ A^-1, with the layer damped as --damping-mode says;
             under ekfac, QG ((QG^T grad QA) / (lam + L)) QA^T
    Shapes:  grad [out, in] or [out, c, kh, kw], A [in, in] and G [out, out], or
             stacks by group. H acts on grad's last axis, or else on its first.
             The result has the shape of grad.
    Example: kfac precondition grad.npy f.h5:conv1 --damping 1e-3 -o update.npy
    """
    from kfac_cli.commands.transform import precondition as command

    run = partial(command.precondition, grad, layer, g, options, COMMAND_LINE)
    return show(view, command.COLUMNS, run, options.output)
