"""The command tree, and the one place where errors become exit codes."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kfac_cli.cli.groups import Command, expand
from kfac_cli.cli.view import TROUBLE, say
from kfac_cli.errors import KfacError
from kfac_cli.spelling import as_flags
from kfac_cli.version import __version__

# The module of `kfac_cli.cli` that has each command, as a function of the same name. A run imports
# only its own, since declaring the options of all would take a tenth of a short run.
COMMANDS = {
    "conv-stat": "statistics",
    "grouped": "statistics",
    "bn-stats": "statistics",
    "factors": "statistics",
    "fisher": "statistics",
    "inspect": "diagnose",
    "condition": "diagnose",
    "spectrum": "diagnose",
    "check": "gates",
    "history": "gates",
    "explain": "gates",
    "compare": "compare",
    "regularize": "transform",
    "precondition": "transform",
    "fit-update": "fit",
}
MATRIX_COMMANDS = "kron", "ema", "diag", "symmetrize", "clamp"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kfac {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Diagnostics for K-FAC: statistics, conditioning and comparisons of dumped matrices.

    A source is FILE, FILE:NAME, a folder, or - for a .npy on standard input. kfac reads .npy,
    .npz, HDF5, MATLAB files, safetensors, PyTorch checkpoints (also distributed ones), pickles,
    Flax and Orbax.

    Exit codes: 0 fine, 1 a gate failed, 2 trouble.
    """


def build(only: str | None = None) -> typer.Typer:
    """Return the app. If `only` names a command, it has that one alone, and is quick to build."""
    # Rich's help would take `[out, in]` for markup.
    app = typer.Typer(
        callback=_root,
        add_completion=only not in COMMANDS,
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    if only in COMMANDS:
        app.command(only)(_command(COMMANDS[only], only))
        return app
    for name, module in COMMANDS.items():
        app.command(name)(_command(module, name))
    from kfac_cli.cli import matrix

    group = typer.Typer(help=matrix.__doc__, no_args_is_help=True, rich_markup_mode=None)
    for name in MATRIX_COMMANDS:
        group.command(name)(_command("matrix", name))
    app.add_typer(group, name="matrix")
    return app


def _command(module: str, name: str) -> Command:
    """Import the command `name` from a module of this package, and return it ready for Typer."""
    imported = importlib.import_module(f"kfac_cli.cli.{module}")
    return expand(getattr(imported, name.replace("-", "_")))


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit code. Only a failed gate gives 1."""
    try:
        command = typer.main.get_command(build(arguments[0] if arguments else None))
        return int(command.main(list(arguments), "kfac", standalone_mode=False) or 0)
    except KfacError as error:
        say("error", as_flags(error.text))
    except typer.TyperException as error:
        message = error.format_message()
        if message.startswith("Usage:"):
            print(message, file=sys.stderr)
        else:
            path = getattr(getattr(error, "ctx", None), "command_path", "kfac")
            say("error", f"{' '.join(message.split()).rstrip('.')}. See `{path} --help`.")
    except MemoryError:
        say("error", "there is not enough memory for this input.")
    except SystemExit as stop:
        # Typer exits 1 when help is written to a closed pipe.
        return TROUBLE if stop.code == 1 else int(stop.code or 0)
    except Exception as error:
        if os.environ.get("KFAC_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        say("error", f"internal error ({error!r}). KFAC_DEBUG=1 shows where; please report it.")
    return TROUBLE
