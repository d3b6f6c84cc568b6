"""Reads the outcomes of all the pairs together, beside the settings that the sources saved."""

from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.commands.compare.backward import Backward
from kfac_cli.commands.compare.context import Contexts
from kfac_cli.commands.compare.judge import Outcome
from kfac_cli.commands.compare.rounding import without_doubtful_rounding
from kfac_cli.commands.compare.settings import mismatches, setting_lines
from kfac_cli.errors import KfacError
from kfac_cli.model.snapshot import Snapshot


class Survey(NamedTuple):
    """The outcomes, less the hints that the whole speaks against, and lines for the report."""

    outcomes: Sequence[Outcome]
    lines: Sequence[str] = ()


def survey(
    actual: Snapshot, expected: Snapshot, outcomes: Sequence[Outcome], contexts: Contexts
) -> Survey:
    """Return what the pairs and the saved settings show together. If all passed, read nothing."""
    failing = [outcome for outcome in outcomes if not outcome.agreement.passed]
    if not failing:
        return Survey(outcomes)
    try:
        found = mismatches(actual, expected, failing)
        outcomes = without_doubtful_rounding(outcomes, actual, found, contexts)
        backward = Backward(actual, expected, outcomes, contexts)
        outcomes = [backward.revised(outcome) for outcome in outcomes]
        return Survey(outcomes, [*backward.lines(outcomes), *setting_lines(found)])
    except KfacError as error:
        return Survey(outcomes, [f"The saved settings were not compared: {error.text}"])
