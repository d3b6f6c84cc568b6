"""The arguments that several commands take. Their options are declared in `options.groups`."""

from typing import Annotated

from typer import Argument

Sources = Annotated[
    list[str], Argument(metavar="SOURCE...", help="FILE, FILE:NAME, a folder or -.")
]
