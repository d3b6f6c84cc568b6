"""`[tool.kfac]` of a config file, and how it combines with the options that are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from kfac_cli.globs import Names, selects
from kfac_cli.options.declare import InConfig, Options
from kfac_cli.options.patterns import Patterns
from kfac_cli.options.settings import Settings
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.text import some

Group = TypeVar("Group", bound=Options)


class Override(NamedTuple):
    """Settings for the arrays and layers that one of `globs` selects."""

    globs: Sequence[str]
    settings: Settings


@dataclass(frozen=True)
class Config:
    """What a config file says. With no file, it says nothing."""

    path: str | None = None
    values: Mapping[str, Any] = field(default_factory=dict)  # of [tool.kfac], by keyword
    overrides: Sequence[Override] = ()
    layouts: Sequence[Patterns] = ()
    base: Settings = field(default_factory=Settings)  # those of `values` that are per array
    flags: Settings = field(default_factory=Settings)  # the caller's, which beat the file's

    def under(self, options: Options) -> "Config":
        """Return this config with the per-array settings of `options` above all its own."""
        return replace(self, flags=Settings.of(vars(options)))

    def fill(self, options: Group) -> Group:
        """Return `options` with the file's value for each per-run option that was not given."""
        missing = {
            option.name: self.values[option.name]
            for option in options.declared()
            if option.declaration.config is InConfig.PER_RUN
            and option.name in self.values
            and getattr(options, option.name) == option.default
        }
        return replace(options, **missing)

    def settings(self, names: Sequence[str] = (), layer: str | None = None) -> Settings:
        """Return the settings for what goes by any of `names`, or with none for the whole run.

        A later override beats an earlier one, and the caller's options beat them all.
        """
        settings = self.base
        for override in self.overrides:
            if any(selects(glob, Names(names, [layer])) for glob in override.globs):
                settings = settings.under(override.settings)
        return settings.under(self.flags)

    @property
    def override_globs(self) -> list[str]:
        """Every override's globs."""
        return [glob for override in self.overrides for glob in override.globs]

    def warn_of_overrides(self, idle: Sequence[str]) -> list[Remark]:
        """Name the overrides whose globs are `idle`. One config may serve several dumps."""
        if not idle:
            return []
        return [Message("warning", f"{self.path}: no array matches the override for {some(idle)}.")]
