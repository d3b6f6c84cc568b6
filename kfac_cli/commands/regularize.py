"""`regularize`: damp and clamp a source's factors, and copy the rest of it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kfac_cli.arrays import Array, LazyArray
from kfac_cli.choices import DampingMode
from kfac_cli.commands.output import Output, Writer, note_widening, show_values
from kfac_cli.commands.selection import Factor, Found, Selection, describe, find_factors
from kfac_cli.core.damping import split
from kfac_cli.core.profile import WEIGHT_ASYMMETRY
from kfac_cli.core.regularization import Bounds, regularize
from kfac_cli.core.survey import is_square, survey
from kfac_cli.errors import DimensionMismatchError, InvalidParameterError, require_range
from kfac_cli.io.contents import NotNumbers, Unreadable
from kfac_cli.io.destination import Destination
from kfac_cli.io.layouts import Entry
from kfac_cli.io.source import Source, open_source
from kfac_cli.limits import require_matrix
from kfac_cli.progress import track
from kfac_cli.report import Column, Report
from kfac_cli.text import count, dims, some

COLUMNS = (
    Column("name", "name"),
    Column("condition_before", "condition before"),
    Column("condition_after", "condition after"),
    Column("min_eigenvalue", "min eig"),
    Column("max_eigenvalue"),
    Column("relative_change", "relative change"),
)


def regularize_source(
    text: str,
    bounds: Bounds,
    damping: float | None,
    mode: DampingMode | None,
    selection: Selection,
    output: Output,
) -> Report:
    _validate(bounds, damping, mode)
    report = Report("regularize", COLUMNS, bounds._asdict() | {"damping": damping})
    source = open_source(text, selection.raw)
    describe([source], report)
    found = find_factors([source], selection, report)
    if report.errors:
        report.notes.append("nothing was written, since the result would lack these factors.")
        return report
    if not found.factors:
        raise selection.nothing_matched([source], "factor (a square matrix)")
    _Run(source, found, bounds, selection.precision, output, report).run(damping, mode)
    return report


def _validate(bounds: Bounds, damping: float | None, mode: DampingMode | None) -> None:
    if damping is None and bounds == Bounds():
        raise InvalidParameterError(
            "there is nothing to do. Give at least one of --min-eigenvalue, --max-eigenvalue, "
            "--max-condition and --damping."
        )
    bounds.validate()
    require_range("--damping", damping, 0)
    if mode is DampingMode.EXACT:
        raise InvalidParameterError(
            "--damping-mode exact cannot be written as two factors. Use factor or pi here, "
            "or give exact to `kfac precondition`."
        )


class _Run:
    def __init__(
        self,
        source: Source,
        found: Found,
        bounds: Bounds,
        precision: str | None,
        output: Output,
        report: Report,
    ) -> None:
        self.source, self.found, self.bounds = source, found, bounds
        self.precision, self.output, self.report = precision, output, report
        self.factors: dict[str, list[Factor]] = defaultdict(list)
        for factor in found.factors:
            if not is_square(factor.array.shape):
                raise DimensionMismatchError(
                    f"{factor.array.label} is {dims(factor.array.shape)}, and only a square "
                    "matrix can be regularised."
                )
            self.factors[factor.entry.name].append(factor)
        self.shifts: dict[str, float] = {}
        self.weights: list[str] = []
        self.remarks: dict[str, list[str]] = defaultdict(list)

    def run(self, damping: float | None, mode: DampingMode | None) -> None:
        report, entries = self.report, [e for e in self.source.entries if not e.beside]
        self._set_damping(damping, mode or DampingMode.FACTOR)
        entries = self._copyable(entries)
        writer = Writer(self.output, [self._name(e.name) for e in entries], [self.source], report)
        to = writer.destination
        if to and to.kind in ("hdf5", "safetensors"):
            for name, attributes in self.source.attributes.items():
                if not self.source.layouts and not (
                    writer.single and to.group and name != entries[0].name
                ):
                    writer.attributes[writer.place(self._name(name))] = attributes()
        # In its own file, an array that is only copied is best left alone, links and all.
        in_place = bool(to and to.kind == "hdf5" and to.is_file(self.source.address.path))

        def items() -> Iterator[tuple[str, LazyArray]]:
            for entry in track(entries, len(entries), "Regularising"):
                name = self._name(entry.name)
                values = self._result(entry) if entry.name in self.factors else None
                if values is not None:
                    if len(self.found.factors) == 1:
                        show_values(report, entry.name, values)
                    yield writer.result(name, values)
                elif to and not (in_place and writer.place(name) == entry.name):
                    yield name, entry.array
            if not report.rows:
                raise InvalidParameterError(
                    f"{self.source.text} has no factors: {some(self.weights)} are far from "
                    "symmetric, so probably weights. Name one as FILE:NAME to regularise it anyway."
                )

        writer.stream(items())
        self._write_notes(entries, to is not None)

    def _name(self, name: str) -> str:
        """Under -o FILE.h5:GROUP, GROUP takes the place of the group that was read."""
        if self.source.text == "-":
            return "result"
        target = Destination.parse(self.output.target, True) if self.output.target else None
        if not (target and target.group) or self.source.named:
            return name
        return "" if name == self.source.address.name else self.source.relative(name)

    def _set_damping(self, damping: float | None, mode: DampingMode) -> None:
        self.shifts = {factor.name: damping or 0.0 for factor in self.found.factors}
        steps = ["symmetrise"]
        if damping is not None:
            self.report.parameters["damping_mode"] = mode
            steps.append(f"add damping {damping:g} in {mode} mode")
            for _, a, g in self.found.layers if mode is DampingMode.PI else ():
                means = [(survey(x.array).trace or 0.0) / x.array.shape[0] for x in (a, g)]
                self.shifts[a.name], self.shifts[g.name], _ = split(damping, mode, *means)
        limits = ("eigenvalues >=", "eigenvalues <=", "condition <=")
        kept = [f"{w} {v:g}" for w, v in zip(limits, self.bounds, strict=True) if v is not None]
        self.report.heading.append(
            ", ".join(steps + ([f"clamp to {' and '.join(kept)}"] if kept else []))
        )

    def _copyable(self, entries: list[Entry]) -> list[Entry]:
        """Those that the output can hold. A numeric array that cannot be read is an error."""
        if self.output.target is None:
            return entries
        holds_text = not self.output.target.lower().endswith((".safetensors", ".npy"))
        kept = []
        for entry in entries:
            if isinstance(entry.array, NotNumbers) and not (holds_text and entry.array.fetch):
                self.remarks["left out, as the output cannot hold them"].append(entry.name)
            elif isinstance(entry.array, Unreadable) and not isinstance(entry.array, NotNumbers):
                raise entry.array.error()
            else:
                kept.append(entry)
        return kept

    def _result(self, entry: Entry) -> Array | None:
        """The regularised matrix or stack, or None if it is to be copied."""
        factors, dtype = self.factors[entry.name], self.output.result_type([entry.array])
        if not factors[0].stacked:
            return self._matrix(factors[0], dtype)
        if not factors[0].trusted and (survey(entry.array).asymmetry or 0) > WEIGHT_ASYMMETRY:
            self.weights.append(entry.name)
            return None
        require_matrix(entry.array.label, entry.array.shape, copies=2)
        stack = np.array(entry.array.read(), dtype=dtype)
        for factor in factors:
            if (values := self._matrix(factor, dtype)) is not None:
                stack[int(factor.name.rpartition("/")[2])] = values
        return stack

    def _matrix(self, factor: Factor, dtype: str) -> Array | None:
        damping, skip_weight = self.shifts[factor.name], not factor.trusted
        result = regularize(factor.array, self.bounds, damping, dtype, self.precision, skip_weight)
        if result is None:
            self.weights.append(factor.name)
            return None
        wider = " --dtype float64 needs a far smaller one." if dtype == "float32" else ""
        if result.overshot is not None:
            self.report.warnings.append(
                f"{factor.name}: the margin for {dtype} rounding raised the floor from "
                f"{result.overshot:.3g} to {result.after.low:.3g}.{wider}"
            )
        if damping and not result.after.invertible:
            self.remarks["still not positive definite; raise --damping"].append(factor.name)
        self.report.rows.append(
            {
                "name": factor.name,
                "condition_before": result.before.condition,
                "condition_after": result.after.condition,
                "min_eigenvalue": result.after.low,
                "max_eigenvalue": result.after.high,
                "relative_change": result.relative_change,
            }
        )
        return result.matrix

    def _write_notes(self, entries: list[Entry], written: bool) -> None:
        report, verb = self.report, "copied unchanged" if written else "passed over"
        others = [entry.name for entry in entries if entry.name not in self.factors]
        beside = [entry.name for entry in self.source.entries if entry.beside]
        for names, text in (
            (self.weights, f"{verb}, as far from symmetric and so probably weights"),
            (others, f"{verb}, as not factors or not selected"),
            (beside, "passed over, as not the layout's factors"),
        ):
            if names:
                report.notes.append(f"{count(len(names), 'array')} {text}: {some(names, 3)}.")
        report.warnings += [f"{some(names)}: {text}." for text, names in self.remarks.items()]
        arrays = [factor.array for factor in self.found.factors]
        types = [(self.precision or a.dtype, self.output.result_type([a])) for a in arrays]
        note_widening(report, types)
