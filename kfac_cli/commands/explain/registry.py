"""Every name that a report can give: the rules of `check` and `history`, and `compare`'s hints."""

from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.errors import InvalidParameterError
from kfac_cli.options.config import Config
from kfac_cli.options.config_file import in_config, load_config
from kfac_cli.options.declare import FilePath
from kfac_cli.report.content import Severity
from kfac_cli.rules.explained import Explanation
from kfac_cli.spelling import option
from kfac_cli.text import nearest


class Topic(NamedTuple):
    """One rule or hint of one command. A hint has no severity."""

    name: str
    command: str
    severity: Severity | None
    explanation: Explanation


def topics() -> list[Topic]:
    """Return every rule and hint, each command's in its own order."""
    from kfac_cli.commands.check.judge import RULES as CHECK_RULES
    from kfac_cli.commands.compare.registry import HINTS
    from kfac_cli.commands.history.judge import RULES as HISTORY_RULES

    return [
        *(Topic(x.name, "check", x.severity, x.explanation()) for x in CHECK_RULES),
        *(Topic(x.name, "history", x.severity, x.explanation()) for x in HISTORY_RULES),
        *(Topic(x.name, "compare", None, x.explanation()) for x in HINTS),
    ]


def gate_config(path: FilePath | None, ignore: Sequence[str]) -> Config:
    """Return the config for `check` or `history`, if it and `ignore` name only real rules.

    One config serves both commands, so each accepts the other's rules.
    """
    _require_rules(ignore)
    config = load_config(path)
    try:
        _require_rules(config.base.ignore)
        for override in config.overrides:
            _require_rules(override.settings.ignore)
    except InvalidParameterError as error:
        raise in_config(str(config.path), error) from error
    return config


def _require_rules(names: Sequence[str]) -> None:
    """Raise unless each of `names` is a rule. With no names, no rule is loaded."""
    if not names:
        return
    from kfac_cli.commands.check.judge import RULES as CHECK_RULES
    from kfac_cli.commands.history.judge import RULES as HISTORY_RULES

    known = [rule.name for rule in CHECK_RULES]
    known += [rule.name for rule in HISTORY_RULES if rule.name not in known]
    for name in names:
        if name not in known:
            hint = nearest(name, known, 1) or f" The rules are {', '.join(known)}."
            raise InvalidParameterError(f"{option('ignore')} names an unknown rule, {name}.{hint}")
