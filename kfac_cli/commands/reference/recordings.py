"""Opens a recording, for `factors` and `fisher`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kfac_cli.commands.reference.samples import LayerOptions, on_padding, require_samples
from kfac_cli.errors import (
    InvalidParameterError,
    KfacError,
    LimitError,
    NothingFoundError,
    SourceError,
    WorkerError,
)
from kfac_cli.globs import Names, unmatched
from kfac_cli.model.layer import Entry
from kfac_cli.model.recording import ARRAYS, REASONS_KEY, SKIPPED_KEY, VERSION, VERSION_KEY, Module
from kfac_cli.model.snapshot import Problem, Snapshot, readable
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.runtime.progress import track
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.audit import audit
from kfac_cli.samples.recorded import samples_of
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.sources.formats.address import resolve
from kfac_cli.sources.opening import Sources
from kfac_cli.sources.selection import Selection
from kfac_cli.spelling import as_keywords, option
from kfac_cli.text import count, natural, nearest, some

T = TypeVar("T")


@dataclass
class Recording:
    """The chosen modules that can be worked on, and what is to be said of them and the rest."""

    snapshot: Snapshot
    group: str  # that the address names
    layers: dict[str, tuple[Module, LayerSamples]] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    unsound: list[str] = field(default_factory=list)  # they do not add up to autograd's gradient
    unchecked: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def each(
        self, work: Callable[[Module, LayerSamples], T], workers: Workers
    ) -> Iterator[tuple[str, T, float | None]]:
        """Each module's name, result and error against autograd. One that fails is left out."""
        for name, both in track([*self.layers.items()], len(self.layers), "Reading"):
            try:
                done = name, work(*both), self._examine(name, workers)
            except WorkerError:
                raise
            except KfacError as error:
                self.refuse(name, error)
                del self.layers[name]
            else:
                yield done
        if not self.layers:
            errors = [x.text for x in self.remarks if isinstance(x, Message) and x.kind == "error"]
            raise SourceError(" ".join(errors[:3]))

    def refuse(self, name: str, error: KfacError) -> None:
        path, why = self.snapshot.address.path, error.text
        if isinstance(error, LimitError):
            why += f" Leave it out with {option('exclude', name)}."
        label = f"{path}:{name}".rstrip(":")
        text = why if why.startswith(label) else f"{label}: {why}"
        self.remarks += [Message("error", text), Skipped(path, name, why)]

    def _examine(self, name: str, workers: Workers) -> float | None:
        module, layer = self.layers[name]
        found = audit(module, workers.total)
        if found.unchecked:
            self.unchecked[found.unchecked].append(name)
        if not found.passed:
            self.unsound.append(name)
            why = (
                "The weight is also used elsewhere or penalised in the loss, or the input, the "
                "gradient or the geometry was recorded wrongly."
                if found.scale is None
                else f"It is {found.scale:.6g} times autograd's, so the two are of differently "
                "scaled losses, or the module scales its output."
            )
            text = f"the gradient rebuilt from the recording is {found.error:.3g} off weight_grad"
            self.remarks.append(Message("warning", f"{name}: {text}, relatively. {why}"))
        self.remarks += on_padding(layer, workers, name)
        return found.error

    @property
    def closing(self) -> list[str]:
        lines = [
            f"Not held against autograd's gradient, as {why}: {some(names, 3)}."
            for why, names in self.unchecked.items()
        ]
        checked = len(self.layers) - sum(map(len, self.unchecked.values()))
        if self.unsound:
            return [*lines, f"Failed: {some(self.unsound, 3)} did not give autograd's gradient."]
        return lines + [f"Rebuilt autograd's gradient of {count(checked, 'module')}."] * bool(
            checked
        )


def open_recording(
    opened: Sources,
    text: str,
    options: LayerOptions,
    selection: Selection,
    plan: Callable[[LayerSamples], object],
) -> Recording:
    """`plan` raises for a layer that the command cannot do, which is then left out as an error."""
    if given := options.given:
        raise InvalidParameterError(
            f"{some(map(option, given))}: a recording has its own geometry, bias and mask. These "
            "options go with two arrays, INPUT and GRADS."
        )
    address, *others = resolve(text)
    if others:
        raise SourceError(f"{text} matches {1 + len(others)} files, but one recording is needed.")
    whole, group = opened.at(address._replace(name="", text=address.path)), address.name
    facts = _attributes(whole, "")
    if (version := facts.get(VERSION_KEY, VERSION)) != VERSION:
        raise SourceError(
            f"{address.path} is a recording of version {version}, and this kfac reads version "
            f"{VERSION}. Upgrade kfac."
        )
    held = defaultdict[str, dict[str, Entry | Problem]](dict)
    for subject in whole.subjects:
        name, _, role = subject.name.rpartition("/")
        held[name] |= {role: subject} if role in ARRAYS else {}
    modules = [name for name in sorted(held, key=natural) if held[name].keys() & ARRAYS[:2]]
    left_out = dict(zip(facts.get(SKIPPED_KEY, ()), facts.get(REASONS_KEY, ()), strict=False))

    def chosen(name: str) -> bool:
        inside = group in ("", name) or name.startswith(f"{group}/")
        return inside and selection.globs.cover(Names([name]))

    recording, lost = Recording(whole, group), [*filter(chosen, left_out)]
    recording.remarks += [Skipped(address.path, name, str(left_out[name])) for name in lost]
    recording.remarks += [Message("error", x.message) for x in whole.problems if x.container]
    if not any(map(chosen, modules)):
        why = " ".join(f"{name} was not recorded: {left_out[name]}" for name in lost[:3])
        raise NothingFoundError(_nothing(text, whole, modules, group, why))
    for glob in unmatched(selection.select, [Names([name]) for name in (*modules, *left_out)]):
        raise NothingFoundError(
            f"no module of {text} matched {option('select', glob)}.{nearest(glob, modules)}"
        )
    if lost:
        recording.remarks.append(Message("note", f"the recorder left out {some(lost, 3)}."))
    for name in filter(chosen, modules):
        try:
            if lacking := [role for role in ARRAYS[:2] if role not in held[name]]:
                raise SourceError(f"it has no {lacking[0]}. Check that its hook ran.")
            arrays = {role: readable(subject).array for role, subject in held[name].items()}
            module = Module(name, arrays, _attributes(whole, name))
            require_samples([arrays[role] for role in ARRAYS[:2]], layer := samples_of(module))
            plan(layer)
        except KfacError as error:
            # Its geometry is in attributes, which are spelt as keywords are.
            recording.refuse(name, type(error)(as_keywords(error.text)))
            continue
        recording.layers[name] = module, layer
        if note := module.attributes.get("note"):
            recording.remarks.append(Message("warning", f"{name}: {note}"))
    return recording


def _attributes(snapshot: Snapshot, name: str) -> Mapping[str, Any]:
    def plain(value: Any) -> Any:
        array = np.asarray(value)
        return (
            np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        ).tolist()

    return {key: plain(value) for key, value in snapshot.attributes.get(name, dict)().items()}


def _nothing(text: str, whole: Snapshot, modules: list[str], group: str, why: str) -> str:
    if why:
        return f"{text} has no module to work on. {why}"
    if not modules:
        return (
            f"{text} is no recording, which is an HDF5 file with input and grad_output in a group "
            f"for each module. It holds {whole.listing()}. For two arrays, give GRADS too."
        )
    return f"no module of {text} matched.{nearest(group, modules) or f' It has {some(modules)}.'}"
