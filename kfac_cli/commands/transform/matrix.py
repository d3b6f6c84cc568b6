"""The `matrix` group: small operations on whole arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from kfac_cli.commands.transform import algebra
from kfac_cli.commands.transform.options import ClampOptions, EmaOptions, MatrixOptions
from kfac_cli.errors import DimensionMismatchError, require_range
from kfac_cli.model.arrays import Array, Floats, LazyArray
from kfac_cli.model.layer import Entry
from kfac_cli.model.snapshot import Snapshot, readable
from kfac_cli.numerics.norms import frobenius
from kfac_cli.numerics.precision import coarsest, narrow
from kfac_cli.options.config_file import load_config
from kfac_cli.options.groups import Writing
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.output.writer import Writer, small_values, widening, written_type
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Remark, Skipped
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.sources.formats.address import STDIN
from kfac_cli.sources.opening import Sources, described, passed_over
from kfac_cli.sources.pairing import Match, match_names
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option

COLUMNS = (
    Column("name", "name"),
    Column("shape", "shape"),
    Column("dtype", "type"),
    Column("frobenius", "Frobenius norm"),
)
# Takes one lazy array for each operand, and returns the result in float64.
Operation = Callable[..., Floats]


def kron(a: str, b: str, options: MatrixOptions) -> Result:
    """Write the Kronecker product [m p, n q] of the matrices at `a` [m, n] and `b` [p, q]."""
    with Sources(options.raw) as opened:
        snapshots = [opened.one(a), opened.one(b)]
        result = Result("matrix kron", COLUMNS, {}, [], described(snapshots), [f"{a} (x) {b}"])
        operands = {"result": [snapshot.single().array for snapshot in snapshots]}
        return _apply(algebra.kron, operands, snapshots, options, result)


def ema(current: str, new: str, options: EmaOptions, runtime: Runtime) -> Result:
    """Write decay * current + (1 - decay) * new, for each pair of arrays of one name."""
    decay = options.decay
    require_range("decay", decay, 0, 1)
    selection = Selection(options.select, options.exclude)
    config = load_config(options.config)
    with Sources(options.raw, config) as opened:
        snapshots = [opened.one(current), opened.one(new)]
        matches, remarks = match_names(snapshots[0], snapshots[1], selection)
        remarks += warn_of_unapplied(config, options, runtime)
        derived = _not_averages(snapshots)
        operands = {}
        passed = []
        for match in matches:
            if match.left in derived or match.right in derived:
                passed.append(match)
            else:
                operands[match.name] = _both_arrays(match, current, new)
        if not operands:
            raise selection.nothing_matched(snapshots, "array to average")
        remarks += _on_derived(current, passed)
        heading = [f"{decay:g} * {current} + {1 - decay:g} * {new}"]
        result = Result("matrix ema", COLUMNS, {"decay": decay}, [], remarks, heading)
        average = partial(algebra.moving_average, decay=decay)
        return _apply(average, operands, snapshots, options, result)


def _not_averages(snapshots: Sequence[Snapshot]) -> set[Entry]:
    """Return the bases, roots and so on, of which an average means nothing.

    One that its address names is left for the user to decide on.
    """
    derived: set[Entry] = set()
    for snapshot in snapshots:
        if snapshot.named:
            continue
        for layer in snapshot.layers:
            derived.update(layer.derived)
            if layer.corrected and not layer.library:
                # These are means too, which a plain file's owner may want to average.
                derived.discard(layer.corrected)
    return derived


def _both_arrays(match: Match, current: str, new: str) -> list[LazyArray]:
    """Return the current and the new array of `match`, or raise if a source lacks its own."""
    if match.left is None or match.right is None:
        has, lacks = (new, current) if match.left is None else (current, new)
        raise DimensionMismatchError(
            f"{match.name} is in {has} but missing from {lacks}. "
            f"Leave it out with {option('exclude')}."
        )
    return [readable(match.left).array, readable(match.right).array]


def _on_derived(source: str, matches: Sequence[Match]) -> list[Remark]:
    """Return the note and the records for derived arrays that were not averaged."""
    names = [match.name for match in matches]
    remarks = passed_over(source, names, "derived, so no average of them holds")
    for match in matches:
        for side in (match.left, match.right):
            if isinstance(side, Entry):
                remarks.append(Skipped(*side.key, "it is derived from a factor."))
    return remarks


def diag(vector: str, options: MatrixOptions) -> Result:
    """Write the matrix [n, n] that has the array at `vector` [n] on its diagonal."""
    result = Result("matrix diag", COLUMNS, heading=[f"diag({vector})"])
    return _apply_to_one(algebra.diagonal, vector, options, result)


def symmetrize(matrix: str, options: MatrixOptions) -> Result:
    """Write (M + M^T) / 2 of the array at `matrix`, which is [d, d] or [k, d, d]."""
    result = Result("matrix symmetrize", COLUMNS, heading=[f"(M + M^T) / 2 of {matrix}"])
    return _apply_to_one(algebra.symmetric_part, matrix, options, result)


def clamp(vector: str, options: ClampOptions) -> Result:
    """Write the array at `vector` [n], held between `options.min` and `options.max`."""

    def clamped(array: LazyArray) -> Floats:
        return algebra.clamp(array, options.min, options.max, written_type(options, [array]))

    low = "-inf" if options.min is None else f"{options.min:g}"
    high = "inf" if options.max is None else f"{options.max:g}"
    parameters = {"min": options.min, "max": options.max}
    heading = [f"{vector} clamped to [{low}, {high}]"]
    result = Result("matrix clamp", COLUMNS, parameters, heading=heading)
    return _apply_to_one(clamped, vector, options, result)


def _apply_to_one(
    operation: Operation, source: str, options: MatrixOptions, result: Result
) -> Result:
    """Do as `_apply` does, for the one array at `source`. What is written keeps its name."""
    with Sources(options.raw) as opened:
        snapshot = opened.one(source)
        entry = snapshot.single()
        name = "result" if source == STDIN else entry.name
        result = replace(result, remarks=described([snapshot]))
        return _apply(operation, {name: [entry.array]}, [snapshot], options, result)


def _apply(
    operation: Operation,
    operands: Mapping[str, Sequence[LazyArray]],
    snapshots: Sequence[Snapshot],
    output: Writing,
    result: Result,
) -> Result:
    """Write `operation` of each list of `operands` under its key, and add a row to `result`."""
    rows: list[Row] = []
    shown = {}

    def arrays() -> Iterator[tuple[str, Array]]:
        for name, inputs in operands.items():
            exact = operation(*inputs)
            values = narrow(exact, written_type(output, inputs), name)
            row = {"name": name, "shape": values.shape, "dtype": values.dtype.name}
            rows.append(row | {"frobenius": frobenius(exact)})
            if len(operands) == 1:
                shown.update(small_values({name: values}))
            yield name, values

    result = Writer(output, list(operands), snapshots).stream(result, arrays())
    types = []
    for inputs in operands.values():
        stored = coarsest(array.dtype for array in inputs)
        types.append((stored, written_type(output, inputs)))
    return replace(result, rows=rows, values=shown, remarks=[*result.remarks, *widening(types)])
