"""The `compare` command. It loads its work only when it runs, to start quickly."""

from functools import partial
from typing import Annotated

from typer import Argument

from kfac_cli.cli.view import show
from kfac_cli.commands.compare.options import CompareOptions
from kfac_cli.options.groups import Viewing
from kfac_cli.runtime.context import COMMAND_LINE


def compare(
    actual: Annotated[str, Argument(metavar="ACTUAL", help="The source under test.")],
    expected: Annotated[str, Argument(metavar="EXPECTED", help="The reference.")],
    options: CompareOptions,
    view: Viewing,
) -> int:
    """Are two sources equal, and if not, why.

    \b
    Formula: size(actual - expected) <= atol + rtol * size(expected), for both
             the largest entry and the root mean square. Exits 1 if not.
    Shapes:  any. Two single arrays, or else name by name.
    Example: kfac compare mine.h5 theirs.pt --rtol 1e-4
    """
    from kfac_cli.commands.compare import command, report

    run = partial(command.compare, actual, expected, options, COMMAND_LINE)
    return show(view, report.COLUMNS, run)
