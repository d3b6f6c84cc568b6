"""Finds the factors that are all zeros for a healthy reason which the checkpoint itself shows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from kfac_cli.commands.check.subjects import Case, FactorCase
from kfac_cli.errors import KfacError
from kfac_cli.model.arrays import boxes, row_boxes
from kfac_cli.model.experts import expert_family
from kfac_cli.model.layer import Entry, Layer, Role
from kfac_cli.model.snapshot import Snapshot
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.text import count, some

# A weight that starts at zero passes no gradient back until a step has moved it. Models put up to
# three in a row (a head, a projection, an adapter), and a warm-up's first step has a rate of zero.
FIRST_STEPS = 4
LORA_A = re.compile(r"(?<=lora[_.])(A|a|down)(?![a-zA-Z])")
LORA_B = {"A": "B", "a": "b", "down": "up"}
# Zeros in these stop no gradient of the model's own layers.
PASSES_GRADIENT = re.compile(r"bias|lora|emb", re.I)
# So many entries of a weight are read first. In a trained one they are enough to find a non-zero.
GLANCE = 64


def excuse_zeros(snapshots: Sequence[Snapshot], cases: Sequence[Case]) -> list[Remark]:
    """Mark the zero factors among `cases` that are healthy as `excused`. Return notes on them."""
    by_source: defaultdict[str, list[FactorCase]] = defaultdict(list)
    for case in cases:
        if isinstance(case, FactorCase):
            by_source[case.source].append(case)

    notes: list[Remark] = []
    for snapshot in snapshots:
        evidence = Evidence(snapshot, by_source[snapshot.source])
        by_reason: defaultdict[str, list[FactorCase]] = defaultdict(list)
        for case in evidence.factors:
            if case.is_empty and case.layer and (reason := evidence.excuse(case, case.layer)):
                case.excused = True
                by_reason[reason].append(case)
        for reason, excused in by_reason.items():
            names = some(dict.fromkeys(case.model_name or case.name for case in excused), 3)
            zeros = count(len(excused), "zero factor")
            notes.append(Message("note", f"{snapshot.source}: {zeros} passed, {reason}: {names}."))
    return notes


class Evidence:
    """What one checkpoint shows of why some of its layers have had no gradient."""

    def __init__(self, snapshot: Snapshot, factors: Sequence[FactorCase]) -> None:
        self.snapshot = snapshot
        self.factors = factors

    def excuse(self, case: FactorCase, layer: Layer) -> str | None:
        """Return a clause that says why the zero factor `case` of `layer` is healthy, or None."""
        if not (case.in_optimiser or layer.is_layer):
            return None  # a lone Hessian is a finished calibration, and no step will fill it
        if self._is_idle_expert(case, layer):
            return "as an expert may have had no token yet while others have"
        if layer.is_layer and not self._has_only_inputs(layer):
            return None
        step = layer.schedule.step if case.in_optimiser else None
        if step is None:
            step = self.snapshot.step
        if case.in_optimiser and step is not None and step <= FIRST_STEPS:
            return f"as by step {step} no gradient need have passed a weight that started at zero"
        is_early = step is None or step <= FIRST_STEPS
        if self._is_fresh_lora(layer, is_early):
            return "as a LoRA's A gets no gradient while its B is zero"
        for name, weight in self._zero_weights.items():
            if weight is not layer.weight and self._can_block(name, weight, is_early):
                return f"as {name} is all zeros, and passes no gradient back"
        return None

    def _is_idle_expert(self, case: FactorCase, layer: Layer) -> bool:
        """Return whether nothing reached `layer`, and something reached a sibling expert."""
        if case.samples is not None or layer in self._with_curvature:
            return False  # a saved count marks a finished calibration
        family = expert_family(layer.model_name)
        return family is not None and family in self._live_families

    def _has_only_inputs(self, layer: Layer) -> bool:
        """Return whether it is the G of a K-FAC layer that is zero, and not its A."""
        a = layer.sides.get("A")
        return "G" in layer.sides and (a is None or a.key not in self._zero_keys)

    def _is_fresh_lora(self, layer: Layer, is_early: bool) -> bool:
        """Return whether `layer` is a LoRA's A, whose B gets a gradient and is still zero."""
        name = layer.model_name or ""
        partner_name = LORA_A.sub(lambda match: LORA_B[match[0]], name)
        for partner in self._with_gradient:
            if partner_name != name and partner.model_name == partner_name:
                # A's gradient is B^T times B's, so with no saved weight the factors show B = 0.
                return _is_zero(partner.weight) if partner.weight else is_early
        return False

    def _can_block(self, name: str, weight: Entry, is_early: bool) -> bool:
        """Return whether a zero weight may be at its start, and not itself lack a gradient."""
        if PASSES_GRADIENT.search(name):
            return False
        owners = [layer for layer in self._layers if layer.weight is weight]
        if owners:
            return any(layer in self._with_gradient for layer in owners)
        return is_early

    @cached_property
    def _layers(self) -> set[Layer]:
        return {case.layer for case in self.factors if case.layer}

    @cached_property
    def _zero_keys(self) -> set[tuple[str, str]]:
        return {case.key for case in self.factors if not case.profile.frobenius}

    @cached_property
    def _with_curvature(self) -> set[Layer]:
        """The layers with some factor that is not zero."""
        return {case.layer for case in self.factors if case.layer and case.profile.frobenius}

    @cached_property
    def _with_gradient(self) -> set[Layer]:
        """The layers with no factor that is zero."""
        return self._layers - {case.layer for case in self.factors if not case.profile.frobenius}

    @cached_property
    def _live_families(self) -> set[str | None]:
        return {expert_family(layer.model_name) for layer in self._with_gradient}

    @cached_property
    def _zero_weights(self) -> dict[str, Entry]:
        """The zero ones among the weights. A bias or a token that is zero blocks no gradient."""
        owned = {layer.weight for layer in self.snapshot.layers}
        return {
            name: weight
            for name, weight in self.snapshot.weights.items()
            if (weight.role is Role.WEIGHT or weight in owned) and _is_zero(weight)
        }


def _is_zero(weight: Entry) -> bool:
    """Return whether `weight` has entries, and all are zero. One that cannot be read is not."""
    array = weight.array
    try:
        glance = next(row_boxes(array.shape, GLANCE), None)
        if glance is None or array.read(glance).any():
            return False
        return not any(array.read(box).any() for box in boxes(array))
    except KfacError:
        return False  # the search for NaN reports the cause
