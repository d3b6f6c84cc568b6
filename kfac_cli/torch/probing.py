"""Finds out where the examples lie, by sending a gradient back from one example at a time.

Examples do not affect one another. So the gradient of example n reaches only index n on a module's
axis of examples, whereas that of a position reaches other positions too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kfac_cli.model.arrays import Array, Shape
from kfac_cli.torch.axes import Layout, Order, Pass, layouts
from kfac_cli.torch.graph import Call, Graph
from kfac_cli.torch.losses import SummedLoss


class Evidence(NamedTuple):
    """What the probes showed of one batch."""

    outputs: Layout | None  # where the examples lie among the rows of the loss, if that was found
    modules: dict[Call, Layout]  # and in each call for which they could be told apart
    mixed: set[Call]  # the calls in which an example reached samples that are not its own


def find_examples(graph: Graph, loss: SummedLoss, batch: Pass, is_coupled: bool) -> Evidence:
    """Return the reading of the outputs under which the most modules keep the examples apart.

    A tie goes to what the shapes suggest. So does everything if the examples are known to be
    coupled, as they are by a BatchNorm in training.
    """
    candidates = list(_output_layouts(loss.row_shape, batch))
    if is_coupled:
        return Evidence(candidates[0] if candidates else None, {}, set())
    witnesses = {call for call in graph.calls if not _may_be_table_of_positions(call)}
    best = Evidence(None, {}, set())
    most_votes = 0
    for candidate in candidates:
        evidence = _probe(graph, loss, candidate)
        votes = len(witnesses & evidence.modules.keys())
        if votes == len(witnesses):
            return evidence
        # A count that the input does not show, as of the rows that a mask picked, needs them all.
        is_plausible = candidate.examples in (batch.examples, *batch.input_shape[:2])
        # A mask's N stands even with no votes, and a note then says that the examples mix.
        has_masked_axes = batch.masked_examples is not None and len(loss.row_shape) > 1
        is_imposed = has_masked_axes and best.outputs is None
        if is_imposed or (is_plausible and votes > most_votes):
            best = evidence
            most_votes = votes
    return best


def has_several_rows(loss: SummedLoss, outputs: Layout | None) -> bool:
    """Return whether an example may have more than one row in the loss."""
    counted = loss.counted.cpu().numpy()
    if outputs is None:
        return bool(counted.sum() > 1)
    owners = outputs.owners(loss.row_shape).ravel()
    return bool((np.bincount(owners[counted]) > 1).any())


def shared_by_rows(graph: Graph, loss: SummedLoss) -> set[Call]:
    """Return the calls with a sample that neighbouring rows of the loss both reach."""
    counted = loss.counted.cpu().numpy().reshape(loss.row_shape)
    # On a chessboard, neighbours along any axis differ in colour.
    is_white = np.indices(loss.row_shape).sum(axis=0) % 2 == 0
    white = graph.reach(loss.noise(counted & is_white))
    black = graph.reach(loss.noise(counted & ~is_white))
    return {call for call in graph.calls if (white[call] & black[call]).any()}


def _may_be_table_of_positions(call: Call) -> bool:
    """Return whether it looks up ids [T] or [1, T], and so keeps positions apart, not examples."""
    ids_shape = call.sample_shape[:-1]
    return call.kind == "Embedding" and (len(ids_shape) < 2 or ids_shape[0] == 1)


def _output_layouts(rows: Shape, batch: Pass) -> Iterator[Layout]:
    """Yield each way in which the examples may lie among the `rows`, the likeliest first."""
    counts = [batch.examples]
    if batch.masked_examples is None:
        counts += rows[:2]
    # Rows as many as one of the input's axes are that axis, and not a product of two.
    may_be_merged = len(rows) == 1 and rows[0] not in batch.input_shape[:2]
    for examples in dict.fromkeys(counts):
        for layout in layouts(rows, examples):
            if layout.order is Order.ALONE:
                # One example passes every probe, so the input must show it too.
                if examples > 1 or examples == batch.examples or batch.input_shape[1:2] == (1,):
                    yield layout
            elif may_be_merged:
                yield layout


def _probe(graph: Graph, loss: SummedLoss, outputs: Layout) -> Evidence:
    """Send back the first and the last example of `outputs`, and see where each arrives.

    It takes both, since a causal model keeps its first position apart as it does an example.
    """
    owners = outputs.owners(loss.row_shape)
    probed = sorted({0, outputs.examples - 1})
    reached = [graph.reach(loss.noise(owners == example)) for example in probed]
    modules = {}
    mixed = set()
    for call in graph.calls:
        samples = {example: reach[call] for example, reach in zip(probed, reached, strict=True)}
        shape = samples[0].shape
        # With nothing reached, as behind a zero weight, any layout would pass. The shapes decide.
        if not any(reach.any() for reach in samples.values()):
            continue
        fitting = [way for way in layouts(shape, outputs.examples) if _keeps_apart(way, samples)]
        overlap = len(probed) > 1 and (reached[0][call] & reached[1][call]).any()
        if fitting:
            modules[call] = fitting[0]
        elif overlap or outputs.examples in shape:
            mixed.add(call)
    return Evidence(outputs, modules, mixed)


def _keeps_apart(layout: Layout, samples: dict[int, Array]) -> bool:
    """Return whether each example reached only `samples` that `layout` gives to it."""
    return all(
        (layout.owners(reached.shape)[reached] == example).all()
        for example, reached in samples.items()
    )
