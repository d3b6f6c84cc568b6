"""Opens a recording, and finds in it the modules that the user chose."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kfac_cli.commands.reference.layer import require_filled, require_real_samples
from kfac_cli.commands.reference.options import LayerOrRecording
from kfac_cli.commands.reference.recording import RecordedLayer, Recording
from kfac_cli.errors import InvalidParameterError, KfacError, NothingFoundError, SourceError
from kfac_cli.globs import Globs, Names, unmatched
from kfac_cli.model.layer import Entry
from kfac_cli.model.recording import (
    ARRAYS,
    REASONS_KEY,
    REQUIRED_ARRAYS,
    SKIPPED_KEY,
    VERSION,
    VERSION_KEY,
    Module,
)
from kfac_cli.model.snapshot import Problem, Snapshot, readable
from kfac_cli.report.remarks import Message, Skipped
from kfac_cli.samples.recorded import samples_of
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.opening import Source, Sources, is_address
from kfac_cli.spelling import as_keywords, option
from kfac_cli.text import natural, nearest, some

# A module's arrays by name. One that could not be read is a Problem.
StoredArrays = dict[str, Entry | Problem]


def open_recording(
    sources: Sources,
    source: Source,
    options: LayerOrRecording,
    plan: Callable[[LayerSamples], object],
) -> Recording:
    """Return the modules of `source`, FILE, FILE:GROUP or a recording in memory, as selected.

    `plan` is called on each, and raises for one that the command cannot do. Such a module is left
    out as an error, as is one whose arrays and attributes disagree.
    """
    if given := options.shape_options_given():
        raise InvalidParameterError(
            f"{some(map(option, given))}: a recording has its own geometry, bias and mask. These "
            "options go with two arrays, INPUT and GRADS."
        )
    if is_address(source):
        address = os.fspath(source)
        recording = _open_file(sources, address)
    else:
        recording = Recording(sources.one(source), group="")
        address = recording.snapshot.source
    snapshot = recording.snapshot
    modules = _stored_modules(snapshot)
    unrecorded = _unrecorded_modules(snapshot)
    globs = Globs(options.select, options.exclude)
    chosen = [name for name in modules if _is_chosen(name, recording.group, globs)]
    missed = {
        name: reason
        for name, reason in unrecorded.items()
        if _is_chosen(name, recording.group, globs)
    }
    if not chosen:
        raise NothingFoundError(_why_no_module(address, recording, list(modules), missed))
    for glob in unmatched(options.select, [Names([name]) for name in (*modules, *unrecorded)]):
        raise NothingFoundError(
            f"no module of {address} matched {option('select', glob)}.{nearest(glob, modules)}"
        )

    _note_omissions(recording, missed)
    for name in chosen:
        try:
            layer = _read_layer(snapshot, name, modules[name])
            plan(layer.samples)
        except KfacError as error:
            # Its geometry is in attributes, which are spelt as keywords are.
            recording.refuse(name, type(error)(as_keywords(error.text)))
            continue
        recording.layers[name] = layer
        if note := layer.module.attributes.get("note"):
            recording.notes[name] = str(note)
    return recording


def _open_file(sources: Sources, address: str) -> Recording:
    """Return the one file at `address` with no modules yet. Raise if its version is unknown."""
    matches = resolve(address)
    if len(matches) > 1:
        raise SourceError(f"{address} matches {len(matches)} files, but one recording is needed.")
    (match,) = matches
    snapshot = sources.at(match._replace(name="", text=match.path))
    version = _attributes(snapshot, "").get(VERSION_KEY, VERSION)
    if version != VERSION:
        raise SourceError(
            f"{match.path} is a recording of version {version}, and this kfac reads version "
            f"{VERSION}. Upgrade kfac."
        )
    return Recording(snapshot, group=match.name)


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
    snapshot = recording.snapshot
    for name, reason in missed.items():
        recording.omissions.append(Skipped(snapshot.address.path, name, reason))
    for problem in snapshot.problems:
        if problem.container:
            recording.omissions.append(Message("error", problem.message))
    if missed:
        recording.omissions.append(Message("note", f"the recorder left out {some(missed, 3)}."))


def _read_layer(snapshot: Snapshot, name: str, stored: StoredArrays) -> RecordedLayer:
    """Return the module `name` with its samples. Raise if it cannot be used."""
    for required in REQUIRED_ARRAYS:
        if required not in stored:
            raise SourceError(f"it has no {required}. Check that its hook ran.")
    arrays = {array_name: readable(subject).array for array_name, subject in stored.items()}
    module = Module(name, arrays, _attributes(snapshot, name))
    samples = samples_of(module)
    require_filled([module.inputs, module.grads])
    require_real_samples(samples)
    return RecordedLayer(module, samples)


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
            f"group for each module. It holds {recording.snapshot.listing()}. For two arrays, "
            "give GRADS too."
        )
    hint = nearest(recording.group, modules) or f" It has {some(modules)}."
    return f"no module of {address} matched.{hint}"
