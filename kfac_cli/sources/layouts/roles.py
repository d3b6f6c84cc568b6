"""What an array outside the curvature is, as far as its place and its name say."""

import re

from kfac_cli.model.arrays import LazyArray
from kfac_cli.model.layer import Role
from kfac_cli.model.tree import Node

WEIGHT = re.compile(r"(^|[/._])(weight|kernel|embedding)(_\w+)?$", re.I)
STATE = re.compile(r"(^|[/.])(state|opt_state|optim\w*)[/.]", re.I)
MODEL = re.compile(r"(^|[/.])(\w*model\w*|module|params|state_dict|ema\w*|net\w*)[/.]", re.I)
MASK = re.compile(r"mask[^/.]*$|masked_bias$", re.I)
# Running extremes start at infinity, and a limit of infinity is no limit.
SETTING = re.compile(
    r"(^|[/.])(callbacks|param_groups|\w*schedulers?|hyper_parameters|hparams)[/.]"
    r"|(^|[/._])(best\w*|kth_value|min_vals?|max_vals?)$",
    re.I,
)


def role_of(node: Node, array: LazyArray) -> Role:
    path = node.path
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
    if array.ndim or not node.origin.objects or MODEL.search(path) or "loss" in node.key.lower():
        return Role.UNKNOWN
    # A checkpoint's own scalar, unless it is one of a model's parameters or buffers.
    siblings = (sibling for sibling, _ in zip(node.parent, range(1000), strict=False))
    return Role.UNKNOWN if any(WEIGHT.search(x.key) for x in siblings) else Role.CONSTANT
