"""How a result is shown: results on standard output, everything else on standard error."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kfac_cli.choices import Format
from kfac_cli.errors import InvalidParameterError, KfacError, OutputError
from kfac_cli.report.data import skipped_lines
from kfac_cli.report.render import render
from kfac_cli.report.result import Column, History, Result
from kfac_cli.spelling import as_flags
from kfac_cli.text import log_safe, nearest, plain

FOR_CI = Format.JUNIT, Format.GITHUB


def say(kind: str, message: str) -> None:
    with suppress(OSError):
        print(log_safe(f"{kind}: {plain(message)}"), file=sys.stderr)


def print_last_good(result: History) -> int:
    """Exit 0 if there is such a checkpoint, whatever came after it."""
    result = result.spelt(as_flags)
    for kind in ("warning", "error"):
        for text in result.said(kind):
            say(kind, text)
    if result.last_good_source is None:
        say("error", "no checkpoint is from before the fault began.")
        return 2 if result.errors else 1
    sys.stdout.buffer.write(os.fsencode(result.last_good_source) + b"\n")
    return 0


class Display(NamedTuple):
    format: Format | None = None
    field: str | None = None
    show_skipped: bool = False

    def show(
        self,
        columns: Sequence[Column],
        command: Callable[[], Result],
        output: str | None = None,
        verdicts: bool = False,
    ) -> int:
        """Check the printing options, run `command`, print its result, and give its exit code."""
        format, keys = self.format or Format.TABLE, [column.key for column in columns]
        if self.field is not None and self.field not in keys:
            raise InvalidParameterError(
                f"--field {self.field} is not a column here.{nearest(self.field, keys, 1)} "
                f"The columns are {', '.join(keys)}."
            )
        if format in FOR_CI and not verdicts:
            raise InvalidParameterError(
                f"--format {format} is for `kfac check` and `kfac history`."
            )
        try:
            result = command()
        except KfacError as error:
            # Even this goes into a CI report, or the CI would show an empty one as a pass.
            result = error.partial
            if result is None:
                result = Result("", columns, remarks=[error])
        result = result.spelt(as_flags)
        for_people = format is Format.TABLE and self.field is None
        if result.rows or not result.errors or format in FOR_CI:
            stream = sys.stderr if output == "-" else sys.stdout
            try:
                render(result, format, self.field, stream, self.show_skipped)
                stream.flush()
            except OSError as error:
                # Python flushes again at exit, and would then change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
                # A reader that has seen enough, as `head` has, does not change the verdict.
                if not isinstance(error, BrokenPipeError):
                    raise OutputError(f"cannot write the report: {error.strerror}.") from error
        for line in () if for_people else result.layouts:
            say("note", str(line))
        more = (
            []
            if for_people
            else [*(skipped_lines(result) if self.show_skipped else ()), *result.summary]
        )
        if for_people and result.rows and not self.show_skipped and result.skipped:
            more = ["--show-skipped lists what was skipped."]
        for kind in ("note", "warning", "error"):
            for text in result.said(kind) + more * (kind == "note"):
                say(kind, text)
        return 2 if result.errors else int(result.gate_failed)
