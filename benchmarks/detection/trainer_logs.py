"""Puts real logs of the Hugging Face Trainer through the rule `diverged`.

    python benchmarks/detection/trainer_logs.py FOLDER

It judges every JSON file under FOLDER as a `trainer_state.json`, and prints what the rule says of
each, and the totals. `trainer_logs.tsv` lists the public files that docs/history.md reports on, by
GitHub repository, commit and path.
"""

import sys
from collections import Counter
from pathlib import Path

from kfac_cli.commands.history.losses import curves_of
from kfac_cli.commands.history.rules.diverged import describe
from kfac_cli.commands.history.setbacks import Kind, setbacks
from kfac_cli.sources.layouts.records import trainer_log


def verdict_on(path: Path) -> str:
    """Print the setbacks in the log at `path`, and return the gravest thing that is said of it."""
    curves = curves_of([(0, trainer_log(str(path)))])
    if curves.judged is None or len(curves.judged.steps) < 3:
        return "fewer than three losses"
    found = setbacks(curves)
    for setback in found:
        print(f"{path.name}: {setback.kind.name.lower()}: {describe(setback)}")
    kinds = {setback.kind for setback in found}
    if Kind.DIVERGENCE in kinds:
        return "error"
    if Kind.SPIKE in kinds:
        return "warning"
    return "note" if kinds else "quiet"


def main() -> None:
    """Judge the folder that the command line names."""
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    totals = Counter(verdict_on(path) for path in sorted(Path(sys.argv[1]).rglob("*.json")))
    for verdict, number in totals.most_common():
        print(f"{number:5} {verdict}")


if __name__ == "__main__":
    main()
