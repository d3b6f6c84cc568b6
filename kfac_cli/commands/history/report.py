"""Turns the signs in a run into its verdict, rows and findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kfac_cli.commands.history.judge import Judgement
from kfac_cli.commands.history.run import Run, Track
from kfac_cli.commands.history.signs import Sign
from kfac_cli.options.config import Config
from kfac_cli.report.chart import Chart, Lane
from kfac_cli.report.content import Column, Finding, Row, RunVerdict
from kfac_cli.report.remarks import Message, Remark
from kfac_cli.report.result import Result
from kfac_cli.spelling import option
from kfac_cli.text import count

COLUMNS = (
    Column("source", "checkpoint"),
    Column("step", "step"),
    Column("status", "status"),
    Column("rules", "rules"),
)
LAYER_COLUMNS = (
    *COLUMNS,
    Column("layer", "layer"),
    Column("name", "name"),
    Column("trace", "trace"),
    Column("weight_norm", "weight norm"),
    Column("change", "change"),
)
Marks = dict[tuple[Track | None, int], list[Sign]]


def report(
    run: Run,
    judgement: Judgement,
    remarks: list[Remark],
    config: Config,
    layers: bool,
    strict: bool,
    drawn: bool,
) -> Result:
    def ignored(sign: Sign) -> bool:
        if sign.track is None:
            return sign.rule in config.settings([]).ignore
        names = [sign.track.name, *sign.track.arrays]
        return sign.rule in config.settings(names, sign.track.layer).ignore

    signs, checkpoints = [x for x in judgement.signs if not ignored(x)], run.checkpoints
    errors = [sign for sign in signs if sign.severity == "error"]
    good = min((sign.after for sign in errors), default=len(checkpoints) - 1)
    last_good = checkpoints[good] if good >= 0 else None
    marks: Marks = defaultdict(list)
    for sign in signs:
        for track, at in dict.fromkeys([(sign.track, sign.at), *sign.marks]):
            marks[track, at].append(sign)
            marks[None, at].append(sign)
    tracks = [track for track in run.tracks.values() if track.listed]
    rows = [_row(run, at, marks[None, at]) for at in range(len(checkpoints))]
    result = Result(
        "history",
        LAYER_COLUMNS if layers else COLUMNS,
        {
            "layers": layers,
            "strict": strict,
            "config": config.path,
            "ignore": config.settings([]).ignore,
        },
        _layer_rows(run, tracks, marks) if layers else rows,
        [*remarks, *_unjudged(run, tracks)],
        findings=[_finding(run, sign, layers) for sign in signs],
        verdicts=True,
        files={x.source: x.source for x in checkpoints},
        strict=strict,
        gate_failed=bool(errors or (strict and signs)),
        chart=_chart(run, judgement, marks) if drawn else None,
        run=RunVerdict(
            checkpoints[errors[0].at].step if errors else None,
            last_good.step if last_good else None,
            last_good.source if last_good else None,
        ),
    )
    kept = (
        f"step {last_good.step} ({last_good.source})"
        if last_good
        else "none; the fault is older than the first checkpoint"
    )
    opening = (
        f"First bad checkpoint: step {result.first_bad}."
        if errors
        else "No checkpoint has an error."
    )
    severities = Counter(sign.severity for sign in signs)
    verdict = "Incomplete" if result.errors else "Failed" if result.gate_failed else "Passed"
    verdict += f" ({option('strict', True)})" * bool(strict and signs and not errors)
    closing = (
        f"{verdict}: {count(severities['error'], 'error')}, "
        f"{count(severities['warning'], 'warning')}."
    )
    closing += f" Checked {count(len(tracks), 'layer')} in {count(len(checkpoints), 'checkpoint')}."
    return replace(result, heading=[f"{opening} Last good: {kept}"], closing=[closing])


def _row(run: Run, at: int, signs: list[Sign]) -> Row:
    status = min((sign.severity for sign in signs), default="ok")
    rules = " ".join(dict.fromkeys(sign.rule for sign in signs)) or None
    return {
        "source": run.checkpoints[at].source,
        "step": run.checkpoints[at].step,
        "status": status,
        "rules": rules,
    }


def _layer_rows(run: Run, tracks: list[Track], marks: Marks) -> list[Row]:
    points = sorted(
        ((point, track) for track in tracks for point in track.points), key=lambda x: x[0].at
    )
    return [
        _row(run, point.at, marks.get((track, point.at), []))
        | {"layer": track.layer, "name": track.name, "trace": point.trace}
        | {"weight_norm": point.weight_norm, "change": point.change}
        for point, track in points
    ]


def _finding(run: Run, sign: Sign, layers: bool) -> Finding:
    checkpoint, track = run.checkpoints[sign.at], sign.track
    marked = [x.name for x, at in [(track, sign.at), *sign.marks] if x and at == sign.at]
    rows = tuple((checkpoint.source, name) for name in (dict.fromkeys(marked) if layers else [""]))
    name, layer = (track.name, track.layer) if track else ("", None)
    return Finding(
        sign.rule,
        sign.severity,
        checkpoint.source,
        name,
        sign.evidence,
        sign.advice,
        rows,
        layer=layer,
        step=checkpoint.step,
    )


def _unjudged(run: Run, tracks: list[Track]) -> Iterator[Remark]:
    points = [point for track in tracks for point in track.points]
    if len(run.checkpoints) == 1:
        yield Message(
            "warning",
            "with one checkpoint, only NaN and Inf can be judged: the other rules need a "
            "past. `kfac check` judges a checkpoint by itself.",
        )
        return
    for lacking, text in (
        (
            not any(x.weight_norm is not None for t in run.tracks.values() for x in t.points),
            "there is no model in the checkpoints, so a blow-up shows later, and its layer "
            "is less sure.",
        ),
        (
            all(x.schedule.step is None for x in points),
            "no step counter is saved, so restarted was not judged.",
        ),
        (
            not any(x.axes for x in points),
            "there are no factors, so frozen, no-gradient and stale were not judged.",
        ),
        (
            any(x.axes for x in points)
            and all(y.derived_same is None for x in points for y in x.axes),
            "no bases or roots are saved, so stale was not judged.",
        ),
        (
            len(run.checkpoints) == 2,
            "with two checkpoints there is little past to judge by, so only a gross fault shows.",
        ),
    ):
        if lacking:
            yield Message("note", text)


def _chart(run: Run, judgement: Judgement, marks: Marks) -> Chart:
    lanes, columns = [], len(run.checkpoints)
    for track in run.tracks.values():
        lane = Lane.empty(track.title, columns)
        for point in track.points:
            lane.scores[point.at] = min(1.0, judgement.scores.get((track, point.at), 0.0))
            values = {
                "product of traces": point.trace,
                "weight norm": point.weight_norm,
                "change": point.change,
            }
            for curve, value in values.items():
                if value is not None:
                    lane.curves.setdefault(curve, [None] * columns)[point.at] = value
            for sign in marks.get((track, point.at), []):
                lane.mark(point.at, sign.severity, sign.rule)
        lanes += [lane] if track.listed or lane.marks else []
    return Chart("step", [checkpoint.step for checkpoint in run.checkpoints], lanes)
