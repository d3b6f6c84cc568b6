"""Trains one experiment into a folder, and writes its truth.json."""

import json
import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import truth
from examples import class_count
from loop import train
from saving import MANNERS
from scenarios import Experiment


def twin_losses(experiment: Experiment) -> truth.Curve:
    """Return the held-out losses of the same experiment without its mistake."""
    twin = replace(experiment, after=experiment.before)
    return {snapshot.step: snapshot.held_out_losses[snapshot.step] for snapshot in train(twin)}


def produce(experiment: Experiment, folder: Path) -> truth.Label:
    """Write `folder`/run and `folder`/truth.json, and return the run's label.

    The truth lies outside the run's folder, so that `kfac` cannot read a loss from it.
    """
    settings = experiment.before
    run = folder / "run"
    if run.exists():  # left by a training that was interrupted
        shutil.rmtree(run)
    run.mkdir(parents=True)
    kept_steps = experiment.saved_steps
    if settings.keeps is not None:
        kept_steps = kept_steps[-settings.keeps :]

    losses = {}
    checkpoints = {}
    for snapshot in train(experiment):
        losses[snapshot.step] = snapshot.held_out_losses[snapshot.step]
        if snapshot.step in kept_steps:
            paths = MANNERS[settings.manner](snapshot, run)
            checkpoints[snapshot.step] = [path.relative_to(folder).as_posix() for path in paths]

    guess = math.log(class_count(settings.model))
    twin = None
    if experiment.scenario.faulty:
        twin = twin_losses(experiment)
        label = truth.label_mistake(experiment, losses, twin, guess, kept_steps)
    else:
        label = truth.label_healthy(experiment, losses, guess, kept_steps)

    before = asdict(settings)
    after = asdict(experiment.after)
    record = {
        "scenario": experiment.scenario.name,
        **label._asdict(),
        "onset": experiment.onset,
        "change": {name: value for name, value in after.items() if value != before[name]},
        "settings": before,
        "loss": losses,
        "twin_loss": twin,
        "checkpoints": checkpoints,
    }
    (folder / "truth.json").write_text(json.dumps(record, indent=1))
    return label
