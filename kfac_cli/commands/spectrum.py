"""`spectrum`: all the eigenvalues of factors or of layers, summarised and drawn."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.choices import DampingMode, optional
from kfac_cli.commands.keywords import checked_keywords
from kfac_cli.commands.measuring import (
    measure_layers,
    measuring,
    not_measured,
    run_each,
    stated_modes,
)
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.selection import (
    Found,
    Selection,
    require_factors,
)
from kfac_cli.commands.sources import Source, Sources
from kfac_cli.core.precision import narrow, result_type
from kfac_cli.core.spectra import summary as core
from kfac_cli.errors import InvalidParameterError
from kfac_cli.formats.writing import atomic, picture
from kfac_cli.formats.writing.destination import require_writable, writing
from kfac_cli.model.arrays import Floats
from kfac_cli.model.result import Column, Histogram, Remark, Result, Row, Said, troubled
from kfac_cli.spelling import option
from kfac_cli.text import join, some
from kfac_cli.workers import Workers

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
    damping_mode: str | None = None,
    layers: bool = False,
    plot: str | None = None,
    output: str | None = None,
    force: bool = False,
    dtype: str | None = None,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    raw: bool = False,
    precision: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Result:
    """The rank, log-determinant and so on, from all the eigenvalues of each factor or layer."""
    mode, workers = optional(DampingMode, "damping_mode", damping_mode), Workers(jobs, scheduler)
    parameters: Row = {"damping": damping, "layers": layers, "precision": precision}
    heading = [
        f"eigenvalues of {'G (x) A' if layers else 'M'}; rank counts those above the noise floor"
    ]
    if plot is not None:
        picture.require_format(plot)
        require_writable(plot, force)
    with Sources(raw) as opened:
        snapshots, remarks = opened.many(sources)
        selection = Selection(select, exclude, raw, precision)
        found = require_factors(snapshots, selection, layers)
        remarks += found.remarks + not_measured(snapshots, selection, found, layers)
        keys = [(pair.a.entry.source, pair.name) for pair in found.layers]
        keys = keys if layers else [factor.entry.key for factor in found.factors]
        # Sources that use the same name are told apart by their place on the command line.
        clash = max(Counter(name for _, name in keys).values(), default=0) > 1
        places = {s.source: str(i) if clash else "" for i, s in enumerate(snapshots)}
        names = {key: join(places[key[0]], key[1]) for key in keys}
        saving = Output(output, force, dtype)
        writer = (
            Writer(saving, [*names.values()], snapshots) if output is not None and keys else None
        )
        if layers:
            rows, spectra, errors = _of_layers(found, damping, mode, precision, workers)
            modes = [mode or pair.a.block.mode for pair in found.layers]
            parameters["damping_mode"], lines = stated_modes(modes, damping)
            heading += lines
        else:
            rows, spectra, errors = _of_factors(found, damping, precision, workers)
    remarks += [*errors, *_remarks(rows)]
    curves = [x.curve._replace(name=names[key]) for key, x in spectra.items()]
    lacking = some(name for key, name in names.items() if key not in spectra)
    if plot is not None and spectra:
        with writing(plot), atomic.replacing(os.path.realpath(plot)) as stream:
            picture.draw(stream, plot, curves, damping)
        remarks.append(Said("note", f"wrote {plot}."))
    if writer and lacking:
        why = (
            "no eigenvalues to save, so nothing was written. Leave such arrays out with "
            f"{option('exclude')}."
        )
        remarks.append(Said("error", f"{lacking}: {why}"))
    if plot is not None and not spectra and not troubled(remarks):
        raise InvalidParameterError(f"{lacking}: no eigenvalues to draw in {plot}.")
    table = [{"source": key[0], "name": key[1]} | row for key, row in rows.items()]
    result = Result("spectrum", COLUMNS, parameters, table, remarks, heading)
    if writer and not lacking:
        saved = (
            (names[k], narrow(x.eigenvalues(), dtype or x.dtype, k[1])) for k, x in spectra.items()
        )
        result = writer.stream(result, saved)
    return replace(result, histograms=_histograms(curves)).delivered()


def _of_layers(
    found: Found,
    damping: float | None,
    mode: DampingMode | None,
    precision: str | None,
    workers: Workers,
) -> Spectra:
    measured, errors = measure_layers(
        found, damping, mode, workers, precision=precision, complete=True
    )
    rows, spectra = {}, {}
    for pair, layer, used in measured:
        key, (a, g) = (pair.a.entry.source, pair.name), (side.eigenvalues for side in layer)
        size = layer.a.profile.size * layer.g.profile.size
        row = {"size": size, "status": layer.damped(layer.shifts(damping or 0.0, used)).status}
        rows[key] = row | core.summarise_layer(layer, damping, used)._asdict()
        if a is not None and g is not None:
            curve = picture.Curve(pair.name, core.layer_sketch(layer), size, layer.floor)
            dtype = result_type(side.profile.dtype for side in layer)
            spectra[key] = _Spectrum(dtype, curve, partial(core.layer_eigenvalues, a, g))
    return rows, spectra, errors


def _of_factors(
    found: Found, damping: float | None, precision: str | None, workers: Workers
) -> Spectra:
    jobs = {
        f.entry: measuring(f.entry, 0, precision=precision, complete=True) for f in found.factors
    }
    (each, errors), rows, spectra = run_each(jobs, workers), {}, {}
    for entry, x in each.items():
        row = {"size": x.profile.size, "status": x.damped(damping or 0.0).status}
        rows[entry.key] = row | core.summarise(x, damping)._asdict()
        if x.eigenvalues is not None:
            curve = picture.Curve(entry.name, core.resolved(x), x.profile.size, x.profile.floor)
            spectra[entry.key] = _Spectrum(
                result_type([x.profile.dtype]), curve, x.eigenvalues.copy
            )
    return rows, spectra, errors


def _remarks(rows: dict[Key, Row]) -> Iterator[Remark]:
    if bad := [key[1] for key, row in rows.items() if row["rank"] is None]:
        yield Said("warning", f"{some(bad)}: non-finite (NaN or Inf), so no eigenvalues.")
    if skew := [
        k[1] for k, row in rows.items() if row["rank"] is not None and row["negative"] is None
    ]:
        yield Said("note", f"not symmetric, so only a rank, from singular values: {some(skew, 3)}.")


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
