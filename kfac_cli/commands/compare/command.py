"""`compare`: are two sources equal, and if not, why."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter

from kfac_cli.commands.compare.context import Known
from kfac_cli.commands.compare.derived import Derived
from kfac_cli.commands.compare.hints.order import explain
from kfac_cli.commands.compare.hints.pair import MAX_WIDTH, too_large
from kfac_cli.errors import KfacError
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Problem, Snapshot, readable
from kfac_cli.numerics.differences.comparison import PASSING, Agreement, Comparison, Tolerance
from kfac_cli.options.keywords import checked_keywords
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Skipped, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.progress import track
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import FilePath, Source, Sources
from kfac_cli.sources.pairing import Renames, match_names, suggest
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import count, dims, natural, some

COLUMNS = (
    Column("name", "name"),
    Column("status", "status"),
    Column("max_abs_error", "max abs error"),
    Column("relative_error", "relative error"),
    Column("scale", "scale"),
    Column("hint", "hint"),
    Column("cause"),
    Column("atol"),
    Column("rtol"),
)
# The most causes that are spelt out under the table.
CAUSES = 12
Names = Mapping[Entry | Problem | None, str]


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
    rename: Sequence[str] | Mapping[str, str] = (),
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    config: FilePath | None = None,
    jobs: int | None = None,
) -> Result:
    """Is size(actual - expected) <= atol + rtol * size(expected) throughout? If not, why."""
    rows, shapes, large = list[Row](), [], []
    workers, renames = Workers(jobs), Renames.parse(rename or ())

    def judged(left: Entry | None, right: Entry | None) -> Row:
        if left is None or right is None:
            verdict = Agreement("missing" if left is None else "extra")
            return verdict._asdict() | {"atol": None, "rtol": None}
        dtypes = [precision] if precision else [left.array.dtype, right.array.dtype]
        tolerance = Tolerance.choose(atol, rtol, dtypes)
        comparison = Comparison(tolerance, equal_nan, up_to_scale, workers.total)
        verdict = derived.explain(left, right, comparison) or explain(
            left.array, right.array, comparison, partial(known.context, left, right)
        )
        return verdict._asdict() | tolerance._asdict()

    with Sources(raw, config) as opened:
        mine, theirs = opened.one(actual, "actual"), opened.one(expected, "expected")
        selection = Selection(select, exclude, raw, precision)
        pairs, remarks = match_names(mine, theirs, selection, renames)
        derived, known = Derived([mine, theirs]), Known(mine, theirs)
        for name, *sides in track(pairs, len(pairs), "Comparing") if pairs[1:] else pairs:
            try:
                left, right = (side and readable(side) for side in sides)
                rows.append({"name": name} | judged(left, right))
            except KfacError as error:
                remarks.append(Message("error", error.text))
                remarks += [Skipped(*x.key, error.text) for x in sides if isinstance(x, Entry)]
                continue
            if left and too_large(left.array) and rows[-1]["status"] == "different":
                large += [name] * (rows[-1]["hint"] in (None, "rounding"))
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
    parameters |= {"rename": [*map("=".join, renames.prefixes.items())]} if rename else {}
    if large:
        text = f"above {MAX_WIDTH} x {MAX_WIDTH} entries the costly hints are not tried"
        remarks.append(Message("note", f"{text}: {some(large, 3)}."))
    heading = [f"{mine.source} against {theirs.source}"]
    for limits in sorted(used):
        names = [row["name"] for row in rows if (row["atol"], row["rtol"]) == limits]
        rule = "passes when |error| <= {:g} + {:g} * |expected|, by largest entry and by RMS"
        heading.append((f"{some(names, 2)}: " if len(used) > 1 else "") + rule.format(*limits))
    failing = [row for row in rows if row["status"] not in PASSING]
    closing = [f"Shapes differ: {some(shapes, 3)}."] if shapes else []
    closing += _explanations(rows, up_to_scale, mine, {x.left: x.name for x in pairs})
    if offer := suggest([x.name for x in pairs if x.left], [x.name for x in pairs if x.right]):
        closing.append(f"The names differ by a prefix: {option('rename', offer)} would pair them.")
    tally = f"{count(len(rows), 'array')} compared: {len(failing) or 'none'} failed."
    closing.append(f"Incomplete: {tally}" if troubled(remarks) else tally)
    rows = failing if only_differences else rows
    return Result(
        "compare", COLUMNS, parameters, rows, remarks, heading, closing, gate_failed=bool(failing)
    )


def _explanations(rows: list[Row], up_to_scale: bool, actual: Snapshot, names: Names) -> list[str]:
    """What the hints add up to."""
    lines, passing = [], [row for row in rows if row["status"] in PASSING]
    scaled = [row for row in rows if row["hint"] == "scaled"]
    if up_to_scale:
        scaled += [row for row in passing if row["scale"] and not _agree(row["scale"], 1, [row])]
    if scaled:
        lines += _scale_lines(scaled, rows) + _product_lines(scaled + passing, actual, names)
    causes = defaultdict[str, list[str]](list)
    for row in filter(itemgetter("cause"), rows):
        causes[row["cause"]].append(row["name"])
    lines += [f"{some(found, 3)}: {cause}" for cause, found in causes.items()][:CAUSES]
    more = f"{count(len(causes) - CAUSES, 'more cause')}: see each row's `cause` in the JSON."
    return lines + [more] * (len(causes) > CAUSES)


def _scale_lines(scaled: list[Row], rows: list[Row]) -> list[str]:
    scale = sorted(row["scale"] for row in scaled)[len(scaled) // 2]
    if not all(_agree(row["scale"], scale, [row]) for row in scaled):
        return []
    if len(scaled) == len(rows) > 1:
        which = f"All {len(rows)} arrays are"
    else:
        which = some(row["name"] for row in scaled) + (" is" if len(scaled) == 1 else " are")
    return [f"{which} scaled by one factor: actual = {scale:.6g} * expected."]


def _product_lines(rows: list[Row], actual: Snapshot, names: Names) -> list[str]:
    named, cancelling = {row["name"]: row for row in rows if row["scale"]}, []
    for block in sorted(actual.layers, key=lambda block: natural(block.name)):
        sides = [row for e in block.sides.values() if (row := named.get(names.get(e)))]
        if len(sides) == 2 and not _agree(sides[0]["scale"], 1, sides[:1]):
            cancelling += [block.name] * _agree(sides[0]["scale"] * sides[1]["scale"], 1, sides)
    if not cancelling:
        return []
    return [f"The scales of A and G cancel in {some(cancelling)}: the product agrees."]


def _agree(scale: float, other: float, rows: list[Row]) -> bool:
    """Are two fitted scales the same, to the tolerance that the rows were judged by?"""
    return math.isclose(scale, other, rel_tol=max(1e-6, sum(row["rtol"] for row in rows)))
