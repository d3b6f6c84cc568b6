"""The backward passes of `Recorder.backward`."""

from collections import Counter
from typing import Any

from kfac_cli.model.recording import (
    EXACT,
    NORMS,
)
from kfac_cli.torch.axes import Arrangement, Pass
from kfac_cli.torch.collector import Collector
from kfac_cli.torch.decoder_masks import decoder_masks
from kfac_cli.torch.graph import Call, Graph
from kfac_cli.torch.losses import Fisher, SummedLoss
from kfac_cli.torch.padding import Choice
from kfac_cli.torch.probing import Evidence, find_examples, has_several_rows, shared_by_rows

CROSS_TERMS = (
    "several positions or examples of the loss reach one of its samples. The exact Fisher sends "
    "them back together, as curvlinops does, so its G has cross terms that the Gauss-Newton matrix "
    "has not. The sampled Fisher has none on average."
)


def run_passes(
    collector: Collector,
    batch: Pass,
    graph: Graph,
    summed: SummedLoss,
    fisher: Fisher,
    generator: Any,
    is_coupled: bool,
) -> None:
    """Find the batch's examples, and write the gradients of the targets and then of the `fisher`.

    `generator` draws the sampled targets. `is_coupled` says that the examples affect one another.
    """
    for layer, calls in Counter(call.layer for call in graph.calls).items():
        if calls > 1:
            collector.skipped[layer.name] = "it ran more than once in one pass."
    evidence = find_examples(graph, summed, batch, is_coupled)
    if evidence.outputs is not None:
        batch.probed_examples = evidence.outputs.examples
    if fisher.kind == EXACT:
        _note_joint_rows(collector, graph, summed, evidence)
    masks = {call: collector.mask_of(call) for call in graph.calls}
    masks |= decoder_masks(masks, graph, summed, evidence, is_coupled)
    arrangements = _write_targets_pass(collector, batch, graph, summed, evidence, masks)

    for number, gradient in enumerate(summed.fisher_gradients(fisher, generator)):
        gradients = graph.back(gradient)
        for call, arrangement in arrangements.items():
            with collector.guarded(call.layer):
                collector.write_fisher_pass(call, arrangement, number, gradients[call])
        collector.raise_failure()


def _note_joint_rows(
    collector: Collector, graph: Graph, summed: SummedLoss, evidence: Evidence
) -> None:
    """Note what follows from sending all the rows of the loss back in one pass for a class."""
    for call in shared_by_rows(graph, summed):
        call.layer.notes.append(CROSS_TERMS)
    if not has_several_rows(summed, evidence.outputs):
        return
    for call in graph.calls:
        call.layer.joint_positions = True
        if call.kind in NORMS:
            collector.skipped[call.layer.name] = (
                "its F needs each example's own gradients, and the exact Fisher takes all of "
                'an example\'s positions at once. Use fisher="sampled".'
            )


def _write_targets_pass(
    collector: Collector,
    batch: Pass,
    graph: Graph,
    summed: SummedLoss,
    evidence: Evidence,
    masks: dict[Call, Choice],
) -> dict[Call, Arrangement]:
    """Write the samples and autograd's gradients for the targets. Return the calls written."""
    layers = dict.fromkeys(call.layer for call in graph.calls)
    parameters = {layer: layer.audited_parameters() for layer in layers}
    wanted = [parameter for named in parameters.values() for parameter in named.values()]
    gradients = graph.back(summed.gradient(), wanted)
    arrangements = {}
    for call in graph.calls:
        if call in gradients and not collector.is_over_for(call.layer):
            with collector.guarded(call.layer):
                arrangements[call] = collector.write(call, gradients[call], evidence, masks[call])
        batch.seen.add(call.layer.name)
    for layer, named in parameters.items():
        for name, parameter in named.items():
            collector.add_parameter_gradient(layer, batch, name, gradients.get(parameter))
    collector.raise_failure()
    return arrangements
