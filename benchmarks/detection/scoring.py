"""Compares what `history` and `check` say of each run with its truth.json."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from truth import NO_CHECKPOINT

import kfac_cli

# Each outcome, and the heading of its column.
OUTCOMES = {
    "hit": "Hits",  # exit 1, and `last_good` in range
    "miss": "Misses",  # exit 0 on a run that is not healthy
    "wrong resume": "Wrong resumes",  # exit 1, and a `last_good` that is already bad
    "too cautious": "Too cautious",  # exit 1, and a `last_good` before the range
    "passed": "Passed",  # exit 0 on a healthy run
    "false alarm": "False alarms",  # exit 1 on a healthy run
    "refused": "Refused",  # exit 2
}
KINDS = "healthy", "faulty", "harmless", "diverged"
# These did not go as their scenario meant, so neither answer counts for or against a command.
COUNTED_APART = "harmless", "diverged"


class Answer(NamedTuple):
    """What a command says of a run."""

    exit_code: int
    last_good: int
    reason: str  # the rules of its errors, or why it refused


class Verdict(NamedTuple):
    """An answer, and how it compares with the truth."""

    command: str
    run: str
    truth: dict[str, Any]
    answer: Answer
    outcome: str  # a key of OUTCOMES


def error_rules(result: kfac_cli.Result) -> str:
    """Return the names of the rules that gave an error."""
    rules = {finding.rule for finding in result.findings if finding.severity == "error"}
    return ", ".join(sorted(rules))


def refusal(error: object) -> Answer:
    """Return the answer of a command that exits 2."""
    return Answer(2, NO_CHECKPOINT, " ".join(str(error).split()))


def ask_history(folder: Path, truth: dict[str, Any]) -> Answer:
    """Return what `history` says of the run in `folder`."""
    result = kfac_cli.history(folder / "run", jobs=1)
    if result.errors:
        return refusal(result.errors[0])
    last_good = NO_CHECKPOINT if result.last_good is None else result.last_good
    return Answer(0 if result.passed else 1, last_good, error_rules(result))


def ask_check(folder: Path, truth: dict[str, Any]) -> Answer:
    """Return what `check` says: its `last_good` is the checkpoint before the first to fail."""
    last_good = NO_CHECKPOINT
    for step, names in truth["checkpoints"].items():
        result = kfac_cli.check(*(folder / name for name in names), allow_empty=True, jobs=1)
        if result.errors:
            return refusal(result.errors[0])
        if not result.passed:
            return Answer(1, last_good, error_rules(result))
        last_good = int(step)
    return Answer(0, last_good, "")


COMMANDS = {"history": ask_history, "check": ask_check}


def outcome_of(answer: Answer, truth: dict[str, Any]) -> str:
    """Return the key of OUTCOMES that `answer` earns."""
    if answer.exit_code == 2:
        return "refused"
    if truth["kind"] == "healthy":
        return "passed" if answer.exit_code == 0 else "false alarm"
    if answer.exit_code == 0:
        return "miss"
    earliest, latest = truth["last_good"]
    if answer.last_good > latest:
        return "wrong resume"
    if answer.last_good < earliest:
        return "too cautious"
    return "hit"


def judge_run(folder: Path) -> list[Verdict]:
    """Return the verdict on each command for the run in `folder`."""
    truth = json.loads((folder / "truth.json").read_text())
    verdicts = []
    for command, ask in COMMANDS.items():
        try:
            answer = ask(folder, truth)
        except kfac_cli.KfacError as error:
            answer = refusal(error)
        verdicts.append(Verdict(command, folder.name, truth, answer, outcome_of(answer, truth)))
    return verdicts


def print_row(*cells: object) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|")


def print_table(verdicts: list[Verdict]) -> None:
    """Print one command's outcomes for each kind of run, and for each scenario that is faulty."""
    by_kind: dict[str, Counter[str]] = defaultdict(Counter)
    by_fault: dict[str, Counter[str]] = defaultdict(Counter)
    for verdict in verdicts:
        by_kind[verdict.truth["kind"]][verdict.outcome] += 1
        if verdict.truth["kind"] == "faulty":
            by_fault[verdict.truth["scenario"]][verdict.outcome] += 1

    rows = dict(sorted(by_fault.items()))
    for kind in KINDS:
        if kind in by_kind:
            note = ", counted apart" if kind in COUNTED_APART else ""
            rows[f"**All {kind}**{note}"] = by_kind[kind]
    headings = "Kind of run", "Runs", *OUTCOMES.values()
    print_row(*headings)
    print_row(*("---" for _ in headings))
    for name, counts in rows.items():
        print_row(name, counts.total(), *(counts[outcome] for outcome in OUTCOMES))


def step_text(step: int) -> str:
    return "none" if step == NO_CHECKPOINT else str(step)


def describe(verdict: Verdict) -> str:
    """Return one line with the run, the answer, and the answer that was wanted."""
    truth = verdict.truth
    settings = truth["settings"]
    setup = ", ".join(settings[name] for name in ("model", "optimizer", "manner"))
    line = f"- {verdict.outcome}: {verdict.run} ({truth['kind']}; {setup})"
    if truth["change"]:
        line += f", {truth['change']} after step {truth['onset']}"
    if verdict.answer.exit_code != 2:
        earliest, latest = (step_text(step) for step in truth["last_good"])
        line += f": last_good {step_text(verdict.answer.last_good)}, wanted {earliest} to {latest}"
    if verdict.answer.reason:
        line += f" [{verdict.answer.reason}]"
    return line


def judge_all(folder: Path, pattern: str) -> None:
    """Print a table for each command, then each wrong run and each run that is counted apart."""
    verdicts = []
    for path in sorted(folder.glob(f"{pattern}/truth.json")):
        verdicts.extend(judge_run(path.parent))
    by_command = {
        command: [verdict for verdict in verdicts if verdict.command == command]
        for command in COMMANDS
    }
    for command, own_verdicts in by_command.items():
        print(f"\n## `{command}`\n")
        print_table(own_verdicts)
    for command, own_verdicts in by_command.items():
        print(f"\n## Runs that `{command}` got wrong\n")
        for verdict in own_verdicts:
            is_counted = verdict.truth["kind"] not in COUNTED_APART
            if is_counted and verdict.outcome not in ("hit", "passed"):
                print(describe(verdict))
        print(f"\n## What `{command}` said of the runs that are counted apart\n")
        for verdict in own_verdicts:
            if verdict.truth["kind"] in COUNTED_APART:
                print(describe(verdict))
