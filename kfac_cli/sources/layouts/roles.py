"""What an array outside the curvature is, as far as its place and its name say."""

import re
from itertools import islice

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Role
from kfac_cli.model.tree import Node

WEIGHT = re.compile(r"(^|[/._])(weight|kernel|embedding)(_\w+)?$", re.I)
STATE = re.compile(r"(^|[/.])(state|opt_state|optim\w*)[/.]", re.I)
MODEL = re.compile(r"(^|[/.])(\w*model\w*|module|params|state_dict|ema\w*|net\w*)[/.]", re.I)
# `mask_token` and `masked_spec_embed` are trained: they stand in for what is masked.
MASK = re.compile(r"mask(?![^/.]*(token|emb))[^/.]*$|masked_bias$", re.I)
IN_PARAM_GROUPS = re.compile(r"(^|[/.])param_groups[/.]", re.I)
# Running extremes start at infinity, and a limit of infinity is no limit.
SETTING = re.compile(
    r"(^|[/.])(callbacks|\w*schedulers?|hyper_parameters|hparams)[/.]"
    r"|(^|[/._])(best\w*|kth_value|min_vals?|max_vals?)$",
    re.I,
)
# A state dict shows a weight among its first keys. Looking at every sibling of every scalar would
# take quadratic time.
MOST_SIBLINGS = 1000


def role_of(node: Node, array: LazyArray) -> Role:
    """Return the role of the `array` at `node`, from its path and its shape. No value is read."""
    path = node.path
    if IN_PARAM_GROUPS.search(path) and not WEIGHT.search(path) and array.ndim < 2:
        return Role.SETTING
    if SETTING.search(path) and not WEIGHT.search(path) and array.ndim < 2:
        return Role.CONSTANT
    # MATLAB has no scalars but 1 x 1 matrices.
    if node.origin.kind == ".mat" and array.size == 1:
        return Role.CONSTANT
    if STATE.search(path) and not MODEL.search(path):
        return Role.STATE
    if WEIGHT.search(path):
        return Role.WEIGHT
    if MASK.search(path):
        return Role.CONSTANT
    if array.ndim == 0 and _is_checkpoint_setting(node):
        return Role.CONSTANT
    return Role.UNKNOWN


def _is_checkpoint_setting(scalar: Node) -> bool:
    """Return whether a scalar is a checkpoint's own, and neither a loss nor a part of a model."""
    if not scalar.origin.objects or MODEL.search(scalar.path) or "loss" in scalar.key.lower():
        return False
    siblings = islice(scalar.parent, MOST_SIBLINGS)
    return not any(WEIGHT.search(sibling.key) for sibling in siblings)
