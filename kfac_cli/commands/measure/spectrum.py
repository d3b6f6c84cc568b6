"""`spectrum`: all the eigenvalues of factors or of layers, summarised and drawn."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kfac_cli.commands.measure import summaries
from kfac_cli.commands.measure.eigenvalues import measure_layers, measure_singles
from kfac_cli.commands.measure.options import SpectrumOptions
from kfac_cli.commands.measure.subjects import (
    RowName,
    Subjects,
    find_subjects,
    layer_formulas,
    layer_parameters,
    require_consistent,
)
from kfac_cli.commands.measure.summaries import Spectrum, Summarised
from kfac_cli.errors import InvalidParameterError
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.precision import narrow
from kfac_cli.options.config_file import load_config
from kfac_cli.options.damping import as_parameters
from kfac_cli.options.unapplied import warn_of_unapplied
from kfac_cli.output import atomic, picture
from kfac_cli.output.destination import require_not_input, require_writable, writing
from kfac_cli.output.writer import Writer
from kfac_cli.report.content import Column, Row
from kfac_cli.report.remarks import Message, Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.runtime.context import Runtime
from kfac_cli.runtime.workers import Workers
from kfac_cli.sources.opening import Source, Sources, spread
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


def spectrum(sources: Sequence[Source], options: SpectrumOptions, runtime: Runtime) -> Result:
    """Return a row with the rank, log-determinant and so on of each factor or layer.

    The eigenvalues themselves are drawn in `options.plot`, and saved in `options.output`.
    """
    damping = options.given_damping()
    require_consistent(options)
    if options.plot is not None:
        picture.require_format(options.plot)
        require_not_input(options.plot, [*spread(sources), options.config, options.names])
        require_writable(options.plot, options.force)
    workers = Workers(options.jobs, options.scheduler, runtime)
    config = load_config(options.config)
    with Sources(options.raw, config, options.names) as opened:
        snapshots, remarks = opened.many(sources)
        subjects = find_subjects(snapshots, options)
        labels = _labels(subjects, snapshots)
        writer = None
        if options.output is not None and labels:
            writer = Writer(options, list(labels.values()), snapshots)
            writer.require_inputs_kept()
        summarised, on_measuring = _summarise(subjects, options, workers)

    rows = [each.row for each in summarised]
    remarks += warn_of_unapplied(config, options, runtime) + subjects.remarks + on_measuring
    remarks += summaries.on_empty_cells(rows)
    spectra = {each.name: each.spectrum for each in summarised if each.spectrum}
    curves = [each.curve._replace(name=labels[name]) for name, each in spectra.items()]
    lacking = some(label for name, label in labels.items() if name not in spectra)
    if options.plot is not None and curves:
        with writing(options.plot), atomic.replacing(os.path.realpath(options.plot)) as stream:
            picture.draw(stream, options.plot, curves, options.damping)
        remarks.append(Message("note", f"wrote {options.plot}."))
    if writer and lacking:
        text = (
            f"{lacking}: no eigenvalues to save, so nothing was written. Leave such arrays out "
            f"with {option('exclude')}."
        )
        remarks.append(Message("error", text))
    if options.plot is not None and not curves and not troubled(remarks):
        raise InvalidParameterError(f"{lacking}: no eigenvalues to draw in {options.plot}.")

    parameters: Row = {
        **as_parameters(damping),
        "layers": options.layers,
        "precision": options.precision,
    }
    matrix = "each layer" if options.layers else "M"
    heading = [f"eigenvalues of {matrix}; rank counts those beyond rounding"]
    if options.layers:
        parameters |= layer_parameters(subjects, options)
        heading += layer_formulas(subjects, options)
    result = Result("spectrum", COLUMNS, parameters, rows, remarks, heading)
    if writer and not lacking:
        result = _save(writer, result, spectra, labels)
    return replace(result, histograms=summaries.histograms(curves)).delivered()


def _labels(subjects: Subjects, snapshots: Sequence[Snapshot]) -> dict[RowName, str]:
    """Return the name that each subject's eigenvalues are drawn and saved under.

    If sources use the same name, every label starts with its source's place among them.
    """
    names = [*map(RowName.of_layer, subjects.layers), *subjects.singles.values()]
    if len({name.name for name in names}) == len(names):
        return {name: name.name for name in names}
    places = {snapshot.source: str(place) for place, snapshot in enumerate(snapshots)}
    return {name: join(places[name.source], name.name) for name in names}


def _summarise(
    subjects: Subjects, options: SpectrumOptions, workers: Workers
) -> tuple[list[Summarised], list[Remark]]:
    """Return the summary of each subject that could be measured, and the errors and notes."""
    damping = options.given_damping()
    summarised = []

    layers, remarks = measure_layers(subjects.layers, options, workers, complete=True)
    factors = {}
    for measured in layers:
        summarised.append(summaries.summarise_layer(measured, damping))
        factors[measured.layer.a.name] = measured.product.a
        factors[measured.layer.g.name] = measured.product.g
    remarks += summaries.on_outliers(factors)

    singles, errors = measure_singles(subjects.singles, options, workers, complete=True)
    for entry, single in singles.items():
        summarised.append(summaries.summarise_single(subjects.singles[entry], single, damping))
    remarks += errors
    remarks += summaries.on_outliers({entry.name: single for entry, single in singles.items()})
    return summarised, remarks


def _save(
    writer: Writer,
    result: Result,
    spectra: Mapping[RowName, Spectrum],
    labels: Mapping[RowName, str],
) -> Result:
    """Write the eigenvalues, one spectrum at a time, and return `result` with that said."""
    dtype = writer.output.dtype
    arrays = (
        (labels[name], narrow(each.eigenvalues(), str(dtype or each.dtype), name.name))
        for name, each in spectra.items()
    )
    return writer.stream(result, arrays)
