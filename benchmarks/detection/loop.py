"""Trains an experiment, with its change of settings made as an operator would: by a restart."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any, NamedTuple

import torch
from examples import Batch, draw_batch, held_out_batch
from networks import build_network
from scenarios import Experiment, Settings
from stepping import build_optimizers, build_schedule
from torch import Tensor, nn

PRETRAINING_STEPS = 600
# At a resume these come from the operator's settings, and all else from the checkpoint.
CONFIGURED = "lr", "initial_lr", "weight_decay", "eps"


class StepRecord(NamedTuple):
    loss: float  # on the step's batch
    rate: float


class Snapshot(NamedTuple):
    """All that a trainer could save. Its tensors are the live ones, so save it at once."""

    step: int
    settings: Settings
    model: dict[str, Tensor]
    optimizers: list[dict[str, Any]]
    schedule: dict[str, Any]
    scaler: dict[str, Any]  # empty without a GradScaler
    records: list[StepRecord]  # one for each step so far
    held_out_losses: dict[int, float]  # at each checkpoint so far


class Job:
    """What one training process holds: a network, its optimisers, schedules and loss scaler."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.network = build_network(settings)
        self.freeze(step=0)
        self.optimizers = build_optimizers(self.network, settings)
        self.schedules = [build_schedule(optimizer, settings) for optimizer in self.optimizers]
        self.scaler = torch.amp.GradScaler("cpu", enabled=settings.precision == "float16_scaled")

    def freeze(self, step: int) -> None:
        """Freeze the parameters that are frozen after `step` steps, and release the others."""
        globs = self.settings.frozen
        if self.settings.thaws:
            released = (len(globs) + 1) * step // self.settings.steps
            globs = globs[released:]
        for name, weight in self.network.named_parameters():
            weight.requires_grad = not any(fnmatch(name, glob) for glob in globs)

    def resume(self, earlier: "Job", step: int) -> None:
        """Take over from `earlier`, which stopped after `step` steps."""
        if self.settings.loads_model:
            self.network.load_state_dict(earlier.network.state_dict())
        self.scaler.load_state_dict(earlier.scaler.state_dict())
        for schedule in self.schedules:
            for _ in range(step):
                schedule.step()
        if not self.settings.loads_optimizer:
            return
        for optimizer, earlier_optimizer in zip(self.optimizers, earlier.optimizers, strict=True):
            state = earlier_optimizer.state_dict()
            for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
                saved.update({key: group[key] for key in CONFIGURED if key in group})
            optimizer.load_state_dict(state)

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean cross-entropy on `batch`."""
        in_float16 = self.settings.precision.startswith("float16")
        with torch.autocast("cpu", torch.float16, enabled=in_float16):
            logits = self.network(batch.inputs)
        return nn.functional.cross_entropy(logits.flatten(0, -2).float(), batch.labels.flatten())

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        """Return the loss on `batch`, and leave batch norm's statistics as they are."""
        self.network.eval()
        loss = self.loss(batch).item()
        self.network.train()
        return loss

    def take_step(self, generator: torch.Generator) -> StepRecord:
        """Update the network on one new batch."""
        settings = self.settings
        rate = self.optimizers[0].param_groups[0]["lr"]
        self.network.zero_grad(set_to_none=not settings.zero_gradients)
        loss = self.loss(draw_batch(settings.model, settings.data, generator))
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if settings.clips:
            nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            self.scaler.step(optimizer)
            schedule.step()
        self.scaler.update()
        return StepRecord(loss.item(), rate)


def pretrain(settings: Settings, generator: torch.Generator) -> dict[str, Tensor]:
    """Return the weights of the same network, trained whole on its usual data."""
    interval = math.ceil(PRETRAINING_STEPS / settings.checkpoints)
    job = Job(replace(settings, data="usual", frozen=(), schedule="cosine", interval=interval))
    for _ in range(job.settings.steps):
        job.take_step(generator)
    return job.network.state_dict()


def train(experiment: Experiment) -> Iterator[Snapshot]:
    """Train `experiment`, and yield a snapshot at each of its saved steps."""
    torch.manual_seed(experiment.seed)
    generator = torch.Generator().manual_seed(experiment.seed)
    held_out = held_out_batch(experiment.before.model, experiment.before.data)
    job = Job(experiment.after if experiment.onset == 0 else experiment.before)
    if job.settings.pretrained:
        job.network.load_state_dict(pretrain(job.settings, generator))

    records: list[StepRecord] = []
    held_out_losses: dict[int, float] = {}
    for step in range(job.settings.steps + 1):
        if step > 0:
            records.append(job.take_step(generator))
        if step in experiment.saved_steps:
            held_out_losses[step] = job.evaluate(held_out)
            yield Snapshot(
                step=step,
                settings=job.settings,
                model=job.network.state_dict(),
                optimizers=[optimizer.state_dict() for optimizer in job.optimizers],
                schedule=job.schedules[0].state_dict(),
                scaler=job.scaler.state_dict(),
                records=records,
                held_out_losses=held_out_losses,
            )
        if step > 0 and step == experiment.onset:
            earlier = job
            job = Job(experiment.after)
            job.resume(earlier, step)
        if job.settings.thaws:
            job.freeze(step)
