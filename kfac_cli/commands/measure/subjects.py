"""Decides which factors or layers `condition` and `spectrum` give a row for."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from kfac_cli.choices import Curvature, DampingMode
from kfac_cli.commands.measure.options import Measuring
from kfac_cli.errors import InvalidParameterError
from kfac_cli.measuring.curvature import (
    FORMULA,
    corrected_layers,
    mode_formulas,
    on_relative,
    other_curvature,
    require_compatible,
)
from kfac_cli.model.damping import NO_DAMPING
from kfac_cli.model.layer import Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.options.damping import worded
from kfac_cli.report.content import Row
from kfac_cli.report.remarks import Remark, Skipped
from kfac_cli.sources.factors import Factor, require_factors
from kfac_cli.sources.selection import Selection
from kfac_cli.sources.skipped import left_out
from kfac_cli.spelling import option


class RowName(NamedTuple):
    """What a row is called."""

    source: str
    name: str
    model_name: str | None  # of its layer in the user's model

    @classmethod
    def of_factor(cls, entry: Entry) -> "RowName":
        """Return the name of a row for the factor `entry`."""
        return cls(entry.source, entry.name, entry.model_name)

    @classmethod
    def of_layer(cls, layer: Layer) -> "RowName":
        """Return the name of a row for `layer`, which has an A and a G."""
        return cls(layer.a.source, layer.name, layer.model_name)

    def cells(self) -> Row:
        """Return the cells that identify the row."""
        return {"source": self.source, "name": self.name, "layer": self.model_name}


class Subjects(NamedTuple):
    """What gets a row, and what is said of the rest."""

    # The layers that are measured as G (x) A.
    layers: list[Layer]
    # The arrays that are measured alone: factors, or in a report on layers corrected eigenvalues.
    singles: dict[Entry, RowName]
    # The factors of K-FAC layers that have no row, because they have no partner.
    unpaired: list[Entry]
    remarks: list[Remark]


def require_consistent(options: Measuring) -> None:
    """Refuse options that contradict each other, or that need `layers` and lack it."""
    mode = options.damping_mode
    require_compatible(options.curvature, mode)
    if options.layers:
        return
    if options.curvature is Curvature.EKFAC:
        given = option("curvature", str(options.curvature))
    elif mode in (DampingMode.PI, DampingMode.EXACT):
        given = option("damping_mode", str(mode))
    else:
        return
    raise InvalidParameterError(
        f"{given} applies to a whole layer, and not to its factors one by one. "
        f"Add {option('layers', True)}."
    )


def find_subjects(snapshots: Sequence[Snapshot], options: Measuring) -> Subjects:
    """Return the selected factors of `snapshots`, or with `options.layers` their layers."""
    damping = options.given_damping()
    selection = Selection(options.select, options.exclude)
    found = require_factors(snapshots, selection, options.layers)
    remarks = found.remarks + on_relative(snapshots, damping)
    layers: list[Layer] = []
    singles: dict[Entry, RowName] = {}
    if options.layers:
        chosen = corrected_layers(found, options.curvature, options.damping_mode, damping)
        layers = chosen.kronecker
        for entry, layer in chosen.corrected.items():
            singles[entry] = RowName(entry.source, layer.name, layer.model_name)
        remarks += chosen.remarks
    else:
        for entry, layer, _ in found.factors:
            singles[entry] = RowName(entry.source, entry.name, layer.model_name)
        if options.curvature is None:
            owners = [factor.layer for factor in found.factors]
            remarks += other_curvature(owners, remedy=option("layers", True))

    used = set(singles)
    for layer in layers:
        used.update((layer.a, layer.g))
    unused = [factor for factor in found.factors if factor.entry not in used]
    remarks += [_skipped_factor(factor, used) for factor in unused]
    remarks += _skipped_others(snapshots, selection, used)
    unpaired = [
        factor.entry
        for factor in unused
        if factor.layer.is_layer and factor.layer.corrected not in used
    ]
    return Subjects(layers, singles, unpaired, remarks)


def _skipped_factor(factor: Factor, used: Collection[Entry]) -> Skipped:
    """Return why a selected factor is in no row."""
    if factor.layer.corrected in used:
        return Skipped(*factor.entry.key, "its layer's corrected eigenvalues stand for it.")
    return Skipped(*factor.entry.key, "it has no partner.")


def _skipped_others(
    snapshots: Sequence[Snapshot], selection: Selection, used: Collection[Entry]
) -> list[Remark]:
    """Return why each array that is neither a factor nor `used` is in no row."""
    accounted_for = {entry.whole for entry in used}
    derived: set[Entry] = set()
    for snapshot in snapshots:
        for layer in snapshot.layers:
            accounted_for.update(layer.covariances)
            derived.update(layer.derived)

    def reason(entry: Entry) -> str:
        if entry in derived:
            return "it is derived from a factor, and `kfac check` judges it."
        return "it is not a factor."

    return list(left_out(snapshots, selection, accounted_for, reason))


def layer_parameters(subjects: Subjects, options: Measuring) -> Row:
    """Return the damping modes and the curvatures that a report on layers used."""
    curvatures = []
    if subjects.layers:
        curvatures.append(Curvature.KFAC)
    if subjects.singles:
        curvatures.append(Curvature.EKFAC)
    return {
        "damping_mode": ", ".join(_modes(subjects, options)) or None,
        "curvature": ", ".join(curvatures) or None,
    }


def layer_formulas(subjects: Subjects, options: Measuring) -> list[str]:
    """Return the heading's lines that say how the layers of a report were damped."""
    damping = options.given_damping()
    lines = []
    if damping is not None:
        lines += mode_formulas(_modes(subjects, options), damping)
    if subjects.singles:
        lines.append(f"curvature ekfac: {FORMULA}, L = {worded(damping or NO_DAMPING)}")
    return lines


def _modes(subjects: Subjects, options: Measuring) -> list[DampingMode]:
    """Return each mode in which a layer G (x) A is damped, once."""
    return list(dict.fromkeys(options.damping_mode or layer.mode for layer in subjects.layers))
