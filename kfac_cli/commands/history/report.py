"""Turns the signs in a run into its verdict, rows and findings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from kfac_cli.commands.history.judge import RULES, unmet_needs
from kfac_cli.commands.history.losses import losses_by_checkpoint
from kfac_cli.commands.history.options import HistoryOptions
from kfac_cli.commands.history.rule import Mark, RunCase, Sign
from kfac_cli.commands.history.rules.diverged import doubts
from kfac_cli.commands.history.run import Checkpoint, Run
from kfac_cli.options.config import Config
from kfac_cli.report.content import Column, Finding, Row, RunVerdict
from kfac_cli.report.remarks import Message, Remark, troubled
from kfac_cli.report.result import Result
from kfac_cli.rules.gate import Gate
from kfac_cli.rules.narrowing import narrowing
from kfac_cli.rules.rule import Need
from kfac_cli.sources.selection import Selection
from kfac_cli.text import count

VERDICT_COLUMNS = (
    Column("source", "checkpoint"),
    Column("step", "step"),
    Column("status", "status"),
    Column("rules", "rules"),
)
# These end a row with or without layers, as scripts pick the columns of a CSV by their place.
CHECKPOINT_COLUMNS = Column("loss", "loss"), Column("files")
COLUMNS = *VERDICT_COLUMNS, *CHECKPOINT_COLUMNS
LAYER_COLUMNS = (
    *VERDICT_COLUMNS,
    Column("layer", "layer"),
    Column("name", "name"),
    Column("trace", "trace"),
    Column("weight_norm", "weight norm"),
    Column("change", "change"),
    *CHECKPOINT_COLUMNS,
)
# Up to this many checkpoints give one interval to hold another against, at most.
FEW = 3
LACKING = {
    Need.COUNTERS: "no step counter is saved",
    Need.WEIGHTS: "no weights are saved",
    Need.DERIVED: "no bases or roots are saved",
    Need.LOSS: "no loss is saved",
}


def without_ignored(signs: Sequence[Sign], config: Config) -> list[Sign]:
    """Return the signs whose rule is not switched off, for the run or for their layer."""
    kept = []
    for sign in signs:
        settings = config.settings()
        if track := sign.track:
            settings = config.settings([track.layer.name, *track.arrays], track.layer.model_name)
        if sign.rule not in settings.ignore:
            kept.append(sign)
    return kept


def by_mark(signs: Sequence[Sign]) -> defaultdict[Mark, list[Sign]]:
    """Return the signs that show in each layer at each checkpoint, and there in the whole run."""
    marked: defaultdict[Mark, list[Sign]] = defaultdict(list)
    for sign in signs:
        if sign.only_logged:
            continue
        marks = [Mark(sign.track, sign.at), *sign.marks]
        for mark in dict.fromkeys(marks + [Mark(None, at) for _, at in marks]):
            marked[mark].append(sign)
    return marked


def report(
    case: RunCase,
    signs: Sequence[Sign],
    good: int | None,
    remarks: Sequence[Remark],
    options: HistoryOptions,
    config: Config,
) -> Result:
    """Return the result of `history`. `good` is the place of the last good checkpoint."""
    run = case.run
    verdict = _verdict(case, signs, good)
    findings = [_finding(run, sign, options.layers) for sign in signs]
    gate = Gate(findings, bool(options.strict), incomplete=troubled(remarks))
    checkpoints = count(len(run.checkpoints), "checkpoint")
    parameters = {
        "layers": options.layers,
        "strict": gate.strict,
        "config": config.path,
        "ignore": config.settings().ignore,
    }
    return Result(
        "history",
        LAYER_COLUMNS if options.layers else COLUMNS,
        parameters,
        _layer_rows(run, signs) if options.layers else _rows(run, signs),
        [*remarks, *doubts(run), *_unjudged(run)],
        heading=[_headline(verdict, gate)],
        caveats=list(_caveats(run, options, config)),
        closing=[*gate.pointer, f"{gate.verdict} Checked {_tally(run)} in {checkpoints}."],
        findings=findings,
        verdicts=True,
        files={checkpoint.source: checkpoint.source for checkpoint in run.checkpoints},
        strict=gate.strict,
        gate_failed=gate.failed,
        run=verdict,
    )


def _tally(run: Run) -> str:
    """Return how many layers were followed. A state with no name is of a weight that is counted."""
    weightless = [x for x in run.listed if not any(point.weight for point in x.points)]
    nameless = [x for x in weightless if not x.layer.model_name and not x.has_curvature]
    if not nameless or len(weightless) == len(run.listed):
        return count(len(run.listed), "layer")
    layers = count(len(run.listed) - len(nameless), "layer")
    return f"{layers} and {count(len(nameless), 'unnamed state')}"


def _verdict(case: RunCase, signs: Sequence[Sign], good: int | None) -> RunVerdict:
    checkpoints = case.run.checkpoints
    errors = [sign for sign in signs if sign.severity == "error"]
    shown = [sign for sign in errors if not sign.only_logged]
    first_bad = checkpoints[shown[0].at].step if shown else None
    if good is None:
        return RunVerdict(first_bad, None, None, case.changes)
    return RunVerdict(first_bad, checkpoints[good].step, checkpoints[good].source, case.changes)


def _caveats(run: Run, options: HistoryOptions, config: Config) -> Iterator[str]:
    """Yield what limits the verdict: little past, a rollback, no model, and what was left out."""
    if len(run.checkpoints) == 1:
        yield "With one checkpoint there is no past to judge by, so little was tested."
    elif len(run.checkpoints) <= FEW:
        yield (
            f"With {len(run.checkpoints)} checkpoints there is little past to judge by, so a slow "
            "or an earlier fault may not show."
        )
    for old, new in pairwise(run.checkpoints):
        if new.records.continues is False:
            yield (
                f"The log of step {new.step} does not continue that of step {old.step}. So they "
                "are of two attempts, as after a rollback, and no step led from one to the other."
            )
    if not any(point.weight for point in run.points):
        yield "There is no model in the checkpoints, so a fault shows later and less surely."
    yield from narrowing(config, Selection(options.select, options.exclude), "checkpoint")


def _headline(verdict: RunVerdict, gate: Gate) -> str:
    opening = "No checkpoint has an error."
    if verdict.first_bad is not None:
        opening = f"First bad checkpoint: step {verdict.first_bad}."
    elif gate.incomplete:
        opening = "No error was found in what could be read."
    if verdict.last_good is None:
        return f"{opening} Last good: none; no checkpoint is whole and from before the fault"
    return f"{opening} Last good: step {verdict.last_good} ({verdict.last_good_source})"


def _row(checkpoint: Checkpoint, loss: float | None, signs: Sequence[Sign]) -> Row:
    status = "ok"
    if signs:
        status = "error" if any(sign.severity == "error" for sign in signs) else "warning"
    rules = " ".join(dict.fromkeys(sign.rule for sign in signs)) or None
    return {
        "source": checkpoint.source,
        "step": checkpoint.step,
        "status": status,
        "rules": rules,
        "loss": loss,
        "files": list(checkpoint.files),
    }


def _rows(run: Run, signs: Sequence[Sign]) -> list[Row]:
    marked = by_mark(signs)
    losses = losses_by_checkpoint(run)
    return [_row(x, losses[at], marked[Mark(None, at)]) for at, x in enumerate(run.checkpoints)]


def _layer_rows(run: Run, signs: Sequence[Sign]) -> list[Row]:
    marked = by_mark(signs)
    points = [(point, track) for track in run.listed for point in track.points]
    losses = losses_by_checkpoint(run)
    rows = []
    for point, track in sorted(points, key=lambda pair: pair[0].at):
        row = _row(
            run.checkpoints[point.at], losses[point.at], marked.get(Mark(track, point.at), [])
        )
        row["layer"] = track.layer.model_name
        row["name"] = track.layer.name
        row["trace"] = point.trace
        row["weight_norm"] = point.weight_norm
        row["change"] = point.change
        rows.append(row)
    return rows


def _finding(run: Run, sign: Sign, by_layer: bool) -> Finding:
    """Return `sign` as a finding, which counts against its checkpoint's row or its layers'."""
    checkpoint = run.checkpoints[sign.at]
    names = [""]
    if by_layer:
        marks = [Mark(sign.track, sign.at), *sign.marks]
        names = [track.layer.name for track, at in marks if track and at == sign.at]
    if sign.only_logged:
        names = []
    return Finding(
        rule=sign.rule,
        severity=sign.severity or "error",
        source=checkpoint.source,
        name=sign.track.layer.name if sign.track else "",
        evidence=sign.evidence,
        advice=sign.cause,
        arrays=tuple((checkpoint.source, name) for name in dict.fromkeys(names)),
        layer=sign.track.layer.model_name if sign.track else None,
        step=checkpoint.step,
    )


def _unjudged(run: Run) -> Iterator[Message]:
    """Yield a message for each thing that these checkpoints do not allow to be judged."""
    if len(run.checkpoints) == 1:
        yield Message(
            "warning",
            "with one checkpoint, only what it shows by itself can be judged: most rules need a "
            "past. `kfac check` judges a checkpoint by itself.",
        )
        return
    rules = list(RULES)
    for need in unmet_needs(run):
        names = [rule.name for rule in rules if need in rule.needs]
        rules = [rule for rule in rules if need not in rule.needs]
        if len(names) == 1:
            yield Message("note", f"{LACKING[need]}, so {names[0]} was not judged.")
        elif names:
            listed = f"{', '.join(names[:-1])} and {names[-1]}"
            yield Message("note", f"{LACKING[need]}, so {listed} were not judged.")
