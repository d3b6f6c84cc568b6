"""Reads one checkpoint for `history`: each array once, keeping only its fingerprint."""

import math
import os
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from kfac_cli import globs
from kfac_cli.commands.check.factors import unmeant
from kfac_cli.commands.history.checkpoints import Candidate
from kfac_cli.commands.history.run import CheckpointStats, FactorStats, State
from kfac_cli.errors import NothingFoundError, SourceError
from kfac_cli.model.layer import Axis, Entry, Layer
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.model.store import Address
from kfac_cli.numerics.fingerprint import Fingerprint, fingerprint
from kfac_cli.numerics.precision import EPS, coarsest, float_type
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.sources.opening import Names, Sources, described
from kfac_cli.sources.selection import Selection, names_of, selectable
from kfac_cli.sources.skipped import left_out


class Outcome(NamedTuple):
    """What was learnt from one checkpoint."""

    reading: CheckpointStats
    remarks: list[Remark]
    idle_globs: set[str]  # of `select` and of the overrides, those that match nothing in it


def read_checkpoint(
    candidate: Candidate, selection: Selection, names: Names, folder: str
) -> Outcome:
    """`folder` is the caller's working directory, which a worker on a cluster does not share."""
    if isinstance(address := candidate.source, Address) and folder != os.getcwd():
        candidate = candidate._replace(
            source=address._replace(path=os.path.join(folder, address.path))
        )
    with Sources(selection.raw, selection.config, names) as opened:
        return _Reader(candidate.open(opened), selection).read()


def _names_in(block: Layer, entry: Entry) -> globs.Names:
    """An array's names as in `check`. Its owners include the name that its row has here."""
    names = names_of(entry, block.name) if block.is_layer else names_of(entry)
    return names._replace(owners=[*names.owners, block.name, block.owner])


class _Reader:
    def __init__(self, snapshot: Snapshot, selection: Selection) -> None:
        self.snapshot, self.selection = snapshot, selection
        self.fingerprints, self.layers = dict[Entry, Fingerprint](), dict[Entry, str | None]()

    def read(self) -> Outcome:
        snapshot, selection = self.snapshot, self.selection
        # A square matrix that has only its shape to go by counts only where there is nothing else.
        blocks = [b for b in snapshot.layers if b.entries and not b.is_weight]
        blocks = [b for b in blocks if not b.presumed] or blocks
        owned = {layer.weight for layer in snapshot.layers}
        spare = {name: entry for name, entry in snapshot.weights.items() if entry not in owned}
        owners = defaultdict[str, list[Layer]](list)
        weight_of: dict[str, Entry] = {}
        passed = set[Entry | None]()
        for block in blocks:
            chosen = self._selected_part(block)
            weight = block.weight
            if not chosen.entries:
                passed |= {*block.entries, weight}
                continue
            owners[block.owner or block.name].append(chosen)
            # A layer that is selected brings its weight, unless that is excluded by name.
            if weight and globs.Globs(exclude=selection.exclude).cover(names_of(weight)):
                weight_of[block.owner or block.name] = weight
        for problem in snapshot.problems:
            if problem.floats and selection.covers(problem):
                raise SourceError(problem.message)
        if not blocks:
            raise NothingFoundError(f"{snapshot.source}: it holds no factors.")
        states = [
            self._state(owner, pieces, weight_of.get(owner)) for owner, pieces in owners.items()
        ]
        for name, entry in spare.items():
            if entry not in self.fingerprints and selection.covers(entry, name):
                held = self._fingerprint(entry, name, sketched=True)
                states.append(State(entry.name, name, (), held, entry.array.ndim > 1, listed=False))
        judged = set(self.fingerprints)
        for entry in (*snapshot.arrays, *snapshot.auxiliary):
            if entry not in self.fingerprints and entry not in passed and selection.covers(entry):
                found = self._fingerprint(entry, entry.model_name)
                if found.bad.total:
                    self.fingerprints[entry] = replace(found, bad=unmeant(entry.array, entry.role))
        bad = [
            (e.name, self.layers[e], e.array.dtype, x.bad)
            for e, x in self.fingerprints.items()
            if x.bad.total
        ]
        unjudged = {e for e in self.fingerprints if e not in judged}
        why = "it is no part of the curvature, so it was only searched for NaN and Inf."
        remarks = [
            *described([snapshot]),
            *left_out(
                [snapshot], selection, {*snapshot.arrays, *snapshot.auxiliary} - unjudged, why
            ),
        ]
        libraries = tuple(sorted({library.name for library in snapshot.libraries}))
        remarks = [remark for remark in remarks if not isinstance(remark, Message)]
        return Outcome(CheckpointStats(states, bad, libraries), remarks, self._idle_globs(spare))

    def _selected_part(self, block: Layer) -> Layer:
        """Return `block` without the arrays that are not selected."""

        def kept(entry: Entry) -> Entry | None:
            return entry if self.selection.globs.cover(_names_in(block, entry)) else None

        return block.mapped(kept)

    def _idle_globs(self, spare: dict[str, Entry]) -> set[str]:
        given = [*self.selection.select, *self.selection.config.override_globs]
        if not given:
            return set()
        held = list(selectable([self.snapshot], by_layer=True))
        held += [_names_in(block, x) for block in self.snapshot.layers for x in block.entries]
        held += [names_of(entry, name) for name, entry in spare.items()]
        return set(globs.unmatched(given, held))

    def _fingerprint(self, entry: Entry, layer: str | None, **kind: bool) -> Fingerprint:
        if entry not in self.fingerprints:
            self.fingerprints[entry], self.layers[entry] = fingerprint(entry.array, **kind), layer
        return self.fingerprints[entry]

    def _state(self, owner: str, pieces: list[Layer], weight: Entry | None) -> State:
        first = pieces[0]
        name = owner if pieces[1:] else first.name
        title = first.model_name or name
        held = self._fingerprint(weight, title, sketched=True) if weight else None
        axes = tuple(
            tuple(self._axis(p, p.covariance, title) for p in b.axes if p.covariance)
            for b in pieces
        )
        for entry in (entry for block in pieces for entry in block.derived):
            self._fingerprint(entry, title)
        matrix = weight.array.ndim > 1 if weight else len(first.axes) > 1 or bool(pieces[1:])
        listed = any(part.covariance or part.derived for block in pieces for part in block.axes)
        arrays = [entry.name for block in pieces for entry in block.entries]
        if weight:
            arrays.append(weight.name)
        return State(
            name,
            first.model_name,
            axes,
            held,
            matrix,
            first.schedule,
            first.settings,
            listed,
            arrays,
        )

    def _axis(self, part: Axis, factor: Entry, title: str) -> FactorStats:
        held, width = (
            self._fingerprint(factor, title, sketched=True, factor=True),
            factor.array.shape[-1],
        )
        entry = part.inverse or part.eigenvectors
        # A basis in column order is quick to read only as it lies, and is past its start anyway.
        derived = (
            self._fingerprint(entry, title, factor=entry.array.row_major or bool(part.inverse))
            if entry
            else None
        )
        precision = self.selection.precision or float_type(
            coarsest(x.array.dtype for x in (factor, entry) if x)
        )
        # Only a multiple of the identity has a trace so large for its norm.
        untouched = bool(
            derived
            and (
                not derived.frobenius
                or derived.trace >= 0.99999 * math.sqrt(width) * derived.frobenius
            )
        )
        return FactorStats(held, width, EPS[precision], part.side != "A", derived, untouched)
