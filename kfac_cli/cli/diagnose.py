"""The commands that report on arrays."""

from functools import partial

from kfac_cli.cli.options import Sources
from kfac_cli.cli.view import show
from kfac_cli.commands.measure.options import ConditionOptions, InspectOptions, SpectrumOptions
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE


def inspect(sources: Sources, options: InspectOptions, view: Viewing) -> int:
    """List every array with its shape, type and norms.

    \b
    Formula: norm = ||M||_F, asymmetry = ||M - M^T||_F / ||M||_F
    Shapes:  any. It reads each array once and takes no eigenvalues.
    Example: kfac inspect checkpoint.pt --select 'conv*'
    """
    from kfac_cli.commands.measure import inspect as command

    return show(view, command.COLUMNS, partial(command.inspect, sources, options, COMMAND_LINE))


def condition(sources: Sources, options: ConditionOptions, view: Viewing) -> int:
    """The condition number of each factor or layer.

    \b
    Formula: largest / smallest singular value of M + L I, or of the damped
             G (x) A with --layers
    Shapes:  square matrices [d, d] and stacks [k, d, d]; [m, n] if named.
    Example: kfac condition factors.h5 --damping 1e-3 --max-condition 1e6
    """
    from kfac_cli.commands.measure import condition as command

    return show(view, command.COLUMNS, partial(command.condition, sources, options, COMMAND_LINE))


def spectrum(sources: Sources, options: SpectrumOptions, view: Viewing) -> int:
    """All the eigenvalues of each factor or layer.

    \b
    Formula: rank = eigenvalues above the noise floor, effective rank =
             trace / largest, logdet = sum(log(eigenvalue + L))
    Shapes:  [d, d] or [k, d, d]. -o saves each factor's eigenvalues [d].
    Example: kfac spectrum factors.h5 --damping 1e-3 --plot spectra.png
    """
    from kfac_cli.commands.measure import spectrum as command

    run = partial(command.spectrum, sources, options, COMMAND_LINE)
    return show(view, command.COLUMNS, run, options.output)
