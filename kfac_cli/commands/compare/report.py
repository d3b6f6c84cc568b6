"""The report of `compare`: a row for each name, and what the rows add up to."""

import math
from collections import defaultdict
from collections.abc import Sequence

from kfac_cli.commands.compare.hints.streaming import Reshaped, Rounding
from kfac_cli.commands.compare.judge import Outcome
from kfac_cli.commands.compare.options import CompareOptions
from kfac_cli.commands.compare.pair import MAX_WIDTH, too_large
from kfac_cli.commands.compare.scales import cancelling_layers, common_scale, scaled_pairs
from kfac_cli.commands.compare.survey import Survey
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.differences.comparison import Tolerance, Where
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.sources.pairing import Match
from kfac_cli.sources.renames import Renames, suggest
from kfac_cli.spelling import option
from kfac_cli.text import count, dims, some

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
    Column("where"),
)
# The most causes that are spelt out under the table.
MAX_CAUSES = 12
# Relative errors are printed to four digits, so two that are closer than this look the same.
SAME_ERROR = 1e-3


def build_report(
    actual: Snapshot,
    expected: Snapshot,
    matches: Sequence[Match],
    survey: Survey,
    remarks: Sequence[Remark],
    options: CompareOptions,
) -> Result:
    """Return the result of `compare`. Each of `matches` that could be read has an outcome."""
    outcomes = survey.outcomes
    failing = [outcome for outcome in outcomes if not outcome.agreement.passed]
    shown = failing if options.only_differences else outcomes
    tally = f"{count(len(outcomes), 'array')} compared: {len(failing) or 'none'} failed."
    if troubled(remarks):
        tally = f"Incomplete: {tally}"
    return Result(
        "compare",
        COLUMNS,
        parameters=_parameters(outcomes, options),
        rows=[_row(outcome) for outcome in shown],
        remarks=[*remarks, *_size_notes(failing)],
        heading=[f"{actual.source} against {expected.source}", *_tolerance_lines(outcomes)],
        closing=[
            *_shape_lines(failing),
            *_scale_lines(outcomes, actual, options.up_to_scale),
            *_cause_lines(outcomes),
            *_where_lines(failing),
            *_worst_lines(failing),
            *survey.lines,
            *_rename_lines(matches),
            tally,
        ],
        gate_failed=bool(failing),
    )


def _row(outcome: Outcome) -> Row:
    values = {"name": outcome.name, **outcome.agreement._asdict()}
    if outcome.tolerance:
        values.update(outcome.tolerance._asdict())
    if where := outcome.agreement.where:
        values["where"] = {"rows": where.rows, "columns": where.columns}
    return {column.key: values.get(column.key) for column in COLUMNS}


def _names_by_tolerance(outcomes: Sequence[Outcome]) -> dict[Tolerance, list[str]]:
    names = defaultdict(list)
    for outcome in outcomes:
        if outcome.tolerance:
            names[outcome.tolerance].append(outcome.name)
    return names


def _parameters(outcomes: Sequence[Outcome], options: CompareOptions) -> Row:
    """Return the options for the JSON. If one tolerance served every pair, that one is given."""
    parameters: Row = {
        "atol": options.atol,
        "rtol": options.rtol,
        "equal_nan": options.equal_nan,
        "up_to_scale": options.up_to_scale,
        "reshape": options.reshape,
        "only_differences": options.only_differences,
    }
    tolerances = list(_names_by_tolerance(outcomes))
    if len(tolerances) == 1:
        parameters.update(tolerances[0]._asdict())
    if options.rename:
        prefixes = Renames.parse(options.rename).prefixes
        parameters["rename"] = [f"{old}={new}" for old, new in prefixes.items()]
    return parameters


def _tolerance_lines(outcomes: Sequence[Outcome]) -> list[str]:
    """Return a line for each tolerance that was used. Of several, each names its arrays."""
    names = _names_by_tolerance(outcomes)
    lines = []
    for tolerance in sorted(names):
        bound = f"{tolerance.atol:g} + {tolerance.rtol:g} * |expected|"
        line = f"passes when |error| <= {bound}, by largest entry and by RMS"
        if len(names) > 1:
            line = f"{some(names[tolerance], 2)}: {line}"
        lines.append(line)
    return lines


def _size_notes(failing: Sequence[Outcome]) -> list[Message]:
    """Return a note that names the pairs which a hint might have explained, were they smaller."""
    names = []
    for outcome in failing:
        agreement = outcome.agreement
        # `rounding` is tried after the costly hints, so one of those might have come first.
        unexplained = agreement.status == "different" and agreement.hint in (None, Rounding.name)
        if unexplained and outcome.actual and too_large(outcome.actual.array):
            names.append(outcome.name)
    if not names:
        return []
    text = f"above {MAX_WIDTH} x {MAX_WIDTH} entries the costly hints are not tried"
    return [Message("note", f"{text}: {some(names, 3)}.")]


def _shape_lines(outcomes: Sequence[Outcome]) -> list[str]:
    """Return a line with the shapes of the pairs that have two, if there are any."""
    clauses = []
    for outcome in outcomes:
        if outcome.actual and outcome.expected:
            actual = outcome.actual.array.shape
            expected = outcome.expected.array.shape
            if actual != expected:
                clauses.append(f"{outcome.name} is {dims(actual)} against {dims(expected)}")
    lines = [f"Shapes differ: {some(clauses, 3)}."] if clauses else []
    if names := [outcome.name for outcome in outcomes if outcome.agreement.hint == Reshaped.name]:
        lines.append(f"With {option('reshape')}, {some(names, 3)} would pass.")
    return lines


def _scale_lines(outcomes: Sequence[Outcome], actual: Snapshot, up_to_scale: bool) -> list[str]:
    """Return a line if the scaled pairs share one scale, and one if A's and G's cancel."""
    fits = scaled_pairs(outcomes, up_to_scale)
    if not fits:
        return []
    lines = []
    scale = common_scale(fits)
    if scale is not None:
        if len(fits) == 1:
            subject = f"{fits[0].name} is"
        elif len(fits) == len(outcomes):
            subject = f"All {len(fits)} arrays are"
        else:
            subject = f"{some(fit.name for fit in fits)} are"
        lines.append(f"{subject} scaled by one factor: actual = {scale:.6g} * expected.")
    if layers := cancelling_layers(outcomes, actual.layers):
        lines.append(f"The scales of A and G cancel in {some(layers)}: the product agrees.")
    return lines


def _cause_lines(outcomes: Sequence[Outcome]) -> list[str]:
    """Return a line for each distinct cause, with the arrays that have it."""
    names_by_cause = defaultdict(list)
    for outcome in outcomes:
        if outcome.agreement.cause:
            names_by_cause[outcome.agreement.cause].append(outcome.name)
    lines = [f"{some(names, 3)}: {cause}" for cause, names in names_by_cause.items()]
    if len(lines) <= MAX_CAUSES:
        return lines
    rest = count(len(lines) - MAX_CAUSES, "more cause")
    return [*lines[:MAX_CAUSES], f"{rest}: see each row's `cause` in the JSON."]


def _where_lines(failing: Sequence[Outcome]) -> list[str]:
    """Return a line for each distinct place that holds a difference, with its arrays."""
    names_by_place = defaultdict(list)
    for outcome in failing:
        if outcome.agreement.where and outcome.expected:
            place = _place(outcome.agreement.where, outcome.expected.array.shape)
            names_by_place[place].append(outcome.name)
    lines = []
    for place, names in names_by_place.items():
        lines.append(f"{some(names, 3)}: the difference lies in {place}.")
    if len(lines) <= MAX_CAUSES:
        return lines
    rest = count(len(lines) - MAX_CAUSES, "more place")
    return [*lines[:MAX_CAUSES], f"{rest}: see each row's `where` in the JSON."]


def _place(where: Where, shape: Sequence[int]) -> str:
    """Return the words for `where` in an array of `shape`, such as "row 3 and column 3"."""
    parts = []
    if len(shape) == 1:
        return _indices(where.rows or [], shape[0], "entry", "entries")
    if where.rows:
        parts.append(_indices(where.rows, shape[-2], "row", "rows"))
    if where.columns:
        parts.append(_indices(where.columns, shape[-1], "column", "columns"))
    return (" and " if where.cross else " of ").join(parts)


def _indices(indices: list[int], length: int, noun: str, plural: str) -> str:
    """Return "rows 1, 4", or "every row but 7" where that is the shorter list."""
    if 2 * len(indices) > length:
        return f"every {noun} but {some(sorted(set(range(length)).difference(indices)))}"
    return f"{noun if len(indices) == 1 else plural} {some(indices)}"


def _worst_lines(failing: Sequence[Outcome]) -> list[str]:
    """Return a line that names the array with the largest relative error, if one stands out."""
    errors = {}
    for outcome in failing:
        if outcome.agreement.status == "different":
            errors[outcome.name] = outcome.agreement.relative_error or 0.0
    if not errors:
        return []
    worst = max(errors, key=errors.__getitem__)
    if math.isclose(errors[worst], min(errors.values()), rel_tol=SAME_ERROR):
        return []
    return [f"{worst} differs most, by a relative error of {errors[worst]:.3g}."]


def _rename_lines(matches: Sequence[Match]) -> list[str]:
    """Return a line that offers a `rename`, if one would pair most of the unpaired names."""
    actual = [match.name for match in matches if match.left]
    expected = [match.name for match in matches if match.right]
    rename = suggest(actual, expected)
    if rename is None:
        return []
    return [f"The names differ by a prefix: {option('rename', rename)} would pair them."]
