"""Saves a snapshot in the manner of one of several trainers.

Each function writes into the run's folder, and returns what a user would give to `kfac check`.
"""

import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from loop import Snapshot
from safetensors.torch import save_file

LOGS_PER_INTERVAL = 5


def optimizer_state(snapshot: Snapshot) -> Any:
    """Return the state of the one optimiser, or a list where there are several."""
    if len(snapshot.optimizers) == 1:
        return snapshot.optimizers[0]
    return snapshot.optimizers


def whole_state(snapshot: Snapshot) -> dict[str, Any]:
    """Return the model, the optimiser and any loss scaler, under their usual keys."""
    state = {"model": snapshot.model, "optimizer": optimizer_state(snapshot)}
    if snapshot.scaler:
        state["scaler"] = snapshot.scaler
    return state


def save_plain(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write one file, without a loss."""
    path = folder / f"step_{snapshot.step}.pt"
    torch.save({**whole_state(snapshot), "step": snapshot.step}, path)
    return [path]


def save_plain_with_loss(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write one file with the noisy loss of the last batch, as PyTorch's tutorial does."""
    state = {**whole_state(snapshot), "global_step": snapshot.step}
    if snapshot.records:
        state["loss"] = snapshot.records[-1].loss
    path = folder / f"checkpoint_{snapshot.step:06d}.pth"
    torch.save(state, path)
    return [path]


def save_nanogpt(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write one file. When nanoGPT always saves, its `best_val_loss` is the current one."""
    loss = torch.tensor(snapshot.held_out_losses[snapshot.step])
    path = folder / f"ckpt_{snapshot.step}.pt"
    torch.save({**whole_state(snapshot), "iter_num": snapshot.step, "best_val_loss": loss}, path)
    return [path]


def save_split(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write the model and the optimiser apart, without a loss."""
    model_path = folder / f"model_{snapshot.step}.pt"
    optimizer_path = folder / f"optim_{snapshot.step}.pt"
    torch.save(snapshot.model, model_path)
    torch.save(optimizer_state(snapshot), optimizer_path)
    return [model_path, optimizer_path]


def save_nanochat(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write the model, the optimiser, and a JSON file with the held-out loss in bits."""
    model_path = folder / f"model_{snapshot.step:06d}.pt"
    optimizer_path = folder / f"optim_{snapshot.step:06d}_rank0.pt"
    torch.save(snapshot.model, model_path)
    torch.save(optimizer_state(snapshot), optimizer_path)
    bits = snapshot.held_out_losses[snapshot.step] / math.log(2)
    meta = {"step": snapshot.step, "val_bpb": bits}
    (folder / f"meta_{snapshot.step:06d}.json").write_text(json.dumps(meta))
    return [model_path, optimizer_path]


def log_history(snapshot: Snapshot) -> list[dict[str, float]]:
    """Return the Trainer's log: means of the training loss, and each held-out loss."""
    period = snapshot.settings.interval // LOGS_PER_INTERVAL
    entries = []
    for step in range(snapshot.step + 1):
        if step > 0 and step % period == 0:
            records = snapshot.records[step - period : step]
            loss = fmean(record.loss for record in records)
            entries.append({"step": step, "loss": loss, "learning_rate": records[-1].rate})
        if step in snapshot.held_out_losses:
            entries.append({"step": step, "eval_loss": snapshot.held_out_losses[step]})
    return entries


def save_trainer(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write a folder as Hugging Face's Trainer does."""
    checkpoint = folder / f"checkpoint-{snapshot.step}"
    checkpoint.mkdir()
    save_file(snapshot.model, checkpoint / "model.safetensors")
    torch.save(optimizer_state(snapshot), checkpoint / "optimizer.pt")
    torch.save(snapshot.schedule, checkpoint / "scheduler.pt")
    if snapshot.scaler:
        torch.save(snapshot.scaler, checkpoint / "scaler.pt")
    state = {
        "global_step": snapshot.step,
        "max_steps": snapshot.settings.steps,
        "log_history": log_history(snapshot),
    }
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    return [checkpoint]


def save_lightning(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write one file as Lightning does, without a loss."""
    state = {
        "epoch": 0,
        "global_step": snapshot.step,
        "state_dict": {f"model.{name}": tensor for name, tensor in snapshot.model.items()},
        "optimizer_states": snapshot.optimizers,
        "lr_schedulers": [snapshot.schedule],
    }
    if snapshot.scaler:
        state["MixedPrecision"] = snapshot.scaler
    path = folder / "version_0" / "checkpoints" / f"epoch=0-step={snapshot.step}.ckpt"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)
    return [path]


def save_weights(snapshot: Snapshot, folder: Path) -> list[Path]:
    """Write the weights alone."""
    path = folder / f"model_step{snapshot.step}.safetensors"
    save_file(snapshot.model, path)
    return [path]


MANNERS = {
    "plain": save_plain,
    "plain_with_loss": save_plain_with_loss,
    "nanogpt": save_nanogpt,
    "split": save_split,
    "nanochat": save_nanochat,
    "trainer": save_trainer,
    "lightning": save_lightning,
    "weights": save_weights,
}
