"""How a result is shown: results on standard output, everything else on standard error."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TextIO

from kfac_cli.choices import Format
from kfac_cli.errors import InvalidParameterError, KfacError, OutputError
from kfac_cli.options.groups import Viewing
from kfac_cli.report.content import Column
from kfac_cli.report.data import skipped_lines
from kfac_cli.report.render import render
from kfac_cli.report.result import Result
from kfac_cli.spelling import as_flags
from kfac_cli.text import log_safe, nearest, plain

# The exit codes.
PASSED = 0
FAILED = 1  # a gate failed
TROUBLE = 2  # the question could not be answered
FOR_CI = Format.JUNIT, Format.GITHUB


def say(kind: str, message: str) -> None:
    """Print a `note`, a `warning` or an `error` on standard error."""
    with suppress(OSError):
        print(log_safe(f"{kind}: {plain(message)}"), file=sys.stderr)


def show(
    view: Viewing,
    columns: Sequence[Column],
    command: Callable[[], Result],
    output: str | None = None,
    verdicts: bool = False,
) -> int:
    """Check the printing options, run `command`, print its result, and return its exit code.

    `output` is where the command writes arrays. Only one with `verdicts` has formats for CI.
    """
    format = view.chosen_format()
    _require_field(view.field, columns)
    if format in FOR_CI and not verdicts:
        raise InvalidParameterError(f"--format {format} is for `kfac check` and `kfac history`.")
    try:
        result = command()
    except KfacError as error:
        result = error.partial
        if result is None:
            result = Result("", columns, remarks=[error])
    result = result.spelt(as_flags)
    # Trouble goes into a CI report too, or the CI would show an empty one as a pass.
    if result.rows or not result.errors or format in FOR_CI:
        _print(result, view, sys.stderr if output == "-" else sys.stdout)
    _say_the_rest(result, view)
    if result.errors:
        return TROUBLE
    return FAILED if result.gate_failed else PASSED


def print_last_good(result: Result) -> int:
    """Print the last good checkpoint's path. If there is one, what came after it is no failure."""
    result = result.spelt(as_flags)
    # Whoever resumes from it sees no report, so what speaks against it is said here.
    for caveat in result.caveats:
        say("warning", caveat)
    for finding in result.findings:
        if result.last_good is not None and (finding.step or 0) <= result.last_good:
            say("warning", f"{finding.rule} in {finding.title}: {finding.evidence}.")
    for kind in ("warning", "error"):
        for text in result.messages(kind):
            say(kind, text)
    if result.last_good_source is None:
        say("error", "no checkpoint is from before the fault began.")
        return TROUBLE if result.errors else FAILED
    sys.stdout.buffer.write(os.fsencode(result.last_good_source) + b"\n")
    return PASSED


def _require_field(field: str | None, columns: Sequence[Column]) -> None:
    keys = [column.key for column in columns]
    if field is not None and field not in keys:
        raise InvalidParameterError(
            f"--field {field} is not a column here.{nearest(field, keys, 1)} "
            f"The columns are {', '.join(keys)}."
        )


def _print(result: Result, view: Viewing, stream: TextIO) -> None:
    """Write `result` to `stream`. Raise OutputError if that fails, unless a pipe was closed."""
    try:
        render(result, view.chosen_format(), view.field, stream, view.show_skipped)
        stream.flush()
    except OSError as error:
        # Python flushes again at exit, and would then change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that has seen enough, as `head` has, does not change the verdict.
        if not isinstance(error, BrokenPipeError):
            raise OutputError(f"cannot write the report: {error.strerror}.") from error


def _say_the_rest(result: Result, view: Viewing) -> None:
    """Print the messages, and as notes what the table shows and a format for scripts does not."""
    notes = result.messages("note")
    if view.chosen_format() is not Format.TABLE or view.field is not None:
        skipped = skipped_lines(result) if view.show_skipped else []
        notes = [*map(str, result.layouts), *notes, *skipped, *result.summary]
    elif result.rows and result.skipped and not view.show_skipped:
        notes.append("--show-skipped lists what was skipped.")
    for note in notes:
        say("note", note)
    for kind in ("warning", "error"):
        for text in result.messages(kind):
            say(kind, text)
