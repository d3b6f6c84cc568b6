"""Counts the false alarms of `check` and `history` on healthy runs of many optimisers.

    python benchmarks/detection/zoo.py train FOLDER [--only PATTERN]
    python benchmarks/detection/zoo.py judge FOLDER [--only PATTERN]

`train` writes FOLDER/<library>_<name>/step_<n>.pt, and the held-out losses in
FOLDER/<library>_<name>.json. It keeps the runs that are there, and lists those that fail or do not
learn. It needs PyTorch, and uses timm, pytorch_optimizer and HeavyBall where they are installed.

Every saved run learned, so an error that `judge` prints is a false alarm.
"""

import argparse
import os
import warnings
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import kfac_cli


class Alarm(NamedTuple):
    """A finding on a healthy run, or a refusal to judge it."""

    kind: str  # "error", "warning" or "refused"
    text: str


def train_all(folder: Path, pattern: str) -> None:
    """Train each run whose name matches `pattern`, and print those that are left out."""
    # Compiling takes far longer than these runs do.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import optimizers
    import torch
    import training

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    for library, list_recipes in optimizers.LIBRARIES.items():
        try:
            recipes = list(list_recipes())
        except ImportError as error:
            print(f"left out {library}: {error}", flush=True)
            continue
        for recipe in recipes:
            name = f"{library}_{recipe.name}"
            if not fnmatch(name, pattern) or (folder / f"{name}.json").exists():
                continue
            try:
                training.train(recipe, folder / name)
            except training.NotTrainedError as error:
                print(f"left out {name}: {one_line(str(error))}", flush=True)


def one_line(text: str) -> str:
    """Return `text` with each run of white space as one space."""
    return " ".join(text.split())


def alarms(command: Callable[..., kfac_cli.Result], source: Path) -> list[Alarm]:
    """Return the errors and warnings of `command` on `source`, or its refusal."""
    try:
        result = command(source, jobs=1)
    except kfac_cli.KfacError as error:
        return [Alarm("refused", str(error))]
    return [
        Alarm(finding.severity, f"{finding.rule} {finding.name}: {finding.evidence}")
        for finding in result.findings
        if finding.severity in ("error", "warning")
    ]


def judge_run(command: Callable[..., kfac_cli.Result], sources: list[Path]) -> set[str]:
    """Print each alarm of `command` on the `sources` of one run, and return their kinds."""
    kinds = set()
    for source in sources:
        for alarm in alarms(command, source):
            print(f"{command.__name__} {alarm.kind} {source} {one_line(alarm.text)}", flush=True)
            kinds.add(alarm.kind)
    return kinds


def judge_all(folder: Path, pattern: str) -> None:
    """Judge each run whose name matches `pattern`, and print a Markdown table of the counts."""
    runs = sorted(path for path in folder.glob(pattern) if path.is_dir())
    counts: dict[str, Counter[str]] = {"check": Counter(), "history": Counter()}
    for run in runs:
        counts["check"].update(judge_run(kfac_cli.check, sorted(run.glob("step_*"))))
        counts["history"].update(judge_run(kfac_cli.history, [run]))
    print("\n| Command | Runs | With errors | With warnings | Refused |\n|---|---|---|---|---|")
    for name, count in counts.items():
        cells = name, len(runs), count["error"], count["warning"], count["refused"]
        print("|", " | ".join(str(cell) for cell in cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["train", "judge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'timm_*'")
    arguments = parser.parse_args()
    if arguments.action == "train":
        train_all(arguments.folder, arguments.only)
    else:
        judge_all(arguments.folder, arguments.only)


if __name__ == "__main__":
    main()
