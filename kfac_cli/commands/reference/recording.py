"""Works through a recording's modules, and keeps what is to be said of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kfac_cli.commands.reference import caveats
from kfac_cli.errors import KfacError, LimitError, SourceError, WorkerError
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
    samples: LayerSamples


@dataclass
class Recording:
    """The chosen modules of an open recording. Every mapping is by the module's name."""

    snapshot: Snapshot
    group: str  # that the address names, or "" for the whole file
    layers: dict[str, RecordedLayer] = field(default_factory=dict)
    omissions: list[Remark] = field(default_factory=list)  # what was left out, and why
    notes: dict[str, str] = field(default_factory=dict)  # the recorder's
    audits: dict[str, Audit] = field(default_factory=dict)
    masked_shares: dict[str, float] = field(default_factory=dict)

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
            messages = [remark for remark in self.omissions if isinstance(remark, Message)]
            errors = [message.text for message in messages if message.kind == "error"]
            raise SourceError(" ".join(errors[:3]))

    def refuse(self, name: str, error: KfacError) -> None:
        """Report that the module `name` is left out because of `error`."""
        path = self.snapshot.address.path
        reason = error.text
        if isinstance(error, LimitError):
            reason += f" Leave it out with {option('exclude', name)}."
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
        return lines
