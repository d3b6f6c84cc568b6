"""Assertions for a test suite. Each takes the keywords of the function that it calls."""

from collections.abc import Callable
from typing import Any

from kfac_cli.diagnoses import check, compare
from kfac_cli.errors import NothingFoundError
from kfac_cli.report.result import Result
from kfac_cli.sources.opening import Source


def assert_healthy(source: Source, **options: Any) -> None:
    """Raise AssertionError, with the findings, unless `check` passes."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    _require_pass(check, source, **options)


def assert_close(actual: Source, expected: Source, **options: Any) -> None:
    """Raise AssertionError, with the rows that differ and why, unless `compare` passes."""
    __tracebackhide__ = True
    options.setdefault("only_differences", True)
    _require_pass(compare, actual, expected, **options)


def _require_pass(command: Callable[..., Result], *sources: Source, **options: Any) -> None:
    """Run `command`, and raise AssertionError if it fails or finds nothing to judge."""
    __tracebackhide__ = True
    try:
        result = command(*sources, **options)
    except NothingFoundError as error:
        raise AssertionError(f"Nothing was checked: {error}") from None
    if not result.passed:
        raise AssertionError(str(result))
