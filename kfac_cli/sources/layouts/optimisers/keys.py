"""What the keys of an optimiser's state mean, and which optimiser they show it to be.

Many optimisers share a key and differ in what they keep under it. So a key gives an array only the
role that all of them agree on. More is claimed where keys and settings identify the optimiser.
"""

import re
from collections.abc import Collection, Mapping

from kfac_cli.model.layer import Bound, Library
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import axes_of

# Where a state has several of one kind, the first that is listed counts.
FIRST = "exp_avg", "filtered_grad", "momentum_buffer", "momentum", "mu", "trace"
SECOND = "exp_avg_sq", "nu", "square_avg", "exp_avg_var", "variance", "sum", "sum_of_squares"
# Squares or magnitudes that are not simply the running mean of the gradient's square.
SQUARES = (
    "max_exp_avg_sq",
    "nu_max",
    "exp_inf",
    "acc_delta",
    "adagrad",
    "exp_avg_sq_row",
    "exp_avg_sq_col",
    "row_var",
    "col_var",
    "v_row",
    "v_col",
    "variance_neuron",
    "second_momentum_buffer",
    "moment2_buffer",
)
MASTER = "master_param", "master_weight", "master_weights", "fp32_param", "fp32_copy"
KNOWN = frozenset({*FIRST, *SECOND, *SQUARES, *MASTER})
# HeavyBall puts the name of a step of its chain before a key, and a number after it.
IN_CHAIN = re.compile(r"\w*?_(?P<key>exp_avg_sq|exp_avg|momentum)_\d+")

ADAM = "Adam"
ADAMAX = "Adamax"
MUON = "Muon"
DION = "Dion"
ADAM_KEYS = {"exp_avg", "exp_avg_sq"}
# PyTorch's own optimisers: the arrays of a state, and settings that only its group has together.
TORCH_METHODS: tuple[tuple[str, set[str], tuple[str, ...]], ...] = (
    ("SGD", {"momentum_buffer"}, ("dampening", "nesterov")),
    ("SGD", set(), ("dampening", "nesterov")),
    ("RMSprop", {"square_avg"}, ("alpha", "centered")),
    ("RMSprop", {"square_avg", "momentum_buffer"}, ("alpha", "centered")),
    ("RMSprop", {"square_avg", "grad_avg"}, ("alpha", "centered")),
    ("RMSprop", {"square_avg", "grad_avg", "momentum_buffer"}, ("alpha", "centered")),
    ("Adagrad", {"sum"}, ("lr_decay",)),
    ("Adadelta", {"square_avg", "acc_delta"}, ("rho",)),
    (ADAMAX, {"exp_avg", "exp_inf"}, ("betas",)),
    ("Adafactor", {"row_var", "col_var"}, ("beta2_decay",)),
    ("Adafactor", {"variance"}, ("beta2_decay",)),
)
# Adafactor and NorMuon average these along one axis of the weight, which keeps a length of 1.
REDUCED = "row_var", "col_var", "variance_neuron"
# Every setting that the Adams of PyTorch, Apex, DeepSpeed, Hugging Face and Megatron save. An
# optimiser with a setting of its own may differ in any way.
ADAM_SETTINGS = re.compile(
    r"params|param_names|lr|betas|eps|weight_decay|amsgrad|maximize|foreach|capturable|fused"
    r"|differentiable|decoupled_weight_decay|momentum_decay|bias_correction|correct_bias|step"
    r"|use_muon|kind|name"
    # Schedulers and trainers add these.
    r"|\w+_lr|lr_\w+|(base|max)_momentum|wd_mult|is_\w+"
)
# One of these shows that the group was made by a library whose arithmetic is Adam's own.
ADAM_MARKS = "maximize", "bias_correction", "correct_bias", "use_muon", "kind"
# KellerJordan's Muon saves no setting of its own, so only the lack of others tells it from SGD.
BARE_MUON_SETTINGS = {"params", "lr", "initial_lr", "weight_decay", "momentum"}


def plain_key(key: str) -> str:
    """Return `key` less what HeavyBall puts around it."""
    match = IN_CHAIN.fullmatch(key)
    return match["key"] if match else key


def method_of(keys: Collection[str], group: Node) -> str | None:
    """Return the optimiser with arrays under `keys` and these settings, if it is known."""
    arrays = set(keys) - {"step", *MASTER}
    settings = set(group.children)
    if _is_adam(arrays, settings):
        return ADAM
    algorithm = str(group["algorithm"].value).lower()
    if "momentum" in arrays and re.search("dion|muon", algorithm):
        return DION if "dion" in algorithm else MUON
    if "momentum_buffer" in arrays and _is_muon(arrays, settings):
        return MUON
    for name, own_arrays, own_settings in TORCH_METHODS:
        if arrays == own_arrays and settings.issuperset(own_settings):
            return name
    return None


def _is_adam(arrays: set[str], settings: set[str]) -> bool:
    return arrays - {"max_exp_avg_sq", "mu_product"} == ADAM_KEYS and has_adam_settings(settings)


def has_adam_settings(settings: Collection[str]) -> bool:
    """Return whether a group with these `settings` is from a library with Adam's own arithmetic."""
    has_no_others = all(ADAM_SETTINGS.fullmatch(setting) for setting in settings)
    return has_no_others and "betas" in settings and any(x in settings for x in ADAM_MARKS)


def _is_muon(arrays: set[str], settings: set[str]) -> bool:
    if "second_momentum_buffer" in arrays or not settings.isdisjoint({"ns_steps", "use_muon"}):
        return True
    is_bare = "momentum" in settings and settings <= BARE_MUON_SETTINGS
    return is_bare and arrays == {"momentum_buffer"}


def keys_like_weight(method: str | None, bound: Bound, state: Mapping[str, Node]) -> list[str]:
    """Return the keys of `state` whose arrays are known to have the shape of its weight."""
    if bound in (Bound.BY_ENTRY, Bound.IN_SUM):
        known = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
    elif method in (MUON, DION):
        # nanochat and its kin stack the momenta of a whole group, as [c, m, n].
        momenta = "momentum_buffer", "momentum"
        known = [key for key in momenta if key in state and axes_of(state[key]) != 3]
    elif "q_sides" in state:  # SPlus
        known = ["momentum", "ema"]
    else:
        known = sorted({key for name, own, _ in TORCH_METHODS if name == method for key in own})
    return [key for key in known if key in state and key not in REDUCED]


def library_of(method: str) -> Library:
    """Return how a report names an optimiser that has no curvature."""
    return Library(method, "its state as stored")


def bound_of(method: str | None, keys: Collection[str], has_betas: bool) -> Bound:
    """Return what holds the first moment of a state with `keys`, whose optimiser is `method`."""
    if method == ADAM:
        return Bound.BY_ENTRY
    if not has_betas:
        return Bound.UNKNOWN
    if set(keys) >= ADAM_KEYS and ("GG" in keys or "Q_L" in keys):
        return Bound.IN_SUM
    if "filtered_grad" in keys and "shampoo" in keys:
        return Bound.BY_TRACE
    return Bound.UNKNOWN
