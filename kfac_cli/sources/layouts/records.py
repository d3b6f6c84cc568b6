"""Gathers what a training loop recorded with a checkpoint, from its objects and its JSON files."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.records import Records, Setting, is_best, is_held_out, is_loss, is_split, is_sum
from kfac_cli.model.store import Store
from kfac_cli.model.tree import Node
from kfac_cli.sources.formats.lists import ListWithNan
from kfac_cli.sources.layouts import trainer_state
from kfac_cli.sources.layouts.nodes import numbered, whole_number

# The JSON files that hold a loop's records. A tokenizer's, which can be vast, is not among them.
RECORD_FILE = re.compile(r"(meta|metadata|metrics|train(ing)?_state)([-_.].*)?\.json", re.I)
MOST_JSON_LEVELS = 4
# Where a loop keeps its scores, if not at the top of a file.
SCORE_GROUP = re.compile(r"loop_state|train_state|metrics|meta(data)?|extra|stats|history|logs?")
# `epoch=3-val_loss=0.31.ckpt` and `epoch06-loss9.31.pt`. A whole number may be a step.
LOSS_IN_NAME = re.compile(
    r"(?<![a-z])((?:(?:best|train|val|valid|eval|test)[-_]?)*)loss"
    r"(?:=|[-_]?(?!-))(-?\d+\.\d+(?:e-\d+)?|nan|inf)(?![a-z])",
    re.I,
)
# Kept with `scale` by PyTorch's GradScaler, by Megatron's scaler and by Flax's DynamicScale.
SCALER_COUNTERS = "_growth_tracker", "growth_tracker", "fin_steps"
# In the states of PyTorch's CosineAnnealingWarmRestarts and CyclicLR.
CYCLE_KEYS = "T_mult", "step_ratio"
DISCRIMINATOR = re.compile(r"(^|[._])(discriminator|disc|critic|net_?d)($|[._])|^d$|^(opt\w*)_?d$")
SETTING_GROUPS = (
    "config",
    "cfg",
    "args",
    "hparams",
    "hyper_parameters",
    "training_args",
    "user_config",
    "ds_config",
)
# nanochat keeps these at the top of its file.
LONE_SETTINGS = "batch_size", "device_batch_size", "total_batch_size", "max_seq_len"
# Places, times, counters and the ways of a resume, which differ with no change to the training.
NO_SETTING = re.compile(
    r"(^|[._])(paths?|dirs?|folder|files?|root|url|name|run|id|time|timestamp|date|resume|load|save"
    r"|checkpoint|ckpt|init_from|consumed|iteration|curr|current|start_epoch|start_step|global_step"
    r"|skipped|so_far|local_rank|port|addr|host|wandb|token)($|[._])|^(rank|device|step|epoch)$|^_",
    re.I,
)


def records_in(store: Store) -> Records:
    """Return the records of the checkpoint that `store` holds. A damaged JSON file has none."""
    tree = store.tree
    paths = [stray.path for stray in store.strays]
    tops = [node for node in tree.walk() if node is tree or node.file]
    for path in paths:
        if RECORD_FILE.fullmatch(os.path.basename(path)):
            tops.append(_as_tree(json_object(path)))
    states = [path for path in paths if os.path.basename(path) == trainer_state.FILE]
    logged = trainer_log(min(states, key=len)) if states else Records()

    losses = {**_loss_in_name(store.address.path), **dict(_losses(tree, tops)), **logged.losses}
    names = sorted(losses, key=lambda name: (is_sum(name), is_best(name), not is_held_out(name)))
    skipped = [whole_number(node["skipped_steps"]) for node in tree.holding("skipped_steps")]
    rates = [node["param_groups/0/lr"].number for node in tree.holding("param_groups")]
    return replace(
        logged,
        losses={name: losses[name] for name in names},
        rate=next(iter(rates), None),
        cyclic=any(tree.holding(*CYCLE_KEYS)),
        loss_scale=next(_loss_scales(tree), None),
        skipped_steps=next(iter(skipped), None),
        settings={**logged.settings, **dict(_settings(tops))},
        moving_target=logged.moving_target or _has_discriminator(tops),
    )


def trainer_log(path: str) -> Records:
    """Return the records in the Trainer's state at `path`, or empty ones if it cannot be read."""
    return trainer_state.trainer_records(json_object(path))


def json_object(path: str) -> dict[str, Any]:
    """Return the object in the JSON file at `path`, or an empty one if it cannot be read."""
    if not os.path.isfile(path):
        return {}
    try:
        with open(path, "rb") as file:
            parsed = json.load(file)
    except (OSError, ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _as_tree(saved: dict[str, Any]) -> Node:
    """Return the plain values of a JSON object as a tree."""
    root = Node()
    pending = [(root, saved)]
    while pending:
        parent, members = pending.pop()
        for key, value in members.items():
            node = Node(key, parent)
            parent.children[key] = node
            if isinstance(value, dict) and node.depth < MOST_JSON_LEVELS:
                pending.append((node, value))
            elif isinstance(value, int | float | str):
                node.value = value
    return root


def _losses(tree: Node, tops: Sequence[Node]) -> Iterator[tuple[str, float]]:
    """Yield the name and the value of each loss. `tops` are the nodes at which files start."""
    # Lightning's checkpoint callback.
    for callback in tree.holding("current_score"):
        monitored = callback["monitor"].value
        score = _scalar(callback["current_score"])
        if isinstance(monitored, str) and is_loss(monitored) and score is not None:
            yield monitored, score
    # OLMo-core's stability callback keeps the losses of the last steps.
    for callback in tree.holding("spike_history"):
        scalars = [_scalar(item) for item in numbered(callback["loss_history"])]
        window = [loss for loss in scalars if loss is not None]
        if window:
            finite = [loss for loss in window if math.isfinite(loss)]
            yield "train_loss", median(finite) if math.isfinite(window[-1]) else window[-1]
    for top in tops:
        yield from _losses_under(top, "")


def _losses_under(group: Node, prefix: str) -> Iterator[tuple[str, float]]:
    """Yield the losses in `group`, also those that lie as `train/loss` or `losses/train` do.

    `prefix` is what the keys above it have said of them.
    """
    for node in group:
        name = f"{prefix}{node.key}"
        is_part = is_split(node.key)
        is_named = is_loss(name) and (is_loss(node.key) or is_part)
        loss = _current(node) if is_named else None
        if loss is not None:
            yield name, loss
        elif SCORE_GROUP.fullmatch(node.key):
            # A log may be a list, with an entry for each epoch.
            entries = list(numbered(node))
            yield from _losses_under(entries[-1] if entries else node, prefix)
        elif is_part or is_loss(node.key):
            yield from _losses_under(node, f"{name}/")


def _current(node: Node) -> float | None:
    """Return the node's one number, or the last of a list of them, or else None."""
    content = node.content
    if isinstance(content, ListWithNan):
        return content.last
    if isinstance(content, LazyArray) and content.ndim == 1 and content.size > 1:
        content.name_as(node.label)
        return float(content.read((slice(content.size - 1, content.size),)).item())
    entries = list(numbered(node))
    return _scalar(entries[-1] if entries else node)


def _scalar(node: Node) -> float | None:
    """Return the node's one number, even if that is NaN or Inf, or else None."""
    value = node.value
    if isinstance(node.content, LazyArray) and node.content.size == 1:
        node.content.name_as(node.label)
        value = node.content.read().item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _loss_in_name(path: str) -> dict[str, float]:
    losses = {}
    for kind, value in LOSS_IN_NAME.findall(os.path.basename(os.path.normpath(path))):
        words = re.findall(r"best|train|valid|val|eval|test", kind.lower())
        losses["_".join([*words, "loss"])] = float(value)
    return losses


def _loss_scales(tree: Node) -> Iterator[float]:
    """Yield the scale of each loss scaler. DeepSpeed calls it `cur_scale`."""
    for scaler in tree.holding("cur_scale", *SCALER_COUNTERS):
        scale = (scaler["cur_scale"] or scaler["scale"]).number
        if scale is not None:
            yield scale


def _has_discriminator(tops: Sequence[Node]) -> bool:
    """Return whether a file, or a model in one, has a part that is named as a GAN's or a critic."""
    parts = [node for top in tops for node in top if node.arrays]
    keys = [node.key for node in parts]
    keys += [child.key for node in parts for child in node if "." in child.key]
    return any(DISCRIMINATOR.search(key.lower()) for key in keys)


def _settings(tops: Sequence[Node]) -> Iterator[tuple[str, Setting]]:
    """Yield each recorded setting, named by its dotted path within its group."""
    for top in tops:
        named = {key: top[key] for key in LONE_SETTINGS}
        for key in SETTING_GROUPS:
            group = top if top.key == key else top[key]
            for node in group.walk():
                # An enumeration is pickled as a list of its one value.
                is_enumeration = node.key == "0" and len(node.parent.children) == 1
                path = group.path_to(node.parent if is_enumeration else node)
                named[path.replace("/", ".")] = node
        for name, node in named.items():
            setting = _as_setting(node)
            if name and setting is not None and not NO_SETTING.search(name):
                yield name, setting


def _as_setting(node: Node) -> Setting | None:
    """Return the node's plain value, unless it is a path or is not finite."""
    if isinstance(node.value, bool):
        return node.value
    if isinstance(node.value, str):
        return None if re.search(r"[/\\]", node.value) else node.value
    number = _scalar(node) if node.content is None else None
    return number if number is not None and math.isfinite(number) else None
