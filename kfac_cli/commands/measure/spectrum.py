"""`spectrum`: all the eigenvalues of factors or of layers, summarised and drawn."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import Curvature, DampingMode, optional
from kfac_cli.errors import InvalidParameterError
from kfac_cli.limits import require_result
from kfac_cli.measuring.curvature import require_compatible, require_layers
from kfac_cli.measuring.jobs import Subjects, layer_heading, measure_layers, run_each, subjects
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.model.arrays import Floats
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.numerics.precision import narrow, result_type
from kfac_cli.numerics.spectra import summary as core
from kfac_cli.numerics.spectra.measurements import Measurements, Status
from kfac_cli.options.damping import as_parameters, damping_from
from kfac_cli.options.keywords import checked_keywords
from kfac_cli.output import atomic, picture
from kfac_cli.output.destination import require_not_input, require_writable, writing
from kfac_cli.output.writer import Output, Writer
from kfac_cli.report.content import Column, Histogram, Row
from kfac_cli.report.remarks import Message, Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.factors import Found
from kfac_cli.sources.opening import FilePath, Names, Source, Sources, spread
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import option
from kfac_cli.text import join, some

COLUMNS = (
    Column("source", "source"),
    Column("name", "name"),
    Column("size", "size"),
    Column("rank", "rank"),
    Column("effective_rank", "effective rank"),
    Column("negative", "negative"),
    Column("noise_floor", "noise floor"),
    Column("below_damping", "below damping"),
    Column("logdet", "logdet"),
    Column("status"),
    Column("layer", "layer"),
)
BINS = 36


class _Spectrum(NamedTuple):
    dtype: str
    curve: picture.Curve
    eigenvalues: Callable[[], Floats]


Key = tuple[str, str]
Spectra = tuple[dict[Key, Row], dict[Key, _Spectrum], list[Remark]]


@checked_keywords
def spectrum(
    *sources: Source,
    damping: float | None = None,
    relative_damping: float | None = None,
    damping_mode: str | None = None,
    curvature: str | None = None,
    layers: bool = False,
    plot: str | None = None,
    output: str | None = None,
    force: bool = False,
    dtype: str | None = None,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    config: FilePath | None = None,
    names: Names = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """The rank, log-determinant and so on, from all the eigenvalues of each factor or layer."""
    mode, workers = optional(DampingMode, "damping_mode", damping_mode), Workers(jobs, scheduler)
    kind, amount = (
        optional(Curvature, "curvature", curvature),
        damping_from(damping, relative_damping),
    )
    require_compatible(kind, mode)
    require_layers(kind, mode, layers)
    parameters: Row = {**as_parameters(amount), "layers": layers, "precision": precision}
    heading = [
        f"eigenvalues of {'each layer' if layers else 'M'}; rank counts those beyond rounding"
    ]
    if plot is not None:
        picture.require_format(plot)
        require_not_input(plot, [*spread(sources), config, names])
        require_writable(plot, force)
    with Sources(raw, config, names) as opened:
        snapshots, remarks = opened.many(sources)
        selection = Selection(select, exclude, raw, precision)
        todo = subjects(snapshots, selection, layers, kind, mode, amount)
        keys = [(pair.a.source, pair.name) for pair in todo.found.layers]
        keys += [(entry.source, name) for entry, (name, _) in todo.singles.items()]
        # Sources that use the same name are told apart by their place on the command line.
        clash = max(Counter(name for _, name in keys).values(), default=0) > 1
        places = {s.source: str(i) if clash else "" for i, s in enumerate(snapshots)}
        saved_as = {key: join(places[key[0]], key[1]) for key in keys}
        saving = Output(output, force, dtype)
        writer = (
            Writer(saving, [*saved_as.values()], snapshots) if output is not None and keys else None
        )
        if writer:
            writer.require_inputs_kept()
        rows, spectra, errors = _of_layers(todo.found, amount, mode, precision, workers)
        more = _of_singles(todo, amount, precision, workers)
    rows, spectra, errors = rows | more[0], spectra | more[1], todo.remarks + errors + more[2]
    if layers:
        stated, lines = layer_heading(todo, amount, mode)
        parameters, heading = parameters | stated, heading + lines
    remarks += [*errors, *_remarks(rows)]
    curves = [x.curve._replace(name=saved_as[key]) for key, x in spectra.items()]
    lacking = some(name for key, name in saved_as.items() if key not in spectra)
    if plot is not None and spectra:
        with writing(plot), atomic.replacing(os.path.realpath(plot)) as stream:
            picture.draw(stream, plot, curves, as_parameters(amount)["damping"])
        remarks.append(Message("note", f"wrote {plot}."))
    if writer and lacking:
        why = (
            "no eigenvalues to save, so nothing was written. Leave such arrays out with "
            f"{option('exclude')}."
        )
        remarks.append(Message("error", f"{lacking}: {why}"))
    if plot is not None and not spectra and not troubled(remarks):
        raise InvalidParameterError(f"{lacking}: no eigenvalues to draw in {plot}.")
    table = [{"source": key[0], "name": key[1]} | row for key, row in rows.items()]
    result = Result("spectrum", COLUMNS, parameters, table, remarks, heading)
    if writer and not lacking:
        saved = (
            (saved_as[k], narrow(x.eigenvalues(), dtype or x.dtype, k[1]))
            for k, x in spectra.items()
        )
        result = writer.stream(result, saved)
    return replace(result, histograms=_histograms(curves)).delivered()


def _of_layers(
    found: Found,
    damping: Damping | None,
    mode: DampingMode | None,
    precision: str | None,
    workers: Workers,
) -> Spectra:
    measured, errors = measure_layers(
        found, damping, mode, workers, precision=precision, complete=True
    )
    rows, spectra = {}, {}
    for pair, layer, used in measured:
        key, (a, g) = (pair.a.source, pair.name), (side.eigenvalues for side in layer)
        size = layer.a.profile.size * layer.g.profile.size
        row: Row = {
            "size": size,
            "status": layer.damped(layer.shifts(damping or NO_DAMPING, used)).status,
        }
        row["layer"] = pair.model_name
        rows[key] = row | core.summarise_layer(layer, damping, used)._asdict()
        if a is not None and g is not None:
            curve = picture.Curve(pair.name, core.layer_sketch(layer), size, layer.floor)
            dtype = result_type(side.profile.dtype for side in layer)
            spectra[key] = _Spectrum(dtype, curve, partial(_layer_eigenvalues, a, g))
    sides = {
        factor.name: side
        for pair, layer, _ in measured
        for factor, side in zip((pair.a, pair.g), layer, strict=True)
    }
    return rows, spectra, errors + _on_outliers(sides)


def _of_singles(
    todo: Subjects, damping: Damping | None, precision: str | None, workers: Workers
) -> Spectra:
    (each, errors), rows, spectra = (
        run_each(todo.jobs(NO_DAMPING, precision, complete=True), workers),
        {},
        {},
    )
    for entry, x in each.items():
        name, layer = todo.singles[entry]
        row = {
            "size": x.profile.size,
            "status": x.under(damping or NO_DAMPING).status,
            "layer": layer,
        }
        rows[entry.source, name] = row | core.summarise(x, damping)._asdict()
        if x.eigenvalues is not None:
            shown = core.resolved(x, core.SKETCH**2)
            curve = picture.Curve(name, shown, x.profile.size, x.profile.floor)
            spectra[entry.source, name] = _Spectrum(
                result_type([x.profile.dtype]), curve, x.eigenvalues.copy
            )
    return rows, spectra, errors + _on_outliers({entry.name: x for entry, x in each.items()})


def _on_outliers(factors: dict[str, Measurements]) -> list[Remark]:
    """Name the large features that put other eigenvalues under a factor's noise floor."""
    told = [
        f"in {name}, {outliers_of(x.profile)}"
        for name, x in factors.items()
        if x.profile.outliers and x.damped().status is not Status.OK
    ]
    if not told:
        return []
    more = f"; and so in {len(told) - 3} more" if len(told) > 3 else ""
    why = "That raises the noise floor, but does not lower the rank."
    return [Message("note", f"{'; '.join(told[:3])}{more}. {why}")]


def _remarks(rows: dict[Key, Row]) -> Iterator[Remark]:
    if bad := [key[1] for key, row in rows.items() if row["rank"] is None]:
        yield Message("warning", f"{some(bad)}: non-finite (NaN or Inf), so no eigenvalues.")
    if skew := [
        k[1] for k, row in rows.items() if row["rank"] is not None and row["negative"] is None
    ]:
        yield Message(
            "note", f"not symmetric, so only a rank, from singular values: {some(skew, 3)}."
        )


def _histograms(curves: list[picture.Curve]) -> list[Histogram]:
    low, high = core.decades([curve.values for curve in curves])
    histograms = []
    for curve in curves:
        shown = curve.values[(curve.values > 0) & (curve.values < np.inf)]
        counts = np.histogram(np.log10(shown), BINS, (low, high))[0]
        histograms.append(
            Histogram(curve.name, low, high, counts.tolist(), 1 - len(shown) / len(curve.values))
        )
    return histograms


def _layer_eigenvalues(a: Floats, g: Floats) -> Floats:
    """Return every eigenvalue of G (x) A, if there is room for so many."""
    require_result("the layer's eigenvalues", (len(a) * len(g),))
    return core.layer_eigenvalues(a, g)
