"""Reads one checkpoint for `history`: each array once, keeping only its fingerprint."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.following import (
    followed_layers,
    idle_globs,
    moments_of,
    selected_part,
)
from kfac_cli.commands.history.logits import largest_spread
from kfac_cli.commands.history.stats import (
    AxisStats,
    BadArray,
    CheckpointStats,
    LayerStats,
    StateStats,
)
from kfac_cli.errors import NothingFoundError, SourceError
from kfac_cli.measuring.meant import unmeant_values
from kfac_cli.model.arrays import triangle_width
from kfac_cli.model.layer import Axis, Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.views import Member, Triangle
from kfac_cli.numerics.fingerprint import Fingerprint, fingerprint
from kfac_cli.numerics.moments import count_under
from kfac_cli.numerics.precision import EPS, coarsest, float_type
from kfac_cli.options.config import Config
from kfac_cli.report.remarks import Message, Recognised, Remark
from kfac_cli.sources.layouts.attention import attention_layers
from kfac_cli.sources.opening import Sources, described
from kfac_cli.sources.selection import Selection
from kfac_cli.sources.skipped import left_out
from kfac_cli.text import count, some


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
        outcome = _Reader(candidate.open(opened), request).read()
    if candidate.files and all(path.endswith(".npy") for path in candidate.files):
        layers = [_without_step(stats, candidate.step) for stats in outcome.stats.layers]
        return outcome._replace(stats=outcome.stats._replace(layers=layers))
    return outcome


def _without_step(stats: LayerStats, step: int) -> LayerStats:
    """Return `stats` with a star for the step in its layer's name.

    A .npy file's array goes by the file's name, so `A_100` and `A_200` are both `A_*`.
    """
    number = re.compile(rf"(?<!\d)0*{step}(?=\D*$)")
    name = stats.layer.name
    if not number.search(name):
        return stats
    if number.fullmatch(name):
        name = stats.arrays[0]  # `A_100` was taken for the A of a layer that is called 100
    layer = replace(stats.layer, name=number.sub("*", name), model_name=None)
    return stats._replace(layer=layer)


class _Reader:
    """Takes the fingerprints of one open checkpoint, and none of them twice."""

    def __init__(self, snapshot: Snapshot, request: Request) -> None:
        self.snapshot = snapshot
        self.selection = request.selection
        self.config = request.config
        self.fingerprints: dict[Entry, Fingerprint] = {}
        self.titles: dict[Entry, str | None] = {}  # of the layer that each array belongs to
        self.weight_names = {entry: name for name, entry in snapshot.weights.items()}
        self.attention = {layer.query: layer for layer in attention_layers(snapshot.weights)}

    def read(self) -> Outcome:
        """Return the outcome, or raise SourceError if a selected array cannot be read."""
        snapshot = self.snapshot
        for problem in snapshot.problems:
            if problem.floats and self.selection.covers(problem):
                raise SourceError(problem.message)
        layers = followed_layers(snapshot)
        if not layers:
            raise NothingFoundError(
                f"{snapshot.source}: it holds no weights, factors or optimiser's state."
            )
        parameters: defaultdict[str, list[Layer]] = defaultdict(list)
        unselected: set[Entry | None] = set()
        counters = []
        for layer in layers:
            if chosen := selected_part(layer, self.selection):
                parameters[layer.owner or layer.name].append(chosen)
            else:
                unselected.update([*layer.entries, layer.weight])
                counters.append(layer.schedule.step or 0)
        stats = [self._layer_stats(owner, pieces) for owner, pieces in parameters.items()]
        searched = self._search_the_rest(unselected)
        libraries = tuple(sorted({library.name for library in snapshot.libraries}))
        checkpoint = CheckpointStats(
            stats, self._bad_arrays(), libraries, snapshot.records(), max(counters, default=0)
        )
        given = [*self.selection.select, *self.config.override_globs]
        return Outcome(checkpoint, self._remarks(searched), idle_globs(given, snapshot, layers))

    def _fingerprint(self, entry: Entry, title: str | None, **wanted: bool) -> Fingerprint:
        """Return the fingerprint of `entry`, with what is `wanted` if it has not been read yet."""
        if entry not in self.fingerprints:
            self.fingerprints[entry] = fingerprint(entry.array, **wanted)
            self.titles[entry] = title
        return self.fingerprints[entry]

    def _layer_stats(self, owner: str, pieces: Sequence[Layer]) -> LayerStats:
        """Return the fingerprints of one parameter, which an optimiser may have cut in pieces."""
        first = pieces[0]
        is_cut = len(pieces) > 1
        layer = replace(first.without_arrays(), name=owner if is_cut else first.name)
        title = layer.model_name or layer.name
        moments = moments_of(first)
        state = self._state_stats(pieces, title)
        arrays = [entry.name for piece in pieces for entry in piece.entries]
        precision = self.config.settings([layer.name, *arrays], layer.model_name).precision
        axes = [
            [
                self._axis_stats(x, x.covariance, title, precision)
                for x in piece.axes
                if x.covariance
            ]
            for piece in pieces
        ]
        bare = [x for piece in pieces for x in piece.axes if x.derived and not x.covariance]
        bare_prints = [self._bare_fingerprint(axis, title) for axis in bare]
        for piece in pieces:
            for entry in piece.derived:
                self._fingerprint(entry, title)
        stats = LayerStats(
            layer,
            axes,
            is_matrix=is_cut or len(first.axes) > 1 or any(x.array.ndim > 1 for x in moments),
            has_curvature=any(x.covariance or x.derived for piece in pieces for x in piece.axes),
            arrays=arrays,
            state=state,
            bare_identity=bool(bare) and all(map(_is_identity, bare_prints)),
            bare_digests=[found.digest for found in bare_prints],
        )
        return self._with_weight(stats, first.weight, title) if first.weight else stats

    def _bare_fingerprint(self, axis: Axis, title: str) -> Fingerprint:
        """Return the fingerprint, with its diagonal, of a derived array that has no factor."""
        entry = axis.derived[0]
        array = entry.array
        if axis.packing != "square" and array.ndim == 2 and array.shape[0] == 1:
            array = Member(array, 0)
        if axis.packing == "rows" and array.ndim == 1 and (width := triangle_width(array.size)):
            array = Triangle(array, width)
        self.fingerprints[entry] = fingerprint(array, factor=True)
        self.titles[entry] = title
        return self.fingerprints[entry]

    def _with_weight(self, stats: LayerStats, weight: Entry, title: str) -> LayerStats:
        attention = self.attention.get(weight)
        return stats._replace(
            weight=self._fingerprint(weight, title, sketched=True, sampled=True),
            weight_name=self.weight_names.get(weight, weight.name),
            is_matrix=sum(length > 1 for length in weight.array.shape) > 1,
            arrays=[*stats.arrays, weight.name],
            logit_spread=largest_spread(attention) if attention else None,
        )

    def _state_stats(self, pieces: Sequence[Layer], title: str) -> StateStats | None:
        """Return what is kept of the moments of a parameter's `pieces`, or None if it has none."""
        norms = []
        under = 0
        active = 0
        for piece in pieces:
            moments = piece.moments
            if moments is None or not moments.first or not self.selection.covers(moments.first):
                continue
            level = moments.epsilon_level(piece.schedule.step)
            second = moments.second if level else None
            first = self._fingerprint(moments.first, title, sampled=bool(second), digested=False)
            norms.append(first.frobenius)
            if (
                second
                and second.array.size == moments.first.array.size
                and self.selection.covers(second)
            ):
                sample = self._fingerprint(second, title, sampled=True, digested=False).sample
                if first.sample is not None and sample is not None:
                    counts = count_under(first.sample, sample, level)
                    under += counts[0]
                    active += counts[1]
        if not any(piece.moments for piece in pieces):
            return None
        return StateStats(math.hypot(*norms) if norms else None, under / active if active else None)

    def _axis_stats(
        self, axis: Axis, covariance: Entry, title: str, precision: str | None
    ) -> AxisStats:
        factor = self._fingerprint(covariance, title, sketched=True, factor=True)
        width = covariance.array.shape[-1]
        dtypes = [factor.dtype]
        derived = None
        if entry := axis.inverse or axis.eigenvectors:
            # A basis in column order is quick to read only as it lies, and is past its start.
            with_diagonal = entry.array.row_major or entry is axis.inverse
            derived = self._fingerprint(entry, title, factor=with_diagonal)
            dtypes.append(derived.dtype)
        precision = precision or float_type(coarsest(dtypes))
        untouched = derived is not None and _is_zero_or_identity(derived, width)
        return AxisStats(factor, width, EPS[precision], axis.side != "A", derived, untouched)

    def _search_the_rest(self, unselected: set[Entry | None]) -> set[Entry]:
        """Search every other selected array for NaN and Inf, and return those arrays."""
        rest = set()
        for entry in (*self.snapshot.arrays, *self.snapshot.auxiliary):
            if entry in self.fingerprints or entry in unselected:
                continue
            if self.selection.covers(entry):
                rest.add(entry)
                found = self._fingerprint(entry, entry.model_name, digested=False)
                if found.bad.total:
                    bad = unmeant_values(entry)
                    self.fingerprints[entry] = replace(found, bad=bad)
        return rest

    def _bad_arrays(self) -> list[BadArray]:
        return [
            BadArray(
                entry.name, self.titles[entry], found.dtype, found.bad, entry.role is Role.SETTING
            )
            for entry, found in self.fingerprints.items()
            if found.bad.total
        ]

    def _remarks(self, searched: set[Entry]) -> list[Remark]:
        """Return the checkpoint's layouts, and what in it was skipped or only `searched`."""
        snapshot = self.snapshot
        judged = {*snapshot.arrays, *snapshot.auxiliary} - searched
        # Those of the last good checkpoint are held to the laws of `check`.
        for layer in snapshot.parameters:
            if layer.moments:
                judged.update(layer.moments.judged, filter(None, [layer.moments.counter]))
        why = "it was only searched for NaN and Inf."
        remarks = [*described([snapshot]), *left_out([snapshot], self.selection, judged, why)]
        for layer in snapshot.parameters:
            if layer.library and not layer.entries:
                remarks.append(Recognised(snapshot.source, *layer.library[:2]))
        remarks = [remark for remark in remarks if not isinstance(remark, Message)]
        unread = [x.name for x in snapshot.problems if not x.auxiliary and self.selection.covers(x)]
        if unread:
            arrays = count(len(unread), "array")
            text = f"the verdict leaves out {arrays} that cannot be read: {some(unread, 3)}."
            remarks.append(Message("warning", text))
        return remarks


def _is_zero_or_identity(matrix: Fingerprint, width: int) -> bool:
    """Return whether it is c I. Only then is its trace sqrt(width) times its norm."""
    return not matrix.frobenius or matrix.trace >= 0.99999 * math.sqrt(width) * matrix.frobenius


def _is_identity(derived: Fingerprint) -> bool:
    """Return whether a matrix, or one that is stored as its diagonal, is a multiple of I."""
    width = 0 if derived.diagonal is None else len(derived.diagonal)
    return bool(width and derived.frobenius) and _is_zero_or_identity(derived, width)
