"""`[tool.kfac]` in a TOML file, and how it combines with the flags."""

import math
import os
import re
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kfac_cli.choices import Curvature, DampingMode, FloatType, Format, choose, optional
from kfac_cli.commands.check.judge import HISTORY_RULES, RULES
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.globs import Names, selects
from kfac_cli.numerics.spectra.relative import either
from kfac_cli.options.settings import Settings
from kfac_cli.report.result import Message, Remark
from kfac_cli.sources.layouts.declared import LAYER, Declared
from kfac_cli.spelling import as_flags, option
from kfac_cli.text import nearest, some

# Each key with what it must hold. Those of PER_ARRAY may also stand in an override.
NUMBER, TEXT, TEXTS, SWITCH = "a number", "a string", "a list of strings", "true or false"
PER_ARRAY = {
    "damping": NUMBER,
    "relative-damping": NUMBER,
    "damping-mode": TEXT,
    "max-condition": NUMBER,
    "precision": TEXT,
    "ignore": TEXTS,
    "select": TEXTS,
}
PER_RUN = {
    "curvature": TEXT,
    "names": TEXT,
    "exclude": TEXTS,
    "strict": SWITCH,
    "allow-empty": SWITCH,
    "raw": SWITCH,
    "format": TEXT,
    "json": SWITCH,
    "show-skipped": SWITCH,
    "field": TEXT,
    "jobs": "a whole number of at least 1",
    "scheduler": TEXT,
    "overrides": "a list of tables, written [[tool.kfac.overrides]]",
    "layouts": "a list of tables, written [[tool.kfac.layouts]]",
}
PATTERNS = "covariance", "eigenvectors", "eigenvalues", "inverse", "corrected-eigenvalues"
PER_LAYOUT = {"name": TEXT, "exponent": NUMBER, "fresh": SWITCH} | dict.fromkeys(PATTERNS, TEXTS)
TABLES = "overrides", "layouts"


class Config(NamedTuple):
    flags: Settings = Settings()
    path: str | None = None
    base: Settings = Settings()
    overrides: Sequence[tuple[list[str], Settings]] = ()
    options: dict[str, Any] | None = None  # the file's other keys, for flags that were not given
    layouts: Sequence[Declared] = ()

    def settings(self, names: Sequence[str], layer: str | None = None) -> Settings:
        """For what goes by any of `names`. A later override beats an earlier, and flags win."""
        settings = self.base
        for globs, override in self.overrides:
            if any(selects(glob, Names(names, [layer])) for glob in globs):
                settings = settings.under(override)
        return settings.under(self.flags)

    @property
    def override_globs(self) -> list[str]:
        return [glob for globs, _ in self.overrides for glob in globs]

    def warn_of_overrides(self, idle: Sequence[str]) -> list[Remark]:
        """Name the overrides whose globs are `idle`. One config may serve several dumps."""
        if not idle:
            return []
        return [Message("warning", f"{self.path}: no array matches the override for {some(idle)}.")]

    def selection(
        self, select: Sequence[str], exclude: Sequence[str], raw: bool
    ) -> tuple[Sequence[str], Sequence[str], bool]:
        globs = self.choose("select", select or None), self.choose("exclude", exclude or None)
        return globs[0] or (), globs[1] or (), raw or bool(self.choose("raw"))

    def choose(self, key: str, given: Any = None) -> Any:
        """What the caller has `given`, or else the file's value."""
        return (self.options or {}).get(key) if given is None else given


def load_config(given: "str | os.PathLike[str] | Config | None") -> Config:
    if given is None or isinstance(given, Config):
        return given or Config()
    path = os.fspath(given)
    try:
        table = _table(path)
        options = _typed(table, PER_ARRAY | PER_RUN, "[tool.kfac]")
        if "format" in options:
            options["format"] = choose(Format, "format", options["format"])
        overrides = [_override(override) for override in options.get("overrides", [])]
        layouts = [_layout(layout) for layout in options.get("layouts", [])]
        optional(Curvature, "curvature", options.get("curvature"))
        if "names" in options:  # beside the config, wherever the command is run from
            options["names"] = os.path.join(os.path.dirname(path), options["names"])
        return Config(Settings(), path, _settings(options), overrides, options, layouts)
    except InvalidParameterError as error:
        raise InvalidParameterError(f"{path}: {as_flags(error.text, dashes='')}") from error


def _table(path: str) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise InvalidParameterError(f"cannot read the config: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidParameterError("it is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        # The line is quoted, since its fault may be a character that an editor does not show.
        place = re.search(r"at line (\d+)", str(error))
        line = repr(text.split("\n")[int(place[1]) - 1][:80]) if place else "check its syntax"
        raise InvalidParameterError(f"it is not valid TOML: {error}: {line}.") from error
    _require_placed(document)
    tools = document.get("tool")
    table = tools.get("kfac") if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise InvalidParameterError("it has no [tool.kfac] table. Put the settings under one.")
    return table


def _require_placed(document: dict[str, Any]) -> None:
    """Our settings in the wrong table would be ignored, and the gate would be off."""
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    tables = {"at the top of the file": document, "in [tool]": tools}
    # A key belongs to the last header above it, so one that only we use may land in any table.
    ours: dict[str, Collection[str]] = dict.fromkeys(tables, PER_ARRAY | PER_RUN)
    for prefix, parent in (("", document), ("tool.", tools), ("tools.", document.get("tools"))):
        for name, table in parent.items() if isinstance(parent, dict) else ():
            near = re.fullmatch(r"k-?fac([-_]cli)?", name, re.I) and prefix + name != "tool.kfac"
            if isinstance(table, dict) and (near or not prefix):
                tables[where := f"in [{prefix}{name}]"] = table
                ours.setdefault(
                    where, PER_ARRAY | PER_RUN if near else ["max-condition", "damping-mode"]
                )
    for where, table in tables.items():
        for key, value in table.items():
            if (known := key.replace("_", "-")) in ours[where] and not isinstance(value, dict):
                place = f"[[tool.kfac.{known}]]" if known in TABLES else "[tool.kfac]"
                raise InvalidParameterError(
                    f"{key} is {where}, where it has no effect. It belongs under {place}."
                )


def _override(table: dict[str, Any]) -> tuple[list[str], Settings]:
    options = _typed(table, PER_ARRAY, "[[tool.kfac.overrides]]")
    if not options.get("select"):
        raise InvalidParameterError('each override needs a glob, as in select = "conv*".')
    return options["select"], _settings(options)


def _layout(table: dict[str, Any]) -> Declared:
    options = _typed(table, PER_LAYOUT, "[[tool.kfac.layouts]]")
    axes = {len(options[key]) for key in PATTERNS[:-1] if key in options}
    unfit = [x for key in PATTERNS for x in options.get(key, ()) if x.count(LAYER) != 1]
    for fault, demand in (
        (not options.get("name"), "a name"),
        (
            not any(map(options.get, ("covariance", "eigenvectors", "inverse"))),
            "patterns for covariance, eigenvectors or inverse",
        ),
        (len(axes) > 1, "as many patterns in each list as the weight has axes"),
        (options.get("corrected-eigenvalues", [])[1:], "one pattern for corrected-eigenvalues"),
        (unfit, f"{LAYER} once in every pattern, which {some(unfit)} lacks"),
        (not -math.inf < options.get("exponent", -1) < 0, "a negative exponent, such as -0.25"),
    ):
        if fault:
            raise InvalidParameterError(f"each of [[tool.kfac.layouts]] needs {demand}.")
    return Declared(**{key.replace("-", "_"): value for key, value in options.items()})


def _typed(table: dict[str, Any], kinds: dict[str, str], where: str) -> dict[str, Any]:
    options = {}
    for key, value in table.items():
        if key not in kinds:
            hint = nearest(key, kinds, 1) or f" The keys are {', '.join(kinds)}."
            raise InvalidParameterError(f"unknown key {key} in {where}.{hint}")
        options[key] = [value] if kinds[key] is TEXTS and isinstance(value, str) else value
        if not _fits(options[key], key, kinds[key]):
            raise InvalidParameterError(f"{key} must be {kinds[key]}, not {value!r}.")
    return options


def _fits(value: Any, key: str, kind: str) -> bool:
    if kind is TEXTS or key in TABLES:
        item = str if kind is TEXTS else dict
        return isinstance(value, list) and all(isinstance(x, item) for x in value)
    if key == "jobs":
        return type(value) is int and value >= 1
    return type(value) in {NUMBER: (int, float), TEXT: (str,), SWITCH: (bool,)}[kind]


def _settings(options: dict[str, Any]) -> Settings:
    keys = ("damping", "relative-damping", "damping-mode", "max-condition", "precision")
    return checked_settings(*map(options.get, keys), ignore=options.get("ignore", ()))


def checked_settings(*given: Any, ignore: Sequence[str]) -> Settings:
    """From the two dampings, their mode, the limit and the precision. Each may be None."""
    damping, (mode, limit, precision) = either(*given[:2]), given[2:]
    require_range("max_condition", limit, 1)
    known = [*dict.fromkeys([*(rule.name for rule in RULES), *HISTORY_RULES])]
    for name in ignore:
        if name not in known:
            hint = nearest(name, known, 1) or f" The rules are {', '.join(known)}."
            raise InvalidParameterError(f"{option('ignore')} names an unknown rule, {name}.{hint}")
    mode = optional(DampingMode, "damping_mode", mode)
    return Settings(damping, mode, limit, optional(FloatType, "precision", precision), (*ignore,))
