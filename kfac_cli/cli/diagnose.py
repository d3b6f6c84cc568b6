"""The commands that report on arrays."""

from functools import partial
from typing import Annotated

from typer import Option

from kfac_cli.cli.groups import keywords
from kfac_cli.cli.options import (
    Cluster,
    Dampings,
    Layers,
    NamesFile,
    Selecting,
    Sources,
    Writing,
)
from kfac_cli.cli.view import show
from kfac_cli.commands.measure.options import InspectOptions
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE

Limit = Annotated[
    float | None, Option(metavar="K", help="Exit 1 if a condition number is above K.")
]


def inspect(sources: Sources, options: InspectOptions, view: Viewing) -> int:
    """List every array with its shape, type and norms.

    \b
    Formula: norm = ||M||_F, asymmetry = ||M - M^T||_F / ||M||_F
    Shapes:  any. It reads each array once and takes no eigenvalues.
    Example: kfac inspect checkpoint.pt --select 'conv*'
    """
    from kfac_cli.commands.measure import inspect as command

    return show(view, command.COLUMNS, lambda: command.inspect(sources, options, COMMAND_LINE))


def condition(
    *,
    sources: Sources,
    damped: Dampings,
    max_condition: Limit = None,
    layers: Layers = False,
    names: NamesFile = None,
    selection: Selecting,
    view: Viewing,
    workers: Cluster,
) -> int:
    """The condition number of each factor or layer.

    \b
    Formula: largest / smallest singular value of M + L I, or of the damped
             G (x) A with --layers
    Shapes:  square matrices [d, d] and stacks [k, d, d]; [m, n] if named.
    Example: kfac condition factors.h5 --damping 1e-3 --max-condition 1e6
    """
    from kfac_cli.commands.measure import condition as command

    given = keywords(
        selection,
        damped,
        jobs=workers.jobs,
        scheduler=workers.scheduler,
        names=names,
        layers=layers,
    )
    run = partial(command.condition, *sources, max_condition=max_condition, **given)
    return show(view, command.COLUMNS, run)


def spectrum(
    *,
    sources: Sources,
    damped: Dampings,
    layers: Layers = False,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw the spectra in a .png, .svg or .pdf.")
    ] = None,
    names: NamesFile = None,
    selection: Selecting,
    output: Writing,
    view: Viewing,
    workers: Cluster,
) -> int:
    """All the eigenvalues of each factor or layer.

    \b
    Formula: rank = eigenvalues above the noise floor, effective rank =
             trace / largest, logdet = sum(log(eigenvalue + L))
    Shapes:  [d, d] or [k, d, d]. -o saves each factor's eigenvalues [d].
    Example: kfac spectrum factors.h5 --damping 1e-3 --plot spectra.png
    """
    from kfac_cli.commands.measure import spectrum as command

    given = keywords(
        selection, output, damped, jobs=workers.jobs, scheduler=workers.scheduler, names=names
    )
    run = partial(command.spectrum, *sources, layers=layers, plot=plot, **given)
    return show(view, command.COLUMNS, run, output.output)
