"""What the user took out of a verdict, in words that stand beside it."""

from collections.abc import Iterator

from kfac_cli.options.config import Config
from kfac_cli.sources.selection import Selection


def narrowing(config: Config, selection: Selection, whole: str) -> Iterator[str]:
    """Yield a sentence on the rules that are switched off, and one on the globs, if there are any.

    `whole` is what the globs choose a part of, such as "checkpoint".
    """
    everywhere = dict.fromkeys(config.settings().ignore)
    if everywhere:
        yield f"These rules were switched off: {', '.join(everywhere)}."
    overridden = [name for override in config.overrides for name in override.settings.ignore]
    in_places = dict.fromkeys(name for name in overridden if name not in everywhere)
    if in_places:
        yield f"The config switches these rules off for some layers: {', '.join(in_places)}."
    if globs := selection.as_options:
        yield f"Only part of each {whole} was judged, by {globs}."
