"""Decides which checkpoints are to be read, and in which order."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from kfac_cli.commands.history.finding.contents import Inspector
from kfac_cli.commands.history.finding.gaps import gaps_in, remarks_on
from kfac_cli.commands.history.finding.grouping import Save
from kfac_cli.commands.history.finding.search import search
from kfac_cli.commands.history.finding.steps import Failure, Placed, Placer
from kfac_cli.report.remarks import Message, Remark, Skipped
from kfac_cli.sources.opening import Source


class Plan(NamedTuple):
    """What was found."""

    placed: list[Placed]  # in order, and with what each lacks
    failures: list[Failure]
    remarks: list[Remark]


def plan_reading(sources: Sequence[Source], inspector: Inspector) -> Plan:
    """Return the checkpoints in `sources`, what gave none, and what is to be said of the files."""
    saves, remarks = search(sources, inspector)
    placer = Placer(inspector)
    moments: list[list[Placed]] = []
    for _, together in groupby(placer.in_order(saves), key=lambda placed: placed.position):
        kept, skipped = _without_exports(list(together), inspector)
        moments.append(kept)
        remarks += skipped
    firsts = [moment[0].save for moment in moments]
    gaps = gaps_in(firsts, inspector)
    placed = []
    for moment in moments:
        for save, position in moment:
            gap = gaps.get(save.candidate.text)
            candidate = save.candidate._replace(lacks=gap.lacks if gap else ())
            placed.append(Placed(save._replace(candidate=candidate), position))
    remarks += [*placer.notes, *remarks_on(gaps), *_on_the_whole(firsts, inspector)]
    return Plan(placed, placer.failures, remarks)


def _without_exports(
    together: list[Placed], inspector: Inspector
) -> tuple[list[Placed], list[Remark]]:
    """Return the saves of one moment, less those of the model alone that add nothing to another."""
    if len(together) == 1:
        return together, []
    whole = []
    models_alone = []
    for placed in together:
        contents = inspector.readable(placed.save.candidate)
        if contents and contents.has_state:
            whole.append(placed)
        elif contents and contents.has_weights:
            models_alone.append(placed)
    if not whole:
        # In a run of weights alone, an export is told by its name.
        whole = [x for x in models_alone if x.save.name.place and not x.save.name.label]
    if not whole:
        return together, []
    exports = [placed for placed in models_alone if placed not in whole]
    reason = f"it holds the model alone, at the step of {whole[0].save.candidate.text}."
    skipped: list[Remark] = [
        Skipped(placed.save.candidate.text, None, reason) for placed in exports
    ]
    return [placed for placed in together if placed not in exports], skipped


def _on_the_whole(saves: Sequence[Save], inspector: Inspector) -> Iterator[Message]:
    """Yield what the user should know of how the run is laid out."""
    spread_out = [save for save in saves if len(save.candidate.files) > 1]
    if not spread_out:
        return
    fullest = max(spread_out, key=lambda save: len(save.candidate.files))
    if len(saves) == 1 and fullest.is_demanded:
        yield Message(
            "warning",
            f"{fullest.candidate.text} is the folder of one checkpoint, not of a run. Give the "
            "folder that holds them all.",
        )
    contents = inspector.readable(fullest.candidate)
    if contents and contents.has_flat_buckets:
        yield Message(
            "note",
            "the optimiser's state lies in flat ZeRO buckets, which are not cut into parameters. "
            "They were searched for NaN and Inf, but a fault in them names no layer.",
        )
