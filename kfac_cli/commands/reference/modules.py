"""Opens a recording, and finds in it the modules that the user chose."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kfac_cli.commands.reference.layer import require_filled, require_real_samples
from kfac_cli.commands.reference.options import LayerOrRecording
from kfac_cli.commands.reference.ranks import joined, unwrapped_names
from kfac_cli.commands.reference.recording import RecordedLayer, Recording
from kfac_cli.errors import InvalidParameterError, KfacError, NothingFoundError, SourceError
from kfac_cli.globs import Globs, Names, unmatched
from kfac_cli.model.layer import Entry
from kfac_cli.model.recording import (
    ARRAYS,
    REASONS_KEY,
    REQUIRED_ARRAYS,
    SKIPPED_KEY,
    VERSION_KEY,
    VERSIONS,
    Module,
)
from kfac_cli.model.snapshot import Problem, Snapshot, readable
from kfac_cli.report.remarks import Message, Skipped
from kfac_cli.samples.recorded import by_pass, fisher_samples, samples_of
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.opening import Source, Sources, is_address, located
from kfac_cli.spelling import as_keywords, option
from kfac_cli.text import natural, nearest, some

# A module's arrays by name. One that could not be read is a Problem.
StoredArrays = dict[str, Entry | Problem]


class Rank(NamedTuple):
    """One of the recordings that are read as one."""

    snapshot: Snapshot
    modules: dict[str, str]  # the name in the file of each module, by the name that it is shown as
    stored: dict[str, StoredArrays]  # by the name in the file
    unrecorded: dict[str, str]  # why the recorder left a module out


def open_recording(
    sources: Sources,
    source: Source,
    options: LayerOrRecording,
    plan: Callable[[RecordedLayer], object],
) -> Recording:
    """Return the modules of `source` that the options select.

    `source` is FILE or FILE:GROUP, a glob or a list of recordings to join, or the recorder itself.
    `plan` is called on each module, and raises for one that the command cannot do. Such a module is
    left out as an error, as is one whose arrays and attributes disagree.
    """
    if given := options.shape_options_given():
        raise InvalidParameterError(
            f"{some(map(option, given))}: a recording has its own geometry, bias and mask. These "
            "options go with two arrays, INPUT and GRADS."
        )
    recording = _open_files(sources, source)
    address = recording.label
    is_joined = len(recording.snapshots) > 1
    ranks = [_rank(snapshot, unwrap=is_joined) for snapshot in recording.snapshots]
    modules = sorted({name for rank in ranks for name in rank.modules}, key=natural)
    unrecorded = {name: reason for rank in ranks for name, reason in rank.unrecorded.items()}
    globs = Globs(options.select, options.exclude)
    chosen = [name for name in modules if _is_chosen(name, recording.group, globs)]
    missed = {
        name: reason
        for name, reason in unrecorded.items()
        if _is_chosen(name, recording.group, globs)
    }
    if not chosen:
        raise NothingFoundError(_why_no_module(address, recording, modules, missed))
    for glob in unmatched(options.select, [Names([name]) for name in (*modules, *unrecorded)]):
        raise NothingFoundError(
            f"no module of {address} matched {option('select', glob)}.{nearest(glob, modules)}"
        )
    _require_in_every_rank(ranks, chosen)

    _note_omissions(recording, missed)
    for name in chosen:
        try:
            module = joined([_read_module(rank, name) for rank in ranks])
            layer = RecordedLayer(module, fisher_samples(module))
            require_real_samples(layer.samples)
            plan(layer)
        except KfacError as error:
            # Its geometry is in attributes, which are spelt as keywords are.
            recording.refuse(name, type(error)(as_keywords(error.text)))
            continue
        recording.layers[name] = layer
        if note := layer.module.attributes.get("note"):
            recording.notes[name] = str(note)
    return recording


def _open_files(sources: Sources, source: Source) -> Recording:
    """Return what `source` stands for, with no modules yet. Raise if a version is unknown."""
    snapshots = []
    labels = []
    groups = set()
    for item in source if isinstance(source, list | tuple) else [source]:
        item = located(item)
        if is_address(item):
            labels.append(os.fspath(item))
            for match in resolve(os.fspath(item)):
                snapshots.append(sources.at(match._replace(name="", text=match.path)))
                groups.add(match.name)
        else:
            snapshots.append(sources.one(item))
            labels.append(snapshots[-1].source)
            groups.add("")
    if len(groups) != 1:
        raise InvalidParameterError("give one or more recordings, and the same group of each.")
    for snapshot in snapshots:
        version = _attributes(snapshot, "").get(VERSION_KEY, VERSIONS[0])
        if version not in VERSIONS:
            raise SourceError(
                f"{snapshot.source} is a recording of version {version}, and this kfac reads up "
                f"to version {VERSIONS[-1]}. Upgrade kfac."
            )
    return Recording(snapshots, label=some(labels), group=groups.pop())


def _rank(snapshot: Snapshot, unwrap: bool) -> Rank:
    """Return the modules of one recording. With `unwrap`, they go by their plain names."""
    stored = _stored_modules(snapshot)
    unrecorded = _unrecorded_modules(snapshot)
    names = [*stored, *unrecorded]
    shown = unwrapped_names(names) if unwrap else {name: name for name in names}
    return Rank(
        snapshot,
        modules={shown[name]: name for name in stored},
        stored=stored,
        unrecorded={shown[name]: reason for name, reason in unrecorded.items()},
    )


def _require_in_every_rank(ranks: Sequence[Rank], chosen: Sequence[str]) -> None:
    """Raise if a recording lacks one of the `chosen` modules."""
    for rank in ranks:
        lacking = [name for name in chosen if name not in rank.modules]
        if lacking:
            raise SourceError(
                f"only recordings of the same modules can be joined, and {rank.snapshot.source} "
                f"lacks {some(lacking, 3)}. Choose those that all have, with {option('select')}."
            )


def _stored_modules(snapshot: Snapshot) -> dict[str, StoredArrays]:
    """Return, in natural order, each group that has an input or a grad_output."""
    groups: dict[str, StoredArrays] = defaultdict(dict)
    for subject in snapshot.subjects:
        group, _, array_name = subject.name.rpartition("/")
        if array_name in ARRAYS:
            groups[group][array_name] = subject
    return {
        name: groups[name]
        for name in sorted(groups, key=natural)
        if groups[name].keys() & REQUIRED_ARRAYS
    }


def _unrecorded_modules(snapshot: Snapshot) -> dict[str, str]:
    """Return why the recorder left out each module that it did."""
    attributes = _attributes(snapshot, "")
    reasons = map(str, attributes.get(REASONS_KEY, ()))
    return dict(zip(attributes.get(SKIPPED_KEY, ()), reasons, strict=False))


def _is_chosen(name: str, group: str, globs: Globs) -> bool:
    """Return whether the module `name` lies in `group`, and the globs cover it."""
    in_group = group in ("", name) or name.startswith(f"{group}/")
    return in_group and globs.cover(Names([name]))


def _note_omissions(recording: Recording, missed: Mapping[str, str]) -> None:
    """Report the chosen modules that the recorder `missed`, and any group that is unreadable."""
    for name, reason in missed.items():
        recording.omissions.append(Skipped(recording.path, name, reason))
    for snapshot in recording.snapshots:
        for problem in snapshot.problems:
            if problem.container:
                recording.omissions.append(Message("error", problem.message))
    if missed:
        recording.omissions.append(Message("note", f"the recorder left out {some(missed, 3)}."))


def _read_module(rank: Rank, name: str) -> Module:
    """Return the module `name` of one recording. Raise if it cannot be used."""
    name_in_file = rank.modules[name]
    stored = rank.stored[name_in_file]
    for required in REQUIRED_ARRAYS:
        if required not in stored:
            raise SourceError(f"it has no {required}. Check that its hook ran.")
    arrays = {array_name: readable(subject).array for array_name, subject in stored.items()}
    module = Module(name, arrays, _attributes(rank.snapshot, name_in_file))
    samples_of(by_pass(module), masked=False)  # raises if its arrays and attributes disagree
    require_filled([module.inputs, module.grads])
    return module


def _attributes(snapshot: Snapshot, group: str) -> dict[str, Any]:
    """Return the attributes of `group`, or of the file for "", as numbers, strings and lists."""
    if group not in snapshot.attributes:
        return {}
    read_attributes = snapshot.attributes[group]
    attributes = {}
    for key, value in read_attributes().items():
        array = np.asarray(value)
        if array.dtype.kind == "S":
            array = np.char.decode(array, errors="replace")
        attributes[key] = array.tolist()
    return attributes


def _why_no_module(
    address: str, recording: Recording, modules: Sequence[str], missed: Mapping[str, str]
) -> str:
    """Return the error for a choice that holds none of the recorded `modules`."""
    if missed:
        reasons = [f"{name} was not recorded: {reason}" for name, reason in missed.items()]
        return f"{address} has no module to work on. {' '.join(reasons[:3])}"
    if not modules:
        return (
            f"{address} is no recording, which is an HDF5 file with input and grad_output in a "
            f"group for each module. It holds {recording.snapshots[0].listing()}. For two arrays, "
            "give GRADS too."
        )
    hint = nearest(recording.group, modules) or f" It has {some(modules)}."
    return f"no module of {address} matched.{hint}"
