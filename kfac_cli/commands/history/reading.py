"""Reads one checkpoint for `history`: each array once, keeping only its fingerprint."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli import globs
from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.stats import AxisStats, BadArray, CheckpointStats, LayerStats
from kfac_cli.errors import NothingFoundError, SourceError
from kfac_cli.measuring.meant import unmeant_values
from kfac_cli.model.layer import Axis, Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.numerics.fingerprint import Fingerprint, fingerprint
from kfac_cli.numerics.precision import EPS, coarsest, float_type
from kfac_cli.options.config import Config
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.opening import Sources, described
from kfac_cli.sources.selection import Selection, names_of, selectable
from kfac_cli.sources.skipped import left_out


class Request(NamedTuple):
    """How every checkpoint of a run is to be read."""

    selection: Selection
    config: Config
    raw: bool
    names: Sequence[str] | None  # of the optimiser's parameters
    folder: str  # the caller's working directory, which a worker on a cluster does not share


class Outcome(NamedTuple):
    """What was learnt from one checkpoint."""

    stats: CheckpointStats
    remarks: list[Remark]
    idle_globs: set[str]  # of `select` and of the overrides, those that match nothing in it


def read_checkpoint(candidate: Candidate, request: Request) -> Outcome:
    """Open a checkpoint, and return the fingerprints of what is selected in it."""
    candidate = candidate.under(request.folder)
    with Sources(request.raw, request.config, request.names) as opened:
        return _Reader(candidate.open(opened), request).read()


class _Reader:
    """Takes the fingerprints of one open checkpoint, and none of them twice."""

    def __init__(self, snapshot: Snapshot, request: Request) -> None:
        self.snapshot = snapshot
        self.selection = request.selection
        self.config = request.config
        self.fingerprints: dict[Entry, Fingerprint] = {}
        self.titles: dict[Entry, str | None] = {}  # of the layer that each array belongs to
        owned = {layer.weight for layer in snapshot.layers}
        # The model's weights that no curvature is known for, by their names in the model.
        self.spare = {
            name: weight
            for name, weight in snapshot.weights.items()
            if weight.role is Role.WEIGHT and weight not in owned
        }

    def read(self) -> Outcome:
        """Return the outcome, or raise SourceError if a selected array cannot be read."""
        snapshot = self.snapshot
        for problem in snapshot.problems:
            if problem.floats and self.selection.covers(problem):
                raise SourceError(problem.message)
        layers = _with_curvature(snapshot)
        if not layers:
            raise NothingFoundError(f"{snapshot.source}: it holds no factors.")
        parameters: defaultdict[str, list[Layer]] = defaultdict(list)
        unselected: set[Entry | None] = set()
        for layer in layers:
            chosen = self._selected_part(layer)
            if chosen.entries:
                parameters[layer.owner or layer.name].append(chosen)
            else:
                unselected.update([*layer.entries, layer.weight])
        stats = [self._layer_stats(owner, pieces) for owner, pieces in parameters.items()]
        stats += self._spare_stats()
        searched = self._search_the_rest(unselected)
        libraries = tuple(sorted({library.name for library in snapshot.libraries}))
        checkpoint = CheckpointStats(stats, self._bad_arrays(), libraries, snapshot.records())
        return Outcome(checkpoint, self._remarks(searched), self._idle_globs())

    def _selected_part(self, layer: Layer) -> Layer:
        """Return `layer` without the arrays that are not selected."""

        def kept(entry: Entry) -> Entry | None:
            return entry if self.selection.globs.cover(_names_in(layer, entry)) else None

        chosen = layer.mapped(kept)
        # A layer that is selected brings its weight, unless that is excluded by name.
        excluding = globs.Globs(exclude=self.selection.exclude)
        if layer.weight and not excluding.cover(names_of(layer.weight)):
            return replace(chosen, weight=None)
        return chosen

    def _fingerprint(
        self, entry: Entry, title: str | None, sketched: bool = False, factor: bool = False
    ) -> Fingerprint:
        if entry not in self.fingerprints:
            self.fingerprints[entry] = fingerprint(entry.array, sketched, factor)
            self.titles[entry] = title
        return self.fingerprints[entry]

    def _layer_stats(self, owner: str, pieces: Sequence[Layer]) -> LayerStats:
        """Return the fingerprints of one parameter, which an optimiser may have cut in pieces."""
        first = pieces[0]
        is_cut = len(pieces) > 1
        layer = replace(first.without_arrays(), name=owner if is_cut else first.name)
        title = layer.model_name or layer.name
        arrays = [entry.name for piece in pieces for entry in piece.entries]
        weight = None
        is_matrix = is_cut or len(first.axes) > 1
        if first.weight:
            weight = self._fingerprint(first.weight, title, sketched=True)
            is_matrix = first.weight.array.ndim > 1
            arrays.append(first.weight.name)
        axes = [
            [self._axis_stats(x, x.covariance, title) for x in piece.axes if x.covariance]
            for piece in pieces
        ]
        for piece in pieces:
            for entry in piece.derived:
                self._fingerprint(entry, title)
        has_row = any(x.covariance or x.derived for piece in pieces for x in piece.axes)
        return LayerStats(layer, axes, weight, is_matrix, has_row, arrays)

    def _axis_stats(self, axis: Axis, covariance: Entry, title: str) -> AxisStats:
        factor = self._fingerprint(covariance, title, sketched=True, factor=True)
        width = covariance.array.shape[-1]
        dtypes = [factor.dtype]
        derived = None
        if entry := axis.inverse or axis.eigenvectors:
            # A basis in column order is quick to read only as it lies, and is past its start.
            with_diagonal = entry.array.row_major or entry is axis.inverse
            derived = self._fingerprint(entry, title, factor=with_diagonal)
            dtypes.append(derived.dtype)
        precision = self.config.settings().precision or float_type(coarsest(dtypes))
        untouched = derived is not None and _is_zero_or_identity(derived, width)
        return AxisStats(factor, width, EPS[precision], axis.side != "A", derived, untouched)

    def _spare_stats(self) -> list[LayerStats]:
        """Return the fingerprints of the selected weights that have no curvature."""
        stats = []
        for name, entry in self.spare.items():
            if entry not in self.fingerprints and self.selection.covers(entry, name):
                weight = self._fingerprint(entry, name, sketched=True)
                layer = Layer(entry.name, (), model_name=name)
                stats.append(LayerStats(layer, (), weight, entry.array.ndim > 1, has_row=False))
        return stats

    def _search_the_rest(self, unselected: set[Entry | None]) -> set[Entry]:
        """Search every other selected array for NaN and Inf, and return those arrays."""
        rest = set()
        for entry in (*self.snapshot.arrays, *self.snapshot.auxiliary):
            if entry in self.fingerprints or entry in unselected:
                continue
            if self.selection.covers(entry):
                rest.add(entry)
                found = self._fingerprint(entry, entry.model_name)
                if found.bad.total:
                    bad = unmeant_values(entry.array, entry.role)
                    self.fingerprints[entry] = replace(found, bad=bad)
        return rest

    def _bad_arrays(self) -> list[BadArray]:
        return [
            BadArray(entry.name, self.titles[entry], found.dtype, found.bad)
            for entry, found in self.fingerprints.items()
            if found.bad.total
        ]

    def _remarks(self, searched: set[Entry]) -> list[Remark]:
        """Return the checkpoint's layouts, and what in it was skipped or only `searched`."""
        snapshot = self.snapshot
        judged = {*snapshot.arrays, *snapshot.auxiliary} - searched
        why = "it is no part of the curvature, so it was only searched for NaN and Inf."
        remarks = [*described([snapshot]), *left_out([snapshot], self.selection, judged, why)]
        return [remark for remark in remarks if not isinstance(remark, Message)]

    def _idle_globs(self) -> set[str]:
        given = [*self.selection.select, *self.config.override_globs]
        if not given:
            return set()
        held = list(selectable([self.snapshot], by_layer=True))
        held += [_names_in(layer, x) for layer in self.snapshot.layers for x in layer.entries]
        held += [names_of(entry, name) for name, entry in self.spare.items()]
        return set(globs.unmatched(given, held))


def _with_curvature(snapshot: Snapshot) -> list[Layer]:
    """Return its layers. Those that only a shape vouches for count where there is nothing else."""
    layers = [layer for layer in snapshot.layers if layer.entries and not layer.is_weight]
    return [layer for layer in layers if not layer.presumed] or layers


def _names_in(layer: Layer, entry: Entry) -> globs.Names:
    """Return an array's names as in `check`. Its owners include the name that its row has here."""
    names = names_of(entry, layer.name) if layer.is_layer else names_of(entry)
    return names._replace(owners=[*names.owners, layer.name, layer.owner])


def _is_zero_or_identity(matrix: Fingerprint, width: int) -> bool:
    """Return whether it is c I. Only then is its trace sqrt(width) times its norm."""
    return not matrix.frobenius or matrix.trace >= 0.99999 * math.sqrt(width) * matrix.frobenius
