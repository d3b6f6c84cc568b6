"""What `check` and `history` share as gates."""

from kfac_cli.commands.check.judge import HISTORY_RULES, RULES
from kfac_cli.errors import InvalidParameterError
from kfac_cli.options.config import Config
from kfac_cli.options.config_file import in_config
from kfac_cli.spelling import option
from kfac_cli.text import nearest


def _require(names: tuple[str, ...]) -> None:
    known = [*dict.fromkeys([*(rule.name for rule in RULES), *HISTORY_RULES])]
    for name in names:
        if name not in known:
            hint = nearest(name, known, 1) or f" The rules are {', '.join(known)}."
            raise InvalidParameterError(f"{option('ignore')} names an unknown rule, {name}.{hint}")


def require_known_rules(config: Config) -> None:
    _require(config.flags.ignore)
    try:
        for settings in (config.base, *(x.settings for x in config.overrides)):
            _require(settings.ignore)
    except InvalidParameterError as error:
        raise in_config(config.path or "", error) from error
