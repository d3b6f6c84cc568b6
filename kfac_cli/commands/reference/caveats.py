"""What the reference commands warn of. Each kind is said once, however many modules it is for."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from kfac_cli.report.remarks import Message, Remark
from kfac_cli.samples.audit import Audit
from kfac_cli.samples.statistics import LayerSamples, Runner
from kfac_cli.text import some

# The most modules that one warning names before it counts the rest.
MOST_NAMES = 10
# A smaller share of a trace is given as "less than" this, since its digits would tell nothing.
SMALLEST_SHARE = 1e-4


def warning_for(modules: Collection[str], text: str) -> list[Remark]:
    """Return one warning that `text` is true of each of `modules`, or none if there are none.

    The name "" stands for a layer that has no name.
    """
    if not modules:
        return []
    names = some(modules, MOST_NAMES)
    if len(modules) > 1:
        return [Message("warning", f"for each of {names}: {text}")]
    return [Message("warning", f"{names}: {text}" if names else text)]


def recorder_notes(notes: Mapping[str, str]) -> list[Remark]:
    """Return a warning for each distinct note, given the recorder's notes by module."""
    modules_by_note: dict[str, list[str]] = defaultdict(list)
    for module, note in notes.items():
        modules_by_note[note].append(module)
    remarks = []
    for note, modules in modules_by_note.items():
        remarks += warning_for(modules, note)
    return remarks


def failed_audits(audits: Mapping[str, Audit]) -> list[Remark]:
    """Return warnings for the modules whose samples do not add up to autograd's gradient.

    Those that are off by one factor share a warning, and the others share another.
    """
    failed = {module: audit for module, audit in audits.items() if not audit.passed}
    scales = {module: audit.scale for module, audit in failed.items() if audit.scale is not None}
    others = {module: audit for module, audit in failed.items() if audit.scale is None}
    remarks = []
    if scales:
        remarks += warning_for(
            scales,
            f"the gradient rebuilt from the recording is {_span(scales.values(), _scale)} times "
            "autograd's. So the two are of differently scaled losses, or the module scales its "
            "output.",
        )
    if others:
        errors = [audit.error for audit in others.values() if audit.error is not None]
        remarks += warning_for(
            others,
            "the gradient rebuilt from the recording differs from autograd's, with a relative "
            f"error of {_span(errors, _error)}. The weight is also used elsewhere or penalised in "
            "the loss, or the input, the gradient or the geometry was recorded wrongly.",
        )
    return remarks


def masked_share(layer: LayerSamples, run: Runner) -> float:
    """Return the share of sum |g|^2 that lies at masked positions. It is NaN if not finite."""
    if not any(batch.mask for batch in layer.batches):
        return 0.0
    masked, real = run(layer.padding_tasks()).terms[0].tolist()
    if masked == 0:
        return 0.0
    total = masked + real
    return float(masked / total) if math.isfinite(total) else math.nan


def masked_gradients(shares: Mapping[str, float]) -> list[Remark]:
    """Return warnings that a mask dropped some gradient, given each module's `masked_share`."""
    dropped = {module: share for module, share in shares.items() if share > 0}
    remarks = []
    if dropped:
        remarks += warning_for(
            dropped,
            "the gradient at masked positions is not zero: it would be "
            f"{_span(dropped.values(), _percentage)} of G's trace. It is left out here, where "
            "kronfluence keeps it.",
        )
    not_finite = [module for module, share in shares.items() if math.isnan(share)]
    text = "the gradient at masked positions holds NaN or Inf. It is left out here."
    return remarks + warning_for(not_finite, text)


def masked_gradient(layer: LayerSamples, run: Runner) -> list[Remark]:
    """Return `masked_gradients` for a single layer that has no name."""
    return masked_gradients({"": masked_share(layer, run)})


def rows_as_examples(layer: LayerSamples) -> list[Remark]:
    """Return a note if work that goes by example had to take each row for one."""
    if layer.examples is not None:
        return []
    text = "the arrays are 2-D, so each row is taken as one example. Else save them as [N, T, ...]."
    return [Message("note", text)]


def _span(values: Iterable[float], spell: Callable[[float], str]) -> str:
    """Return the least and the greatest of `values` in words, or one if they read the same."""
    ordered = sorted(values)
    least = spell(ordered[0])
    greatest = spell(ordered[-1])
    return least if least == greatest else f"between {least} and {greatest}"


def _percentage(share: float) -> str:
    """Return a share from 0 to 1 as a percentage that has no exponent."""
    if share < SMALLEST_SHARE:
        return f"less than {SMALLEST_SHARE:.2%}"
    return f"{100 * share:.3g}%"


def _scale(scale: float) -> str:
    return f"{scale:.6g}"


def _error(error: float) -> str:
    return f"{error:.3g}"
