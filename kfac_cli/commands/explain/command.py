"""`explain`: what a rule or a hint means, from its own docstring."""

import difflib

from kfac_cli.commands.explain.registry import Topic, topics
from kfac_cli.errors import InvalidParameterError
from kfac_cli.report.content import Column, Passage, Row
from kfac_cli.report.result import Result

COLUMNS = (
    Column("name", "name"),
    Column("command", "command"),
    Column("severity", "severity"),
    Column("summary", "summary"),
)
NAMED_COLUMNS = (*COLUMNS, *map(Column, ("tests", "why", "example", "remedy")))


def explain(name: str | None) -> Result:
    """Return a row for every rule and hint, or the whole explanation of those called `name`."""
    known = topics()
    if name is None:
        closing = ["`kfac explain NAME` says more of one."]
        return Result("explain", COLUMNS, rows=[_row(topic) for topic in known], closing=closing)
    chosen = [topic for topic in known if topic.name == name]
    if not chosen:
        names = [topic.name for topic in known]
        (closest,) = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)
        raise InvalidParameterError(
            f"there is no rule or hint called {name}. The nearest is {closest}, and "
            "`kfac explain` lists them all."
        )
    rows = [_row(topic) for topic in chosen]
    passages = [passage for topic in chosen for passage in _passages(topic)]
    return Result("explain", NAMED_COLUMNS, {"name": name}, rows, passages=passages)


def _row(topic: Topic) -> Row:
    row = {"name": topic.name, "command": topic.command, "severity": topic.severity}
    return row | topic.explanation._asdict()


def _passages(topic: Topic) -> list[Passage]:
    kind = {"error": "an error", "warning": "a warning", None: "a hint"}[topic.severity]
    title = Passage(f"{topic.name}: {kind} of `kfac {topic.command}`", topic.explanation.summary)
    return [title, *topic.explanation.passages]
