"""Saves a report as an HTML page, without replacing anything that is not kfac's own."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from kfac_cli.errors import OutputError
from kfac_cli.output import atomic
from kfac_cli.output.destination import require_not_input, require_writable, writing
from kfac_cli.report.remarks import Message
from kfac_cli.report.result import Result
from kfac_cli.spelling import option

R = TypeVar("R", bound=Result)

# Every release's page has these two lines near its start.
OWN_PAGE = re.compile(rb'<link rel="icon" href="data:,">\s*<title>kfac (check|history): ')
HEAD_BYTES = 2048


@dataclass(frozen=True)
class PageFile:
    """Where a page is to go. With `force` it may replace any file that is not an input."""

    path: str
    force: bool

    def require_replaceable(self, inputs: Iterable[object] = ()) -> None:
        """Raise OutputError unless the page may be written. `inputs` are the paths being read."""
        with writing(self.path):
            require_writable(self.path, force=True)
            if not os.path.exists(self.path):
                return
            require_not_input(self.path, inputs)
            if not (self.force or self._is_empty_or_own()):
                raise OutputError(
                    f"{self.path} exists, and {option('html')} replaces only a page that kfac "
                    f"wrote. Choose another name, or add {option('force', True)}."
                )

    def save(self, result: R) -> R:
        """Write the page, and return `result` with a note that says so."""
        # Another program may have written the file while the report was being made.
        self.require_replaceable()
        with writing(self.path), atomic.replacing(os.path.realpath(self.path)) as stream:
            stream.write(result.to_html().encode(errors="backslashreplace"))
        return replace(result, remarks=[*result.remarks, Message("note", f"wrote {self.path}.")])

    def _is_empty_or_own(self) -> bool:
        """Return whether the file is empty, or is a page that some release of kfac wrote."""
        with open(self.path, "rb") as stream:
            head = stream.read(HEAD_BYTES)
        return not head or bool(OWN_PAGE.search(head))


def page_file(
    path: str | os.PathLike[str] | None, force: bool, inputs: Iterable[object]
) -> PageFile | None:
    """Return where the page goes, or None if no `path` is given.

    Raise OutputError at once if it could not be written. `inputs` are the paths being read.
    """
    if path is None:
        return None
    page = PageFile(os.fspath(path), force)
    page.require_replaceable(inputs)
    return page
