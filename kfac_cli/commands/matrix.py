"""The `matrix` group: small operations on whole arrays."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kfac_cli.arrays import Floats, LazyArray
from kfac_cli.commands.compare import match_names
from kfac_cli.commands.output import Output, Writer, note_widening, show_values
from kfac_cli.commands.selection import Selection, describe
from kfac_cli.core import algebra
from kfac_cli.core.precision import coarsest, narrow
from kfac_cli.core.survey import frobenius
from kfac_cli.errors import DimensionMismatchError, require_range
from kfac_cli.io.contents import Unreadable
from kfac_cli.io.source import Source, open_source
from kfac_cli.report import Column, Report

COLUMNS = (
    Column("name", "name"),
    Column("shape", "shape"),
    Column("dtype", "type"),
    Column("frobenius", "Frobenius norm"),
)
Operation = Callable[..., Floats]


def kron(a: str, b: str, raw: bool, output: Output) -> Report:
    report = Report("matrix kron", COLUMNS, heading=[f"{a} (x) {b}"])
    sources = [open_source(text, raw) for text in (a, b)]
    describe(sources, report)
    operands = {"result": [source.single().array for source in sources]}
    return _apply(algebra.kron, operands, sources, output, report)


def ema(current: str, new: str, decay: float, selection: Selection, output: Output) -> Report:
    require_range("--decay", decay, 0, 1)
    report = Report("matrix ema", COLUMNS, {"decay": decay})
    report.heading.append(f"{decay:g} * {current} + {1 - decay:g} * {new}")
    sources = open_source(current, selection.raw), open_source(new, selection.raw)
    operands = {}
    for name, left, right in match_names(*sources, selection, report):
        if left is None or right is None:
            has, lacks = (new, current) if left is None else (current, new)
            raise DimensionMismatchError(
                f"{name} is in {has} but missing from {lacks}. Leave it out with --exclude."
            )
        for array in (left, right):
            if isinstance(array, Unreadable):
                raise array.error()
        operands[name] = [left, right]
    return _apply(partial(algebra.moving_average, decay=decay), operands, sources, output, report)


def diag(vector: str, raw: bool, output: Output) -> Report:
    report = Report("matrix diag", COLUMNS, heading=[f"diag({vector})"])
    return _unary(algebra.diagonal, vector, raw, output, report)


def symmetrize(matrix: str, raw: bool, output: Output) -> Report:
    report = Report("matrix symmetrize", COLUMNS, heading=[f"(M + M^T) / 2 of {matrix}"])
    return _unary(algebra.symmetric_part, matrix, raw, output, report)


def clamp(vector: str, low: float | None, high: float | None, raw: bool, output: Output) -> Report:
    report = Report("matrix clamp", COLUMNS, {"min": low, "max": high})
    ends = "-inf" if low is None else f"{low:g}", "inf" if high is None else f"{high:g}"
    report.heading.append(f"{vector} clamped to [{ends[0]}, {ends[1]}]")

    def operation(array: LazyArray) -> Floats:
        return algebra.clamp(array, low, high, output.result_type([array]))

    return _unary(operation, vector, raw, output, report)


def _unary(operation: Operation, text: str, raw: bool, output: Output, report: Report) -> Report:
    source = open_source(text, raw)
    describe([source], report)
    entry = source.single()
    name = "result" if text == "-" else entry.name
    return _apply(operation, {name: [entry.array]}, [source], output, report)


def _apply(
    operation: Operation,
    operands: dict[str, list[LazyArray]],
    sources: Sequence[Source],
    output: Output,
    report: Report,
) -> Report:
    writer = Writer(output, list(operands), sources, report)

    def results() -> Iterator[tuple[str, LazyArray]]:
        for name, arrays in operands.items():
            exact = operation(*arrays)
            values = narrow(exact, output.result_type(arrays), name)
            row = {"name": name, "shape": values.shape, "dtype": values.dtype.name}
            report.rows.append(row | {"frobenius": frobenius(exact)})
            if len(operands) == 1:
                show_values(report, name, values)
            yield writer.result(name, values)

    writer.stream(results())
    types = [(coarsest(a.dtype for a in x), output.result_type(x)) for x in operands.values()]
    note_widening(report, types)
    return report
