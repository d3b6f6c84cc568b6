"""Counts how often `history` and `check` are right about healthy runs and runs that go wrong.

    python benchmarks/detection/faults.py train FOLDER --seeds 0 1 [--only PATTERN]
    python benchmarks/detection/faults.py judge FOLDER [--only PATTERN]

`train` writes FOLDER/<scenario>-<seed>/run, with a truth.json beside it, and keeps the runs that
are there. No array is edited. It needs PyTorch, safetensors and pytorch_optimizer, and a seed takes
a few minutes on one core. The seed draws the settings too, so each seed is another experiment.

scenarios.py lists the runs, and truth.py gives the rule that labels them.
"""

import argparse
import os
import warnings
from fnmatch import fnmatch
from pathlib import Path

from scenarios import SCENARIOS, draw_experiment
from scoring import judge_all


def train_all(folder: Path, seeds: list[int], pattern: str) -> None:
    """Train each run whose name matches `pattern`, and print its label."""
    # Compiling takes far longer than these runs do.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import torch
    from producing import produce

    torch.set_num_threads(1)
    # A schedule warns when it is wound forward at a resume.
    warnings.filterwarnings("ignore", module="torch.optim.lr_scheduler|loop")
    for seed in seeds:
        for scenario in SCENARIOS:
            name = f"{scenario.name}-{seed}"
            if not fnmatch(name, pattern) or (folder / name / "truth.json").exists():
                continue
            label = produce(draw_experiment(scenario, seed), folder / name)
            print(f"{name}: {label.kind}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["train", "judge"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'rate_*'")
    arguments = parser.parse_args()
    if arguments.action == "train":
        train_all(arguments.folder, arguments.seeds, arguments.only)
    else:
        judge_all(arguments.folder, arguments.only)


if __name__ == "__main__":
    main()
