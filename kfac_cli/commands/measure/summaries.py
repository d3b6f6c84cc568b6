"""Turns all the eigenvalues of a factor or a layer into its row and its curve, for `spectrum`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kfac_cli.commands.measure.eigenvalues import MeasuredLayer
from kfac_cli.commands.measure.subjects import RowName
from kfac_cli.limits import require_result
from kfac_cli.measuring.outliers import outliers_of
from kfac_cli.model.arrays import Floats
from kfac_cli.model.damping import NO_DAMPING, Damping
from kfac_cli.numerics.precision import result_type
from kfac_cli.numerics.spectra import summary
from kfac_cli.numerics.spectra.measurements import Measurements, Status
from kfac_cli.output.picture import Curve
from kfac_cli.report.content import Histogram, Row
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.text import some

# The bars of a histogram, which is drawn in one line of the terminal.
BINS = 36
# How many factors a note describes before it only counts the rest.
DESCRIBED = 3


class Spectrum(NamedTuple):
    """The eigenvalues of one row, to draw and to save."""

    curve: Curve
    dtype: str  # the type to save them in, unless another is asked for
    # Returns them all, ascending. A layer has out * in of them, so they are made only if saved.
    eigenvalues: Callable[[], Floats]


class Summarised(NamedTuple):
    """What `spectrum` reports on one factor or layer."""

    name: RowName
    row: Row
    spectrum: Spectrum | None  # None if it is not finite, or not symmetric


def summarise_layer(measured: MeasuredLayer, damping: Damping | None) -> Summarised:
    """Return the row and the spectrum of G (x) A, from all the eigenvalues of A and of G."""
    layer, product, mode = measured
    name = RowName.of_layer(layer)
    row = {
        **name.cells(),
        "size": measured.size,
        "status": measured.under(damping or NO_DAMPING).status,
        **summary.summarise_layer(product, damping, mode)._asdict(),
    }
    if product.a.eigenvalues is None or product.g.eigenvalues is None:
        return Summarised(name, row, None)
    curve = Curve(layer.name, summary.layer_sketch(product), measured.size, product.floor)
    dtype = result_type(factor.profile.dtype for factor in product)
    eigenvalues = partial(_layer_eigenvalues, product.a.eigenvalues, product.g.eigenvalues)
    return Summarised(name, row, Spectrum(curve, dtype, eigenvalues))


def _layer_eigenvalues(a: Floats, g: Floats) -> Floats:
    """Return every eigenvalue of G (x) A, if there is room for so many."""
    require_result("the layer's eigenvalues", (len(a) * len(g),))
    return summary.layer_eigenvalues(a, g)


def summarise_single(name: RowName, measured: Measurements, damping: Damping | None) -> Summarised:
    """Return the row and the spectrum of a factor, or of a layer's corrected eigenvalues."""
    profile = measured.profile
    row = {
        **name.cells(),
        "size": profile.size,
        "status": measured.under(damping or NO_DAMPING).status,
        **summary.summarise(measured, damping)._asdict(),
    }
    if measured.eigenvalues is None:
        return Summarised(name, row, None)
    # As many points as the sketch of a layer has at most.
    points = summary.resolved(measured, summary.SKETCH**2)
    curve = Curve(name.name, points, profile.size, profile.floor)
    spectrum = Spectrum(curve, result_type([profile.dtype]), measured.eigenvalues.copy)
    return Summarised(name, row, spectrum)


def on_outliers(factors: Mapping[str, Measurements]) -> list[Remark]:
    """Return a note on the large features that put other eigenvalues under a noise floor."""
    clauses = [
        f"in {name}, {outliers_of(measured.profile)}"
        for name, measured in factors.items()
        if measured.profile.outliers and measured.damped().status is not Status.OK
    ]
    if not clauses:
        return []
    text = "; ".join(clauses[:DESCRIBED])
    if len(clauses) > DESCRIBED:
        text += f"; and so in {len(clauses) - DESCRIBED} more"
    return [Message("note", f"{text}. That raises the noise floor, but does not lower the rank.")]


def on_empty_cells(rows: Sequence[Row]) -> list[Remark]:
    """Return the reasons that some rows have no numbers, and others only a rank."""
    non_finite = []
    asymmetric = []
    for row in rows:
        if row["rank"] is None:
            non_finite.append(row["name"])
        elif row["negative"] is None:
            asymmetric.append(row["name"])
    remarks: list[Remark] = []
    if non_finite:
        text = f"{some(non_finite)}: non-finite (NaN or Inf), so no eigenvalues."
        remarks.append(Message("warning", text))
    if asymmetric:
        text = f"not symmetric, so only a rank, from singular values: {some(asymmetric, 3)}."
        remarks.append(Message("note", text))
    return remarks


def histograms(curves: Sequence[Curve]) -> list[Histogram]:
    """Return a histogram of each curve's log10 eigenvalues, all over the same decades."""
    low, high = summary.decades([curve.values for curve in curves])
    drawn = []
    for curve in curves:
        resolved = curve.values[(curve.values > 0) & (curve.values < np.inf)]
        counts, _ = np.histogram(np.log10(resolved), BINS, (low, high))
        unresolved = 1 - len(resolved) / len(curve.values)
        drawn.append(Histogram(curve.name, low, high, counts.tolist(), unresolved))
    return drawn
