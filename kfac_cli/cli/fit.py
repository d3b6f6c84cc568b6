"""The command that says what an implementation applied."""

from functools import partial
from typing import Annotated

from typer import Argument

from kfac_cli.cli.view import show
from kfac_cli.commands.fit.options import FitOptions
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE


def fit_update(
    *,
    grad: Annotated[str, Argument(metavar="GRAD", help="The gradient of the layer's weight.")],
    update: Annotated[str, Argument(metavar="UPDATE", help="What an implementation made of it.")],
    layer: Annotated[str, Argument(metavar="LAYER|A", help="One layer, one matrix H, or A.")],
    g: Annotated[str | None, Argument(metavar="[G]", help="G, after A.")] = None,
    options: FitOptions,
    view: Viewing,
) -> int:
    """The damping mode, damping and exponent that made an update.

    \b
    Formula: UPDATE = scale * (damped layer)^exponent applied to GRAD
    Shapes:  those of `precondition`, and UPDATE has the shape of GRAD.
    Exit:    0 if a mode other than none fits with a negative exponent, else 1.
    Example: kfac fit-update grad.npy my_update.npy f.h5:conv1
    """
    from kfac_cli.commands.fit import command, report

    run = partial(command.fit_update, grad, update, layer, g, options, COMMAND_LINE)
    return show(view, report.COLUMNS, run)
