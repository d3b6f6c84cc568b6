"""The commands that judge by rules. Each loads its work only when it runs, to start quickly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Option

from kfac_cli.cli.options import Sources
from kfac_cli.cli.view import print_last_good, show
from kfac_cli.commands.check.options import CheckOptions
from kfac_cli.commands.history.options import HistoryOptions
from kfac_cli.errors import KfacError
from kfac_cli.options.groups import Viewing
from kfac_cli.report.content import Column
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import COMMAND_LINE

if TYPE_CHECKING:
    from kfac_cli.options.config import Config


def check(sources: Sources, options: CheckOptions, view: Viewing) -> int:
    """Name the sick layers, the likely cause and the fix.

    \b
    Rules:   `kfac explain` lists them. An error exits 1.
    Formula: the rules judge M + L I, or the damped layer that the library
             applies, and hold bases and roots against their factors.
    Shapes:  factors [d, d] or [k, d, d]. Any array is checked for NaN and Inf.
    Example: kfac check dump/ --damping 1e-3
    """
    from kfac_cli.commands.check import command, report

    run = partial(command.check, sources, options, runtime=COMMAND_LINE)
    return _show_gate(view, report.COLUMNS, run, options)


def history(
    *,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="A run's folder, or its checkpoints.")
    ],
    last_good: Annotated[
        bool, Option("--last-good", help="Print that checkpoint's path alone.")
    ] = False,
    options: HistoryOptions,
    view: Viewing,
) -> int:
    """When a run went bad, where, and why.

    \b
    Rules:   `kfac explain` lists them. An error exits 1, and the first is the
             likeliest cause.
    Formula: each layer's weight norm and factors, against the run's own past.
    Shapes:  checkpoints as files or folders, with the model if it was saved.
    Example: kfac history run/ --html report.html
    """
    from kfac_cli.commands.explain.registry import gate_config
    from kfac_cli.commands.history import command, report

    run = partial(command.history, sources, options, runtime=COMMAND_LINE)
    if last_good:
        return print_last_good(run(gate_config(options.config, options.ignore)))
    columns = report.LAYER_COLUMNS if options.layers else report.COLUMNS
    return _show_gate(view, columns, run, options)


def explain(
    *,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A rule or a hint.")] = None,
    view: Viewing,
) -> int:
    """What a rule or a hint means, and what to do.

    \b
    With no name, it lists the rules of check and history, and compare's hints.
    Example: kfac explain not-invertible
    """
    from kfac_cli.commands.explain import command

    columns = command.COLUMNS if name is None else command.NAMED_COLUMNS
    return show(view, columns, partial(command.explain, name))


def _show_gate(
    view: Viewing,
    columns: Sequence[Column],
    command: Callable[["Config"], Result],
    options: CheckOptions | HistoryOptions,
) -> int:
    """Run a command under its config, which may also say how the result is shown."""
    from kfac_cli.commands.explain.registry import gate_config

    try:
        config = gate_config(options.config, options.ignore)
    except KfacError as error:
        return show(view, columns, partial(_fail, error), verdicts=True)
    filled = config.fill(view)
    if view.format or view.json or view.field is not None:
        # These three are one choice, so a flag for any of them beats the file's for all.
        filled = replace(view, show_skipped=filled.show_skipped)
    elif filled.json:
        filled = replace(filled, format=None)
    return show(filled, columns, partial(command, config), verdicts=True)


def _fail(error: KfacError) -> NoReturn:
    raise error
