"""Reads a config file, and refuses one that would not do what it seems to say."""

import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from kfac_cli.errors import InvalidParameterError
from kfac_cli.options import groups
from kfac_cli.options.config import Config, Override
from kfac_cli.options.declare import FilePath, InConfig, Option, Options
from kfac_cli.options.patterns import LAYER, Patterns
from kfac_cli.options.settings import Settings
from kfac_cli.spelling import as_flags
from kfac_cli.text import nearest, some

Table = dict[str, Any]

# Every option of a shared group that may stand in a config, by its key.
KEYS: dict[str, Option] = {
    option.key: option
    for group in vars(groups).values()
    if isinstance(group, type) and issubclass(group, Options)
    for option in group.declared()
    if option.declaration.config is not InConfig.NOWHERE
}
OVERRIDE_KEYS = {
    key: option
    for key, option in KEYS.items()
    if option.declaration.config is InConfig.PER_ARRAY or key == "select"
}
TABLES = "overrides", "layouts"
AXIS_PATTERNS = "covariance", "eigenvectors", "eigenvalues", "inverse"
PATTERNS = *AXIS_PATTERNS, "corrected-eigenvalues"
LAYOUT_KEYS = {"name": str, "exponent": float, "fresh": bool} | dict.fromkeys(PATTERNS, list)
WANTED = {
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    list: "a list of strings",
}
# No other tool has these keys, so in any table they were meant for ours.
OURS_ALONE = "max-condition", "damping-mode"


def load_config(given: FilePath | None) -> Config:
    """Return the config in the TOML file `given`, or an empty one for None."""
    if given is None:
        return Config()
    path = os.fspath(given)
    try:
        table = _kfac_table(_document(path))
        values = _values({k: v for k, v in table.items() if k not in TABLES}, KEYS, "[tool.kfac]")
        if "names" in values:  # beside the config, wherever the command is run from
            values["names"] = os.path.join(os.path.dirname(path), values["names"])
        overrides = [_override(override) for override in _tables(table, "overrides")]
        layouts = [_layout(layout) for layout in _tables(table, "layouts")]
        return Config(path, values, overrides, layouts, Settings.of(values))
    except InvalidParameterError as error:
        raise in_config(path, error) from error


def in_config(path: str, error: InvalidParameterError) -> InvalidParameterError:
    """Return `error` as one about the file at `path`, with its options spelt as keys."""
    return InvalidParameterError(f"{path}: {as_flags(error.text, dashes='')}")


def _document(path: str) -> Table:
    """Return the whole TOML file at `path`, or raise InvalidParameterError with the reason."""
    import tomllib

    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise InvalidParameterError(f"cannot read the config: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidParameterError("it is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        # The line is quoted, since its fault may be a character that an editor does not show.
        place = re.search(r"at line (\d+)", str(error))
        line = repr(text.split("\n")[int(place[1]) - 1][:80]) if place else "check its syntax"
        raise InvalidParameterError(f"it is not valid TOML: {error}: {line}.") from error


def _kfac_table(document: Table) -> Table:
    """Return [tool.kfac]. Our keys in another table are an error, as the gate would be off."""
    for where, table, misplaced in _other_tables(document):
        for key, value in table.items():
            known = key.replace("_", "-")
            if known in misplaced and not isinstance(value, dict):
                place = f"[[tool.kfac.{known}]]" if known in TABLES else "[tool.kfac]"
                raise InvalidParameterError(
                    f"{key} is {where}, where it has no effect. It belongs under {place}."
                )
    tools = _subtables(_subtables(document).get("tool", {}))
    if "kfac" not in tools:
        raise InvalidParameterError("it has no [tool.kfac] table. Put the settings under one.")
    return tools["kfac"]


def _other_tables(document: Table) -> Iterator[tuple[str, Table, Collection[str]]]:
    """Yield each table where a key of ours may land by mistake: its place, it, and those keys."""
    every_key = [*KEYS, *TABLES]
    top = _subtables(document)
    yield "at the top of the file", document, every_key
    for name, table in top.items():
        is_near = name == "tool" or _resembles_ours(name)
        yield f"in [{name}]", table, every_key if is_near else OURS_ALONE
    for parent in ("tool", "tools"):
        for name, table in _subtables(top.get(parent, {})).items():
            if _resembles_ours(name) and (parent, name) != ("tool", "kfac"):
                yield f"in [{parent}.{name}]", table, every_key


def _subtables(table: Table) -> dict[str, Table]:
    return {name: value for name, value in table.items() if isinstance(value, dict)}


def _resembles_ours(name: str) -> bool:
    return bool(re.fullmatch(r"k-?fac([-_]cli)?", name, re.IGNORECASE))


def _tables(table: Table, key: str) -> list[Table]:
    """Return the tables that are written [[tool.kfac.<key>]]."""
    tables = table.get(key, [])
    if not isinstance(tables, list) or not all(isinstance(x, dict) for x in tables):
        raise InvalidParameterError(
            f"{key} must be a list of tables, written [[tool.kfac.{key}]], not {tables!r}."
        )
    return tables


def _override(table: Table) -> Override:
    values = _values(table, OVERRIDE_KEYS, "[[tool.kfac.overrides]]")
    if not values.get("select"):
        raise InvalidParameterError('each override needs a glob, as in select = "conv*".')
    return Override(values["select"], Settings.of(values))


def _layout(table: Table) -> Patterns:
    values = _typed(table, LAYOUT_KEYS, "[[tool.kfac.layouts]]")
    if lacking := _lacking_in_layout(values):
        raise InvalidParameterError(f"each of [[tool.kfac.layouts]] needs {lacking}.")
    return Patterns(**{key.replace("-", "_"): value for key, value in values.items()})


def _lacking_in_layout(values: Table) -> str | None:
    """Return what a declared layout needs and does not have, or None if it is complete."""
    if not values.get("name"):
        return "a name"
    if not any(values.get(key) for key in ("covariance", "eigenvectors", "inverse")):
        return "patterns for covariance, eigenvectors or inverse"
    if len({len(values[key]) for key in AXIS_PATTERNS if key in values}) > 1:
        return "as many patterns in each list as the weight has axes"
    if len(values.get("corrected-eigenvalues", ())) > 1:
        return "one pattern for corrected-eigenvalues"
    patterns = [pattern for key in PATTERNS for pattern in values.get(key, ())]
    if unfit := [pattern for pattern in patterns if pattern.count(LAYER) != 1]:
        return f"{LAYER} once in every pattern, which {some(unfit)} lacks"
    if not -math.inf < values.get("exponent", -1) < 0:
        return "a negative exponent, such as -0.25"
    return None


def _values(table: Table, options: dict[str, Option], where: str) -> dict[str, Any]:
    """Return the checked value of each of the `options` in `table`, by its keyword."""
    typed = _typed(table, {key: option.kind for key, option in options.items()}, where)
    return {options[key].name: options[key].checked(value) for key, value in typed.items()}


def _typed(table: Table, kinds: dict[str, type], where: str) -> Table:
    """Return `table` if each value is of its key's kind. One string may stand for a list."""
    typed = {}
    for key, value in table.items():
        if key not in kinds:
            known = [*kinds, *TABLES] if where == "[tool.kfac]" else [*kinds]
            hint = nearest(key, known, 1) or f" The keys are {', '.join(known)}."
            raise InvalidParameterError(f"unknown key {key} in {where}.{hint}")
        kind = kinds[key]
        typed[key] = [value] if kind is list and isinstance(value, str) else value
        if not _is_of_kind(typed[key], kind):
            wanted = WANTED.get(kind, "a string")
            raise InvalidParameterError(f"{key} must be {wanted}, not {value!r}.")
    return typed


def _is_of_kind(value: Any, kind: type) -> bool:
    """Return whether a TOML `value` suits an option of `kind`. A bool is no number here."""
    if kind is list:
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if kind is float:
        return type(value) in (int, float)
    if issubclass(kind, str):
        return isinstance(value, str)
    return type(value) is kind
