"""`spectrum`: all the eigenvalues of factors or of layers, summarised and drawn."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.arrays import Floats
from kfac_cli.choices import DampingMode
from kfac_cli.commands.analysis import analyse_layers, analysis_job, succeeded
from kfac_cli.commands.output import Output, Writer
from kfac_cli.commands.selection import Selection, open_sources, require_factors
from kfac_cli.core import spectrum as core
from kfac_cli.core.precision import narrow, result_type
from kfac_cli.errors import InvalidParameterError, require_range
from kfac_cli.io import atomic
from kfac_cli.io.destination import require_writable, writing
from kfac_cli.render import plot
from kfac_cli.report import Column, Histogram, Report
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
    name: str
    dtype: str
    curve: plot.Curve
    eigenvalues: Callable[[], Floats]


def spectrum(
    texts: Sequence[str],
    damping: float | None,
    mode: DampingMode | None,
    layers: bool,
    picture: str | None,
    selection: Selection,
    output: Output,
    workers: Workers,
) -> Report:
    require_range("--damping", damping, 0)
    precision = selection.precision
    report = Report(
        "spectrum", COLUMNS, {"damping": damping, "layers": layers, "precision": precision}
    )
    if picture is not None:
        plot.require_format(picture)
        require_writable(picture, output.force)
    sources = open_sources(texts, selection.raw, report)
    found = require_factors(sources, selection, report, layers)
    keys = (
        [(p.a.source.text, p.name) for p in found.layers]
        if layers
        else [f.key for f in found.factors]
    )
    # Sources that use the same name are told apart by their place on the command line.
    clash = max(Counter(name for _, name in keys).values(), default=0) > 1
    places = {source.text: str(i) if clash else "" for i, source in enumerate(sources)}
    names = {key: join(places[key[0]], key[1]) for key in keys}
    writer = (
        Writer(output, list(names.values()), sources, report) if output.target and keys else None
    )
    subject = "G (x) A" if layers else "M"
    report.heading.append(f"eigenvalues of {subject}; rank counts those above the noise floor")

    spectra: list[_Spectrum] = []
    if layers:
        for pair, layer, used in analyse_layers(
            found, damping, mode, precision, workers, report, True
        ):
            key, (a, g) = (pair.a.source.text, pair.name), (side.eigenvalues for side in layer)
            size = layer.a.profile.size * layer.g.profile.size
            status = layer.damped(layer.shifts(damping or 0.0, used)).status
            _add_row(report, key, size, core.summarise_layer(layer, damping, used), status)
            if a is not None and g is not None:
                curve = plot.Curve(names[key], core.layer_sketch(layer), size, layer.floor)
                dtype = result_type(side.profile.dtype for side in layer)
                spectra.append(
                    _Spectrum(names[key], dtype, curve, partial(core.layer_eigenvalues, a, g))
                )
    else:
        jobs = [analysis_job(factor, 0.0, precision, complete=True) for factor in found.factors]
        for factor, analysis in succeeded(found.factors, workers.each(jobs), report):
            profile, name = analysis.profile, names[factor.key]
            status = analysis.damped(damping or 0.0).status
            _add_row(report, factor.key, profile.size, core.summarise(analysis, damping), status)
            if analysis.eigenvalues is not None:
                curve = plot.Curve(name, core.resolved(analysis), profile.size, profile.floor)
                dtype = result_type([profile.dtype])
                spectra.append(_Spectrum(name, dtype, curve, analysis.eigenvalues.copy))

    lacking = sorted(
        set(names.values()) - {s.name for s in spectra}, key=list(names.values()).index
    )
    _remark(report)
    report.histograms += _histograms([s.curve for s in spectra])
    if picture is not None and spectra:
        with writing(picture), atomic.replacing(os.path.realpath(picture)) as stream:
            plot.draw(stream, picture, [s.curve for s in spectra], damping)
        report.notes.append(f"wrote {picture}.")
    if writer and lacking:
        report.errors.append(
            f"{some(lacking)}: no eigenvalues to save, so nothing was written. "
            "Leave such arrays out with --exclude."
        )
    elif writer:
        writer.stream(
            writer.result(s.name, narrow(s.eigenvalues(), output.dtype or s.dtype, s.name))
            for s in spectra
        )
    if picture is not None and not spectra and not report.errors:
        raise InvalidParameterError(f"{some(lacking)}: no eigenvalues to draw in {picture}.")
    return report


def _add_row(
    report: Report, key: tuple[str, str], size: int, summary: core.Summary, status: str
) -> None:
    row = {"source": key[0], "name": key[1], "size": size, "status": status}
    report.rows.append(row | summary._asdict())


def _remark(report: Report) -> None:
    bad = [row["name"] for row in report.rows if row["rank"] is None]
    skew = [
        row["name"] for row in report.rows if row["rank"] is not None and row["negative"] is None
    ]
    if bad:
        report.warnings.append(f"{some(bad)}: non-finite (NaN or Inf), so no eigenvalues.")
    if skew:
        report.notes.append(
            f"not symmetric, so only a rank, from singular values: {some(skew, 3)}."
        )


def _histograms(curves: list[plot.Curve]) -> list[Histogram]:
    low, high = core.decades([curve.values for curve in curves])
    histograms = []
    for curve in curves:
        shown = curve.values[(curve.values > 0) & (curve.values < np.inf)]
        counts = np.histogram(np.log10(shown), BINS, (low, high))[0]
        histograms.append(
            Histogram(curve.name, low, high, counts.tolist(), 1 - len(shown) / len(curve.values))
        )
    return histograms
