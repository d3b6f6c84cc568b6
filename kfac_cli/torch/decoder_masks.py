"""Finds the padding of a decoder that was given no mask, from the targets of `Recorder.backward`.

Padding is what follows the last position that the loss depends on. So a prompt is no padding,
though its targets are -100, and nor is any other position that a scored one attends to.
"""

from collections.abc import Mapping

import numpy as np

from kfac_cli.model.arrays import Array
from kfac_cli.torch.axes import Layout
from kfac_cli.torch.graph import Call, Graph
from kfac_cli.torch.losses import SummedLoss
from kfac_cli.torch.padding import NO_DECODER_MASK, Choice, up_to_last
from kfac_cli.torch.probing import Evidence


def decoder_masks(
    choices: Mapping[Call, Choice],
    graph: Graph,
    loss: SummedLoss,
    evidence: Evidence,
    is_coupled: bool,
) -> dict[Call, Choice]:
    """Return a mask [N, T] to replace each of the `choices` that was only a guess.

    `is_coupled` says that a BatchNorm in training spreads the gradient, even to the padding.
    """
    guesses = {call: choice for call, choice in choices.items() if _can_improve(choice, loss)}
    if not guesses:
        return {}
    reached = {} if is_coupled else _reached_positions(list(guesses), graph, loss, evidence)
    scored = _scored_positions(reached, loss, evidence)
    masks = {}
    for call, guess in guesses.items():
        # The model's own labels come first: the targets may score only a part of them.
        real = scored if guess.mask is None else guess.mask
        if real is None:
            if len(call.sample_shape) == 3:  # a sequence, whose padding cannot be found
                masks[call] = Choice(None, NO_DECODER_MASK)
            continue
        # A decoder that is not causal also attends to positions after the last target.
        if call in reached and reached[call].shape == real.shape:
            real = real | reached[call]
        masks[call] = Choice(up_to_last(real))
    return masks


def _can_improve(choice: Choice, loss: SummedLoss) -> bool:
    """Return whether `choice` is a guess, and there is some sign that the batch is padded."""
    # An image's encoder and decoder have no padding, and must not get a mask.
    if not choice.is_guess or not loss.has_labels or len(loss.row_shape) > 2:
        return False
    return choice.mask is not None or choice.note is not None or not loss.counted.all()


def _reached_positions(
    calls: list[Call], graph: Graph, loss: SummedLoss, evidence: Evidence
) -> dict[Call, Array]:
    """Return for each call on sequences which of its positions [N, T] the loss depends on."""
    # Noise, since the gradient of a target that is predicted with certainty is zero.
    samples = graph.reach(loss.noise(loss.counted))
    reached = {}
    for call in calls:
        if layout := evidence.modules.get(call) or _usual_layout(call):
            reached[call] = layout.examples_first(samples[call])
    return {call: positions for call, positions in reached.items() if positions.ndim == 2}


def _usual_layout(call: Call) -> Layout | None:
    """Return the layout [N, T, ...] if it fits a call that the probes told nothing about."""
    examples = call.batch.examples
    # An Embedding may be a table of distances [T, T], which fits by chance where T is N.
    fits = call.kind != "Embedding" and call.sample_shape[0] == examples
    return Layout(examples) if fits and not call.layer.sequence_first else None


def _scored_positions(
    reached: Mapping[Call, Array], loss: SummedLoss, evidence: Evidence
) -> Array | None:
    """Return the decoder's positions [N, T] that the loss takes, or None if they are unknown."""
    counted: Array = loss.counted.cpu().numpy().reshape(loss.row_shape)
    if evidence.outputs is not None:
        counted = evidence.outputs.examples_first(counted)  # they may be [N * T] or [T, N]
    shapes = {positions.shape for positions in reached.values()}
    if counted.ndim == 2 and (counted.shape in shapes or not shapes):
        return counted
    if len(shapes) != 1:
        return None
    # The outputs are a part of the decoder's, as logits[:, :-1] is. The gradient shows which part,
    # unless some example's is zero in every recorded module.
    anywhere: Array = np.logical_or.reduce(list(reached.values()))
    return anywhere if anywhere.any(axis=1).all() else None
