"""The commands that report on arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NoReturn

from typer import Argument, Option

from kfac_cli.choices import Format
from kfac_cli.cli.groups import keywords
from kfac_cli.cli.options import (
    Cluster,
    Cores,
    Dampings,
    Gating,
    Layers,
    NamesFile,
    Selecting,
    Sources,
    Viewing,
    Writing,
)
from kfac_cli.cli.view import Display, print_last_good
from kfac_cli.errors import KfacError
from kfac_cli.report.result import Column, Result

Limit = Annotated[
    float | None, Option(metavar="K", help="Exit 1 if a condition number is above K.")
]


def inspect(sources: Sources, selection: Selecting, view: Viewing) -> int:
    """List every array with its shape, type and norms.

    \b
    Formula: norm = ||M||_F, asymmetry = ||M - M^T||_F / ||M||_F
    Shapes:  any. It reads each array once and takes no eigenvalues.
    Example: kfac inspect checkpoint.pt --select 'conv*'
    """
    from kfac_cli.commands.measure import inspect as command

    return view.show(command.COLUMNS, lambda: command.inspect(*sources, **selection._asdict()))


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

    given = keywords(selection, workers, damped, names=names, layers=layers)
    run = partial(command.condition, *sources, max_condition=max_condition, **given)
    return view.show(command.COLUMNS, run)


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

    given = keywords(selection, output, workers, damped, names=names)
    run = partial(command.spectrum, *sources, layers=layers, plot=plot, **given)
    return view.show(command.COLUMNS, run, output.output)


def check(
    *,
    sources: Sources,
    damped: Dampings,
    max_condition: Limit = None,
    allow_empty: Annotated[
        bool | None,
        Option(
            "--allow-empty/--no-allow-empty",
            help="Pass with no factor to judge, if nothing holds NaN or Inf.",
        ),
    ] = None,
    gate: Gating,
    names: NamesFile = None,
    selection: Selecting,
    view: Viewing,
    workers: Cluster,
) -> int:
    """Name the sick layers, the likely cause and the fix.

    \b
    Errors:   non-finite, missing, asymmetric, indefinite, zero, not-orthogonal,
              wrong-basis, wrong-eigenvalues, wrong-inverse, not-invertible,
              max-condition. They exit 1.
    Warnings: damping-in-noise, flat, low-precision, singular.
    Formula:  the rules judge M + L I, or the damped layer that the library
              applies, and hold bases and roots against their factors.
    Shapes:   factors [d, d] or [k, d, d]. Any array is checked for NaN and Inf.
    Example:  kfac check dump/ --damping 1e-3
    """
    from kfac_cli.commands.check import command

    given = keywords(selection, workers, damped, gate, names=names, max_condition=max_condition)
    given["allow_empty"] = allow_empty
    return _gated(view, command.COLUMNS, partial(command.check, *sources), given)


def history(
    *,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="A run's folder, or its checkpoints.")
    ],
    layers: Annotated[
        bool, Option("--layers", help="A row for each checkpoint and layer.")
    ] = False,
    last_good: Annotated[
        bool, Option("--last-good", help="Print that checkpoint's path alone.")
    ] = False,
    gate: Gating,
    names: NamesFile = None,
    selection: Selecting,
    view: Viewing,
    workers: Cluster,
) -> int:
    """When a run went bad, where, and why.

    \b
    Errors:  non-finite, restarted, blow-up, frozen, no-gradient, stale. They
             exit 1, and the first is the likeliest cause.
    Formula: each layer's weight norm and factors, against the run's own past.
    Shapes:  checkpoints as files or folders, with the model if it was saved.
    Example: kfac history run/ --html report.html
    """
    from kfac_cli.commands.history import command
    from kfac_cli.commands.history.report import COLUMNS, LAYER_COLUMNS

    given = keywords(selection, workers, gate, names=names, layers=layers)
    if last_good:
        return print_last_good(command.history(*sources, **given))
    return _gated(
        view, LAYER_COLUMNS if layers else COLUMNS, partial(command.history, *sources), given
    )


def _gated(
    view: Display, columns: Sequence[Column], command: Callable[..., Result], given: dict[str, Any]
) -> int:
    """Run a command whose config may also say how it is shown."""
    from kfac_cli.options.config import load_config

    try:
        loaded = load_config(given["config"])
    except KfacError as error:
        return view.show(columns, partial(_fail, error), verdicts=True)
    view = view._replace(
        show_skipped=bool(loaded.choose("show-skipped", view.show_skipped or None))
    )
    if view.format is None and view.field is None:
        format = Format.JSON if loaded.choose("json") else loaded.choose("format")
        view = view._replace(format=format, field=loaded.choose("field"))
    return view.show(columns, partial(command, **given | {"config": loaded}), verdicts=True)


def compare(
    *,
    actual: Annotated[str, Argument(metavar="ACTUAL", help="The source under test.")],
    expected: Annotated[str, Argument(metavar="EXPECTED", help="The reference.")],
    atol: Annotated[
        float | None, Option("--atol", "--tolerance", metavar="A", help="Absolute tolerance.")
    ] = None,
    rtol: Annotated[
        float | None,
        Option(metavar="R", help="Relative tolerance. [default: by the coarser float type]"),
    ] = None,
    equal_nan: Annotated[
        bool, Option("--equal-nan", help="Accept the same NaN or Inf in the same place.")
    ] = False,
    up_to_scale: Annotated[
        bool, Option("--up-to-scale", help="Divide out a positive fitted scale first.")
    ] = False,
    only_differences: Annotated[
        bool, Option("--only-differences", help="Leave out the rows that pass.")
    ] = False,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Replace a prefix of ACTUAL's names. Repeatable."),
    ] = None,
    selection: Selecting,
    view: Viewing,
    workers: Cores,
) -> int:
    """Are two sources equal, and if not, why.

    \b
    Formula: size(actual - expected) <= atol + rtol * size(expected), for both
             the largest entry and the root mean square. Exits 1 if not.
    Shapes:  any. Two single arrays, or else name by name.
    Example: kfac compare mine.h5 theirs.pt --rtol 1e-4
    """
    from kfac_cli.commands.compare import command

    given = keywords(selection, atol=atol, rtol=rtol, equal_nan=equal_nan, up_to_scale=up_to_scale)
    given |= {"only_differences": only_differences, "rename": rename or (), "jobs": workers.jobs}
    return view.show(command.COLUMNS, partial(command.compare, actual, expected, **given))


def _fail(error: KfacError) -> NoReturn:
    raise error
