"""What the HTML page shows of `history`: a map of layers against steps, and each one's curves."""

from collections.abc import Sequence

from kfac_cli.commands.history.report import by_mark
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.report.chart import Chart, Lane


def history_chart(case: RunCase, signs: Sequence[Sign]) -> Chart:
    """Return a chart with a column for each checkpoint, on which `signs` are marked."""
    steps = [checkpoint.step for checkpoint in case.run.checkpoints]
    scores = case.growth.scores()
    marked = by_mark(signs)
    listed = set(case.run.listed)
    lanes = []
    for track in case.run.tracks:
        lane = Lane.empty(track.title, len(steps))
        for point in track.points:
            lane.scores[point.at] = min(1.0, scores.get((track, point.at), 0.0))
            values = {
                "product of traces": point.trace,
                "weight norm": point.weight_norm,
                "change": point.change,
            }
            for curve, value in values.items():
                if value is not None:
                    lane.curves.setdefault(curve, [None] * len(steps))[point.at] = value
            for sign in marked.get(Mark(track, point.at), []):
                lane.mark(point.at, sign.severity or "error", sign.rule)
        if track in listed or lane.marks:
            lanes.append(lane)
    return Chart("step", steps, lanes)
