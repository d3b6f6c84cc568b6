"""Works through a recording's modules, and keeps what is to be said of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kfac_cli.commands.reference import caveats
from kfac_cli.errors import InvalidParameterError, KfacError, LimitError, SourceError, WorkerError
from kfac_cli.model.recording import Module
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.runtime.workers import Workers
from kfac_cli.samples.audit import Audit, audit
from kfac_cli.samples.statistics import LayerSamples
from kfac_cli.spelling import option
from kfac_cli.text import count, some

T = TypeVar("T")


class RecordedLayer(NamedTuple):
    """A module that can be worked on."""

    module: Module
    samples: LayerSamples  # with an example for each of the module's examples and passes

    def require_example_gradients(self) -> None:
        """Raise if the samples do not give each example's own gradients."""
        if self.module.has_joint_positions:
            raise InvalidParameterError(
                "its exact Fisher took all of an example's positions in one pass for each class, "
                "and reduce, EK-FAC and fisher need them apart. Record the sampled Fisher."
            )


@dataclass
class Recording:
    """The chosen modules of an open recording. Every mapping is by the module's name."""

    snapshots: list[Snapshot]  # several where recordings are joined
    label: str  # how a report names them
    group: str  # that the address names, or "" for the whole file
    layers: dict[str, RecordedLayer] = field(default_factory=dict)
    omissions: list[Remark] = field(default_factory=list)  # what was left out, and why
    refusals: dict[str, str] = field(default_factory=dict)  # why a module could not be done
    notes: dict[str, str] = field(default_factory=dict)  # the recorder's
    audits: dict[str, Audit] = field(default_factory=dict)
    masked_shares: dict[str, float] = field(default_factory=dict)

    @property
    def path(self) -> str:
        """Return the file's path, or the label if there is not just one file."""
        if len(self.snapshots) > 1:
            return self.label
        return self.snapshots[0].address.path or self.label

    @property
    def fisher(self) -> str:
        """Return the Fisher's type, or "" unless all the modules are known to have the same."""
        types = {layer.module.fisher for layer in self.layers.values()}
        return types.pop() if len(types) == 1 else ""

    def heading(self) -> str:
        """Return the report's line on what is read."""
        line = f"{self.label}: {count(len(self.layers), 'module')}"
        if len(self.snapshots) > 1:
            line += f", joined from {len(self.snapshots)} recordings"
        if self.fisher:
            line += f", with the {self.fisher} Fisher"
        return line

    def each(self, work: Callable[[RecordedLayer], T], workers: Workers) -> Iterator[tuple[str, T]]:
        """Yield each module's name with what `work` returns for it, once it has been audited.

        A module that fails is refused, and dropped from `layers`. Raise if every one fails.
        """
        for name in workers.track(list(self.layers), len(self.layers), "Reading"):
            layer = self.layers[name]
            try:
                outcome = work(layer)
                gradient_audit = audit(layer.module, workers.total)
                masked_share = caveats.masked_share(layer.samples, workers.total)
            except WorkerError:
                raise
            except KfacError as error:
                self.refuse(name, error)
                del self.layers[name]
                continue
            self.audits[name] = gradient_audit
            self.masked_shares[name] = masked_share
            yield name, outcome
        if not self.layers:
            if len(self.refusals) > 1 and len(set(self.refusals.values())) == 1:
                (reason,) = set(self.refusals.values())
                raise SourceError(f"{self.path}, for each of {some(self.refusals, 3)}: {reason}")
            messages = [remark for remark in self.omissions if isinstance(remark, Message)]
            errors = [message.text for message in messages if message.kind == "error"]
            raise SourceError(" ".join(errors[:3]))

    def refuse(self, name: str, error: KfacError) -> None:
        """Report that the module `name` is left out because of `error`."""
        path = self.path
        reason = error.text
        if isinstance(error, LimitError):
            reason += f" Leave it out with {option('exclude', name)}."
        self.refusals[name] = reason
        label = f"{path}:{name}" if name else path
        text = reason if reason.startswith(label) else f"{label}: {reason}"
        self.omissions += [Message("error", text), Skipped(path, name, reason)]

    def failed(self) -> list[str]:
        """Return the modules whose samples do not add up to autograd's gradient."""
        return [name for name, outcome in self.audits.items() if not outcome.passed]

    def remarks(self) -> list[Remark]:
        """Return all that is to be said on standard error, once `each` has run."""
        return [
            *self.omissions,
            *caveats.recorder_notes(self.notes),
            *caveats.failed_audits(self.audits),
            *caveats.masked_gradients(self.masked_shares),
        ]

    def closing(self) -> list[str]:
        """Return the report's last lines: which modules were audited, and how that went."""
        unchecked: dict[str, list[str]] = defaultdict(list)
        checked = 0
        for name, outcome in self.audits.items():
            if outcome.unchecked:
                unchecked[outcome.unchecked].append(name)
            else:
                checked += 1
        lines = [
            f"Not held against autograd's gradient, as {reason}: {some(names, 3)}."
            for reason, names in unchecked.items()
        ]
        if failed := self.failed():
            lines.append(f"Failed: {some(failed, 3)} did not give autograd's gradient.")
        elif checked:
            lines.append(f"Rebuilt autograd's gradient of {count(checked, 'module')}.")
            lines.append("That tests the samples, but not the loss, its scale or the mask.")
        return lines
