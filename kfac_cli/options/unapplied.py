"""The warning of a command that reads a config file for its layouts alone."""

from collections.abc import Iterator

from kfac_cli.options.config import Config
from kfac_cli.options.declare import Options
from kfac_cli.options.groups import Viewing
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.runtime.context import COMMAND_LINE, Runtime


def warn_of_unapplied(config: Config, options: Options, runtime: Runtime) -> list[Remark]:
    """Return a warning that names each key of `config` which is one of the command's `options`.

    Whoever wrote such a key expects it to hold, and a limit that is ignored is a gate that is off.
    """
    declared = options.declared()
    if runtime == COMMAND_LINE:
        declared += Viewing.declared()
    in_file = set(_keywords(config))
    keys = sorted(option.key for option in declared if option.name in in_file)
    if not keys:
        return []
    text = (
        f"{config.path}: this command takes only the layouts from a config file, so it did not "
        f"apply {', '.join(keys)}."
    )
    return [Message("warning", text)]


def _keywords(config: Config) -> Iterator[str]:
    """Yield the keyword of each option that the file sets, for the run or in an override."""
    yield from config.values
    for override in config.overrides:
        settings = override.settings
        if settings.damping is not None:
            yield "relative_damping" if settings.damping.relative else "damping"
        for name, value in settings._asdict().items():
            if name != "damping" and value:
                yield name
