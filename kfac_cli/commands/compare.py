"""`compare`: are two sources equal, and if not, why."""

import math
from collections import defaultdict
from typing import NamedTuple

from kfac_cli.arrays import LazyArray
from kfac_cli.commands.selection import ROLE, Selection, describe, note_passed_over
from kfac_cli.core.difference import PASSING, Comparison, Tolerance, Verdict
from kfac_cli.errors import KfacError, require_range
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.io.source import Source, open_source
from kfac_cli.progress import track
from kfac_cli.report import Column, Report, Row
from kfac_cli.text import count, dims, natural, some
from kfac_cli.workers import Workers

COLUMNS = (
    Column("name", "name"),
    Column("status", "status"),
    Column("max_abs_error", "max abs error"),
    Column("relative_error", "relative error"),
    Column("scale", "scale"),
    Column("hint", "hint"),
    Column("atol"),
    Column("rtol"),
)
HINTS = {
    "transposed": "would pass transposed",
    "bias": "would pass without the last row or column of the larger side, which may be a bias",
    "rounding": "would pass at bfloat16's tolerance (--rtol 1.6e-2)",
}


class CompareOptions(NamedTuple):
    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = False
    up_to_scale: bool = False
    only_differences: bool = False


class Match(NamedTuple):
    name: str
    left: LazyArray | None
    right: LazyArray | None


def match_names(left: Source, right: Source, selection: Selection, report: Report) -> list[Match]:
    """Two single arrays whatever their names, or else name by name within the groups named."""
    describe([left, right], report)
    for source in (left, right):
        text = [e.name for e in source.entries if isinstance(e.array, NotNumbers) and not e.beside]
        note_passed_over(report, source, text, "not numbers")
        if not source.subjects:
            raise Selection().nothing_matched([source], "array of numbers")
    sides = [{s.relative(entry.name): entry for entry in s.subjects} for s in (left, right)]
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = dict(zip(sides[0], sides[1].values(), strict=True))

    def selected(name: str) -> bool:
        entries = [side[name] for side in sides if name in side]
        return any(selection.covers(e, name, *(other.name for other in entries)) for e in entries)

    found = [
        Match(name, *(side[name].array if name in side else None for side in sides))
        for name in sorted(sides[0] | sides[1], key=natural)
        if selected(name)
    ]
    if not found:
        raise selection.nothing_matched([left, right], "array")
    return found


def compare(
    actual: str, expected: str, options: CompareOptions, selection: Selection, workers: Workers
) -> Report:
    require_range("--atol", options.atol, 0)
    require_range("--rtol", options.rtol, 0)
    report = Report("compare", COLUMNS, options._asdict())
    sources = open_source(actual, selection.raw), open_source(expected, selection.raw)
    pairs, shapes = match_names(*sources, selection, report), []
    for name, left, right in track(pairs, len(pairs), "Comparing") if pairs[1:] else pairs:
        try:
            report.rows.append({"name": name} | _compare(left, right, options, selection, workers))
        except KfacError as error:
            report.errors.append(str(error))
        else:
            if left and right and left.shape != right.shape:
                shapes.append(f"{name} is {dims(left.shape)} against {dims(right.shape)}")

    used = {(row["atol"], row["rtol"]) for row in report.rows if row["atol"] is not None}
    if len(used) == 1:
        report.parameters |= dict(zip(("atol", "rtol"), next(iter(used)), strict=True))
    report.heading.append(f"{actual} against {expected}")
    for atol, rtol in sorted(used):
        names = [row["name"] for row in report.rows if (row["atol"], row["rtol"]) == (atol, rtol)]
        rule = (
            f"passes when |error| <= {atol:g} + {rtol:g} * |expected|, by largest entry and by RMS"
        )
        report.heading.append(f"{some(names, 2)}: {rule}" if len(used) > 1 else rule)
    failing = [row for row in report.rows if row["status"] not in PASSING]
    report.gate_failed = bool(failing)
    report.summary += [f"Shapes differ: {some(shapes, 3)}."] if shapes else []
    report.summary += _explanations(report.rows, options.up_to_scale)
    total = count(len(report.rows), "array")
    report.summary.append(f"{total} compared: {len(failing) or 'none'} failed.")
    if options.only_differences:
        report.rows = failing
    return report


def _compare(
    actual: LazyArray | None,
    expected: LazyArray | None,
    options: CompareOptions,
    selection: Selection,
    workers: Workers,
) -> Row:
    for array in (actual, expected):
        if isinstance(array, Unreadable):
            raise array.error()
    if actual is None or expected is None:
        verdict = Verdict("missing" if actual is None else "extra")
        return verdict._asdict() | {"atol": None, "rtol": None}
    dtypes = [selection.precision] if selection.precision else [actual.dtype, expected.dtype]
    tolerance = Tolerance.choose(options.atol, options.rtol, dtypes)
    comparison = Comparison(tolerance, options.equal_nan, options.up_to_scale, workers.total)
    return comparison.explain(actual, expected)._asdict() | tolerance._asdict()


def _explanations(rows: list[Row], up_to_scale: bool) -> list[str]:
    """What the hints add up to."""
    lines, passing = [], [row for row in rows if row["status"] in PASSING]
    scaled = [row for row in rows if row["hint"] == "scaled"]
    if up_to_scale:
        scaled += [row for row in passing if row["scale"] and not _agree(row["scale"], 1, [row])]
    if scaled:
        lines += _scale_lines(scaled, rows) + _product_lines(scaled + passing)
    for hint, meaning in HINTS.items():
        if names := [row["name"] for row in rows if row["hint"] == hint]:
            lines.append(f"{some(names)} {meaning}.")
    return lines


def _scale_lines(scaled: list[Row], rows: list[Row]) -> list[str]:
    scale = sorted(row["scale"] for row in scaled)[len(scaled) // 2]
    if not all(_agree(row["scale"], scale, [row]) for row in scaled):
        return []
    if len(scaled) == len(rows) > 1:
        which = f"All {len(rows)} arrays are"
    else:
        which = some(row["name"] for row in scaled) + (" is" if len(scaled) == 1 else " are")
    return [f"{which} scaled by one factor: actual = {scale:.6g} * expected."]


def _product_lines(rows: list[Row]) -> list[str]:
    layers: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        if row["scale"] and (named := ROLE.fullmatch(row["name"])):
            layers[named["layer"] or "the layer"][named["role"].upper()] = row
    cancelling = [
        layer
        for layer, sides in layers.items()
        if len(sides) == 2
        and not _agree(sides["A"]["scale"], 1, [sides["A"]])
        and _agree(sides["A"]["scale"] * sides["G"]["scale"], 1, list(sides.values()))
    ]
    if not cancelling:
        return []
    return [f"The scales of A and G cancel in {some(cancelling)}: the product agrees."]


def _agree(scale: float, other: float, rows: list[Row]) -> bool:
    """Are two fitted scales the same, to the tolerance that the rows were judged by?"""
    return math.isclose(scale, other, rel_tol=max(1e-6, sum(row["rtol"] for row in rows)))
