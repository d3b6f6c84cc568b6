"""What the HTML page shows of `history`: the loss and rate, a map, and each layer's curves."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence

from kfac_cli.commands.history.losses import curves_of_run
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.rules.blow_up import BlowUp
from kfac_cli.commands.history.run import Run
from kfac_cli.commands.history.tracks import Point, Track
from kfac_cli.report.chart import Cell, Chart, Lane, Line, Plot

# A long log is cut into this many stretches, which is about one for each pixel of a plot.
STRETCHES = 1000


def history_chart(case: RunCase, signs: Sequence[Sign]) -> Chart:
    """Return a chart with a column for each checkpoint. `signs` are in the findings' order."""
    run = case.run
    steps = [checkpoint.step for checkpoint in run.checkpoints]
    scores = case.growth.scores()
    cells = _cells(signs)
    listed = set(run.listed)
    rates = _layer_rates(run)
    rates_differ = any(len(distinct) > 1 for distinct in rates.values())
    lanes = []
    for track in run.tracks:
        if track not in listed and not cells[track]:
            continue
        levels: list[float | None] = [None] * len(steps)
        for point in track.points:
            levels[point.at] = min(1.0, scores.get((track, point.at), 0.0))
        curves = _curves(track, len(steps), with_rate=rates_differ)
        aliases = [track.layer.name, *track.arrays]
        tally = 1 if track in listed else 0
        lanes.append(Lane(track.title, aliases, tally, levels, cells[track], curves, ()))
    plots = _plots(run, {step: max(distinct) for step, distinct in rates.items()}, rates_differ)
    return Chart("step", "layer", steps, lanes, cells[None], plots)


def _cells(signs: Sequence[Sign]) -> defaultdict[Track | None, list[Cell]]:
    """Return where each sign shows in each layer, and under None in the run as a whole."""
    cells: defaultdict[Track | None, list[Cell]] = defaultdict(list)
    for index, sign in enumerate(signs):
        if sign.only_logged:
            continue
        places: defaultdict[Track | None, set[int]] = defaultdict(set)
        for track, at in (Mark(sign.track, sign.at), *sign.marks):
            places[track].add(at)
            places[None].add(at)
        for track, columns in places.items():
            followed = _followed(sign, track, min(columns))
            cells[track] += [Cell(column, index, followed) for column in sorted(columns)]
    return cells


def _followed(sign: Sign, track: Track | None, first: int) -> bool:
    """Return whether `track`, which shows `sign` from the place `first`, got it from another."""
    if track is None or sign.track is None or track is sign.track:
        return False
    # Of the rules, only this one tells cause from effect within one checkpoint.
    return first > sign.at or sign.rule == BlowUp.name


def _values(point: Point, with_rate: bool) -> dict[str, float | None]:
    return {
        "weight norm": point.weight_norm,
        "spread of logits": point.weight.logit_spread if point.weight else None,
        "product of traces": point.trace,
        "change of factors": point.change,
        "change of weight": point.weight_change,
        "learning rate": point.rate if with_rate else None,
    }


def _curves(track: Track, columns: int, with_rate: bool) -> dict[str, list[float | None]]:
    """Return each quantity that the layer has at some checkpoint, with a value for each column."""
    curves: dict[str, list[float | None]] = {}
    for point in track.points:
        for name, value in _values(point, with_rate).items():
            if name not in curves:
                curves[name] = [None] * columns
            curves[name][point.at] = value
    return {name: x for name, x in curves.items() if any(value is not None for value in x)}


def _layer_rates(run: Run) -> dict[int, set[float]]:
    """Return the learning rates that the layers have at each step."""
    rates: defaultdict[int, set[float]] = defaultdict(set)
    for point in run.points:
        if point.rate is not None:
            rates[point.step].add(point.rate)
    return rates


def _plots(run: Run, highest_rates: dict[int, float], rates_differ: bool) -> list[Plot]:
    """Return the plots of the loss and the learning rate, for those that the run recorded."""
    curves = curves_of_run(run)
    recorded = filter(None, (curves.training, curves.validation))
    losses = [Line(series.name, series.steps, series.values) for series in recorded]
    rates = []
    if curves.rates:
        rates.append(_line("first group" if rates_differ else "learning rate", curves.rates))
    if rates_differ:
        rates.append(_line("highest", highest_rates))
    elif highest_rates and not rates:
        rates.append(_line("learning rate", highest_rates))
    saved = {checkpoint.step for checkpoint in run.checkpoints}
    plots = []
    for title, lines in (("loss", losses), ("learning rate", rates)):
        if lines:
            plots.append(Plot(title, [thinned(line, saved) for line in lines]))
    return plots


def _line(name: str, by_step: dict[int, float]) -> Line:
    steps = sorted(by_step)
    return Line(name, steps, [by_step[step] for step in steps])


def thinned(line: Line, kept_steps: Container[int]) -> Line:
    """Return a long line with few enough points to draw, and with every spike that it has.

    Each stretch keeps its least and its greatest value, and the first that is not finite. The
    line's ends stay too, and its values at `kept_steps`.
    """
    total = len(line.steps)
    if total <= 2 * STRETCHES:
        return line
    kept = {0, total - 1}
    kept.update(i for i, step in enumerate(line.steps) if step in kept_steps)
    length = math.ceil(total / STRETCHES)
    for start in range(0, total, length):
        stretch = range(start, min(start + length, total))
        finite = [i for i in stretch if math.isfinite(line.values[i])]
        if finite:
            kept.add(min(finite, key=lambda i: line.values[i]))
            kept.add(max(finite, key=lambda i: line.values[i]))
        if len(finite) < len(stretch):
            kept.add(next(i for i in stretch if not math.isfinite(line.values[i])))
    indices = sorted(kept)
    return Line(line.name, [line.steps[i] for i in indices], [line.values[i] for i in indices])
