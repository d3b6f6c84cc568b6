"""The `matrix` group: small operations on whole arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kfac_cli.commands.transform import algebra
from kfac_cli.errors import DimensionMismatchError, require_range
from kfac_cli.model.arrays import Array, Floats, LazyArray
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot, readable
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import coarsest, narrow
from kfac_cli.output.writer import Output, Writer, small_values, widening
from kfac_cli.report.content import Column
from kfac_cli.report.remarks import Skipped
from kfac_cli.report.result import Result
from kfac_cli.sources.opening import Sources, described, passed_over
from kfac_cli.sources.pairing import match_names
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option

COLUMNS = (
    Column("name", "name"),
    Column("shape", "shape"),
    Column("dtype", "type"),
    Column("frobenius", "Frobenius norm"),
)
Operation = Callable[..., Floats]


def kron(a: str, b: str, raw: bool, output: Output) -> Result:
    with Sources(raw) as opened:
        snapshots = [opened.one(text) for text in (a, b)]
        start = Result("matrix kron", COLUMNS, {}, [], described(snapshots), [f"{a} (x) {b}"])
        operands = {"result": [snapshot.single().array for snapshot in snapshots]}
        return _apply(algebra.kron, operands, snapshots, output, start)


def ema(current: str, new: str, decay: float, selection: Selection, output: Output) -> Result:
    require_range("decay", decay, 0, 1)
    with Sources(selection.raw, selection.config) as opened:
        snapshots, operands = (opened.one(current), opened.one(new)), {}
        pairs, remarks = match_names(*snapshots, selection)
        derived = {x for s in snapshots for b in s.layers for x in b.derived if not s.named}
        # Corrected eigenvalues are means too, which a plain file's owner may want to average.
        derived -= {b.corrected for s in snapshots for b in s.layers if not b.library}
        if passed := [pair for pair in pairs if derived & {pair.left, pair.right}]:
            remarks += passed_over(
                current, [pair.name for pair in passed], "derived, so no average of them holds"
            )
            remarks += [
                Skipped(*x.key, "it is derived from a factor.")
                for pair in passed
                for x in pair[1:]
                if isinstance(x, Entry)
            ]
        if passed == pairs:
            raise selection.nothing_matched(snapshots, "array to average")
        for name, left, right in (pair for pair in pairs if pair not in passed):
            if left is None or right is None:
                has, lacks = (new, current) if left is None else (current, new)
                raise DimensionMismatchError(
                    f"{name} is in {has} but missing from {lacks}. "
                    f"Leave it out with {option('exclude')}."
                )
            operands[name] = [readable(left).array, readable(right).array]
        heading = [f"{decay:g} * {current} + {1 - decay:g} * {new}"]
        start = Result("matrix ema", COLUMNS, {"decay": decay}, [], remarks, heading)
        return _apply(
            partial(algebra.moving_average, decay=decay), operands, snapshots, output, start
        )


def diag(vector: str, raw: bool, output: Output) -> Result:
    return _unary("diag", f"diag({vector})", algebra.diagonal, vector, raw, output)


def symmetrize(matrix: str, raw: bool, output: Output) -> Result:
    heading = f"(M + M^T) / 2 of {matrix}"
    return _unary("symmetrize", heading, algebra.symmetric_part, matrix, raw, output)


def clamp(vector: str, low: float | None, high: float | None, raw: bool, output: Output) -> Result:
    def operation(array: LazyArray) -> Floats:
        return algebra.clamp(array, low, high, output.result_type([array]))

    ends = "-inf" if low is None else f"{low:g}", "inf" if high is None else f"{high:g}"
    heading = f"{vector} clamped to [{ends[0]}, {ends[1]}]"
    return _unary("clamp", heading, operation, vector, raw, output, min=low, max=high)


def _unary(
    name: str, title: str, operation: Operation, text: str, raw: bool, output: Output, **given: Any
) -> Result:
    with Sources(raw) as opened:
        entry = (snapshot := opened.one(text)).single()
        start = Result(f"matrix {name}", COLUMNS, given, [], described([snapshot]), [title])
        operands = {"result" if text == "-" else entry.name: [entry.array]}
        return _apply(operation, operands, [snapshot], output, start)


def _apply(
    operation: Operation,
    operands: dict[str, list[LazyArray]],
    snapshots: Sequence[Snapshot],
    output: Output,
    start: Result,
) -> Result:
    rows, shown = [], {}

    def results() -> Iterator[tuple[str, Array]]:
        for name, arrays in operands.items():
            exact = operation(*arrays)
            values = narrow(exact, output.result_type(arrays), name)
            row = {"name": name, "shape": values.shape, "dtype": values.dtype.name}
            rows.append(row | {"frobenius": frobenius(exact)})
            shown.update(small_values({name: values}) if len(operands) == 1 else {})
            yield name, values

    result = Writer(output, list(operands), snapshots).stream(start, results())
    types = [(coarsest(a.dtype for a in x), output.result_type(x)) for x in operands.values()]
    return replace(result, rows=rows, values=shown, remarks=[*result.remarks, *widening(types)])
