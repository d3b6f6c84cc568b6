"""`compare`: are two sources equal, and if not, why."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kfac_cli.commands.compare_derived import Derived
from kfac_cli.commands.keywords import checked_keywords
from kfac_cli.commands.selection import (
    Selection,
)
from kfac_cli.commands.skipped import left_out
from kfac_cli.commands.sources import FilePath, Source, Sources, described, passed_over
from kfac_cli.core.differences.comparison import PASSING, Comparison, Tolerance, Verdict
from kfac_cli.errors import KfacError
from kfac_cli.model.blocks import Entry
from kfac_cli.model.result import Column, Remark, Result, Row, Said, Skipped, troubled
from kfac_cli.model.snapshot import Problem, Snapshot, readable
from kfac_cli.progress import track
from kfac_cli.spelling import option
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
    "rounding": f"would pass at bfloat16's tolerance ({option('rtol', 1.6e-2)})",
}


class Match(NamedTuple):
    name: str
    left: Entry | Problem | None
    right: Entry | Problem | None


def match_names(
    left: Snapshot, right: Snapshot, selection: Selection
) -> tuple[list[Match], list[Remark]]:
    """Two single arrays whatever their names, or else name by name within the groups named."""
    remarks = described([left, right])
    for s in (left, right):
        remarks += passed_over(s.source, [x.name for x in s.texts if not x.beside], "not numbers")
        if not s.subjects:
            raise Selection().nothing_matched([s], "array of numbers")
    sides = [{s.relative(x.name): x for x in s.subjects} for s in (left, right)]
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = dict(zip(sides[0], sides[1].values(), strict=True))

    def selected(name: str) -> bool:
        held = [side[name] for side in sides if name in side]
        return any(selection.covers(x, name, *(other.name for other in held)) for x in held)

    # One library saves what it derives and another does not, and neither is at fault.
    lone = (x for side in sides for name, x in side.items() if not all(name in s for s in sides))
    unmatched = (left.applied | right.applied).intersection(lone)
    sides = [{name: x for name, x in side.items() if x not in unmatched} for side in sides]
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = dict(zip(sides[0], sides[1].values(), strict=True))
    names = filter(selected, sorted(sides[0] | sides[1], key=natural))
    if not (found := [Match(name, sides[0].get(name), sides[1].get(name)) for name in names]):
        raise selection.nothing_matched([left, right], "array")

    def why(entry: Entry) -> str:
        if entry in unmatched:
            return "it is derived from the factors, and only this side holds it."
        return "it is kept beside the library's curvature, and is no part of it."

    remarks += left_out([left, right], selection, {*left.arrays, *right.arrays} - unmatched, why)
    return found, remarks


@checked_keywords
def compare(
    actual: Source,
    expected: Source,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
    up_to_scale: bool = False,
    only_differences: bool = False,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    config: FilePath | None = None,
    jobs: int | None = None,
) -> Result:
    """Is size(actual - expected) <= atol + rtol * size(expected) throughout? If not, why."""
    rows, shapes, workers = list[Row](), [], Workers(jobs)

    def judged(left: Entry | None, right: Entry | None) -> Row:
        if left is None or right is None:
            verdict = Verdict("missing" if left is None else "extra")
            return verdict._asdict() | {"atol": None, "rtol": None}
        dtypes = [precision] if precision else [left.array.dtype, right.array.dtype]
        tolerance = Tolerance.choose(atol, rtol, dtypes)
        comparison = Comparison(tolerance, equal_nan, up_to_scale, workers.total)
        verdict = derived.explain(left, right, comparison) or comparison.explain(
            left.array, right.array
        )
        return verdict._asdict() | tolerance._asdict()

    with Sources(raw, config) as opened:
        mine, theirs = opened.one(actual, "actual"), opened.one(expected, "expected")
        pairs, remarks = match_names(mine, theirs, Selection(select, exclude, raw, precision))
        derived = Derived([mine, theirs])
        for name, *sides in track(pairs, len(pairs), "Comparing") if pairs[1:] else pairs:
            try:
                left, right = (side and readable(side) for side in sides)
                rows.append({"name": name} | judged(left, right))
            except KfacError as error:
                remarks.append(Said("error", error.text))
                remarks += [Skipped(*x.key, error.text) for x in sides if isinstance(x, Entry)]
                continue
            if left and right and left.array.shape != right.array.shape:
                shapes.append(
                    f"{name} is {dims(left.array.shape)} against {dims(right.array.shape)}"
                )

    used = {(row["atol"], row["rtol"]) for row in rows if row["atol"] is not None}
    parameters: Row = dict(
        zip(("atol", "rtol"), *used if len(used) == 1 else [(atol, rtol)], strict=True)
    )
    parameters |= {"equal_nan": equal_nan, "up_to_scale": up_to_scale}
    parameters["only_differences"] = only_differences
    heading = [f"{mine.source} against {theirs.source}"]
    for limits in sorted(used):
        names = [row["name"] for row in rows if (row["atol"], row["rtol"]) == limits]
        rule = "passes when |error| <= {:g} + {:g} * |expected|, by largest entry and by RMS"
        heading.append((f"{some(names, 2)}: " if len(used) > 1 else "") + rule.format(*limits))
    failing = [row for row in rows if row["status"] not in PASSING]
    closing = [f"Shapes differ: {some(shapes, 3)}."] if shapes else []
    closing += _explanations(rows, up_to_scale, mine)
    tally = f"{count(len(rows), 'array')} compared: {len(failing) or 'none'} failed."
    closing.append(f"Incomplete: {tally}" if troubled(remarks) else tally)
    rows = failing if only_differences else rows
    return Result(
        "compare", COLUMNS, parameters, rows, remarks, heading, closing, gate_failed=bool(failing)
    )


def _explanations(rows: list[Row], up_to_scale: bool, actual: Snapshot) -> list[str]:
    """What the hints add up to."""
    lines, passing = [], [row for row in rows if row["status"] in PASSING]
    scaled = [row for row in rows if row["hint"] == "scaled"]
    if up_to_scale:
        scaled += [row for row in passing if row["scale"] and not _agree(row["scale"], 1, [row])]
    if scaled:
        lines += _scale_lines(scaled, rows) + _product_lines(scaled + passing, actual)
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


def _product_lines(rows: list[Row], actual: Snapshot) -> list[str]:
    named, cancelling = {row["name"]: row for row in rows if row["scale"]}, []
    for block in sorted(actual.blocks, key=lambda block: natural(block.name)):
        sides = [row for e in block.sides.values() if (row := named.get(actual.relative(e.name)))]
        if len(sides) == 2 and not _agree(sides[0]["scale"], 1, sides[:1]):
            cancelling += [block.name] * _agree(sides[0]["scale"] * sides[1]["scale"], 1, sides)
    if not cancelling:
        return []
    return [f"The scales of A and G cancel in {some(cancelling)}: the product agrees."]


def _agree(scale: float, other: float, rows: list[Row]) -> bool:
    """Are two fitted scales the same, to the tolerance that the rows were judged by?"""
    return math.isclose(scale, other, rel_tol=max(1e-6, sum(row["rtol"] for row in rows)))
