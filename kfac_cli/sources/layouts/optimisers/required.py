"""The arrays that an optimiser always keeps for a parameter, so that one which is lost shows.

One optimiser keeps different keys for different parameters, so peers prove nothing. Each function
here follows a library's source instead. It returns the paths that a state must have, or nothing
unless the settings and the keys that are left identify that library. A state with an array that
the library does not keep is a fork's, which may need other things.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, shape_of
from kfac_cli.sources.layouts.optimisers.keys import ADAM_KEYS, MASTER, has_adam_settings
from kfac_cli.sources.layouts.reader import CORRECTED

State = Mapping[str, Node]
# Arrays that say nothing of which optimiser a state is from.
NEUTRAL = {"step", "step_dev", *MASTER}
# Joins paths of which any one will do.
OR = " or "
# The Dion library's arrays, by the group's `algorithm`.
DION_KEYS = {
    "dion": ("momentum", "Q"),
    "normuon": ("momentum", "variance_neuron"),
    "adamw": ("momentum", "variance"),
}
SHAMPOO_KEY = re.compile(r"(inv_)?(?P<factor>pre_cond_\d+)")
# Distributed Shampoo's lists, which have an item for each factor.
FACTORS = "factor_matrices"
ROOTS = "inv_factor_matrices"
BASES = "factor_matrices_eigenvectors"
EIGENVALUES = "factor_matrices_eigenvalues"


def absent_array(state: State, group: Node) -> str | None:
    """Return the path in `state` of an array that its optimiser always keeps and it lacks."""
    if not any(node.arrays for node in state.values()):
        return None
    for library in LIBRARIES:
        for needed in library(state, group):
            if not any(_at(state, path).arrays for path in needed.split(OR)):
                return needed
    return None


def _pytorch(state: State, group: Node) -> list[str]:
    """PyTorch's own optimisers make all of a parameter's arrays at once, as the settings say."""
    needed = _pytorch_keys(state, group)
    known = {key for either in needed for key in either.split(OR)}
    # Switching a setting off leaves its array behind.
    optional = {"max_exp_avg_sq", "mu_product", "momentum_buffer", "grad_avg"}
    return needed if _has_only(state, known | optional) else []


def _pytorch_keys(state: State, group: Node) -> list[str]:
    """Return the keys of the optimiser of PyTorch's that has the settings of `group`."""
    if has_adam_settings(group.children):
        # Only these settings tell them from kin that keep a single moment, such as Lion.
        if group["amsgrad"]:
            return [*sorted(ADAM_KEYS), *_if_on(group["amsgrad"], "max_exp_avg_sq")]
        if _has_all(group, "eps", "capturable", "differentiable"):  # NAdam, RAdam and Adamax
            return ["exp_avg", f"exp_avg_sq{OR}exp_inf"]
    if "exp_inf" in state and group["betas"]:  # another library's Adamax
        return ["exp_avg", "exp_inf"]
    if _has_all(group, "alpha", "centered", "momentum"):  # RMSprop
        momentum = _if_on(group["momentum"], "momentum_buffer")
        return ["square_avg", *momentum, *_if_on(group["centered"], "grad_avg")]
    if _has_all(group, "lr_decay", "initial_accumulator_value"):  # Adagrad
        return ["sum"]
    if _has_all(group, "rho", "eps", "maximize", "differentiable") and not group["betas"]:
        return ["square_avg", "acc_delta"]  # Adadelta
    if _has_all(group, "beta2_decay", "d"):  # Adafactor, which factors all but vectors
        is_factored = "row_var" in state or "col_var" in state
        return ["row_var", "col_var"] if is_factored else [f"variance{OR}row_var"]
    return []


def _soap(state: State, group: Node) -> list[str]:
    """SOAP keeps both moments, and a factor and a basis for each axis that is not too wide."""
    is_soap = bool(group["precondition_1d"]) and "shampoo_beta" in state
    scalars = "shampoo_beta", "precondition_frequency"
    if not (is_soap and _has_only(state, {*ADAM_KEYS, "GG", "Q", *scalars})):
        return []
    needed = [*sorted(ADAM_KEYS), *_in_step(state, "GG", "Q")]
    shape = shape_of(_at(state, "exp_avg")) or ()
    widest = (group["max_precond_dim"] or group["max_precondition_dim"]).number or 0
    # Merging axes never makes one that is too wide out of those that are not.
    if len(shape) > 1 and max(shape) <= widest:
        needed.append("GG")
    return needed


def _kl_soap(state: State, group: Node) -> list[str]:
    """pytorch_optimizer's KL methods record whether a parameter has factors."""
    lists = "GG", "Q", "inv_roots"
    is_kl = "preconditioned" in state and bool(group["max_preconditioner_value"])
    if not (is_kl and _has_only(state, {*ADAM_KEYS, *lists})):
        return []
    if state["preconditioned"].value:
        return ["exp_avg", "GG", *_in_step(state, *lists)]
    return sorted(ADAM_KEYS)


def _nvidia_soap(state: State, group: Node) -> list[str]:
    """Emerging-Optimizers' SOAP has two factors with bases. Its kin have two of those at most."""
    matrices = ["L", "R", "Q_L", "Q_R"]
    eigenvalues = ["eigvals_L", "eigvals_R"]
    is_soap = sum(key in state for key in matrices) > 2 and bool(group["shampoo_beta"])
    if not (is_soap and _has_only(state, {*ADAM_KEYS, *matrices, *eigenvalues})):
        return []
    # Earlier versions save no eigenvalues.
    has_eigenvalues = any(key in state for key in eigenvalues)
    return [*sorted(ADAM_KEYS), *matrices, *(eigenvalues if has_eigenvalues else [])]


def _splus(state: State, group: Node) -> list[str]:
    """SPlus keeps two averages, and for a matrix a side and a basis for each narrow axis."""
    is_splus = _has_all(group, "ema_rate", "nonstandard_constant")
    if not (is_splus and _has_only(state, {"momentum", "ema", "sides", "q_sides", "param_buffer"})):
        return []
    needed = ["momentum", *_if_on(group["ema_rate"], "ema"), *_in_step(state, "sides", "q_sides")]
    shape = shape_of(_at(state, "momentum")) or ()
    if len(shape) == 2 and min(shape) < (group["max_dim"].number or 0):
        needed.append("sides")
    return needed


def _kron(state: State, group: Node) -> list[str]:
    """Kron, in timm and pytorch_optimizer, keeps a momentum and a Q for each axis."""
    marks = {"update_counter", "expressions"}
    needed = ["momentum_buffer", "Q"]
    is_kron = bool(group["max_size_triangular"]) and not marks.isdisjoint(state)
    return needed if is_kron and _has_only(state, {*needed, *marks}) else []


def _shampoo(state: State, group: Node) -> list[str]:
    """pytorch_optimizer's Shampoo keeps a root beside each factor."""
    factors = [match["factor"] for key in state if (match := SHAMPOO_KEY.fullmatch(key))]
    if not (factors and group["matrix_eps"]):
        return []
    needed = [*factors, *(f"inv_{factor}" for factor in factors)]
    if not _has_only(state, {*needed, "momentum_buffer"}):
        return []
    return needed + _if_on(group["momentum"], "momentum_buffer")


def _distributed_shampoo(state: State, group: Node) -> list[str]:
    """A block of Distributed Shampoo's has a root or a basis for each factor, and a momentum."""
    kept = _at(state, "shampoo")
    known = {FACTORS, ROOTS, BASES, EIGENVALUES, CORRECTED, "is_factor_matrices_diagonal"}
    is_shampoo = kept.arrays and _has_all(group, "start_preconditioning_step", "grafting_config")
    if not (is_shampoo and _has_only(kept.children, known)):
        return []
    lists = [key for key in (ROOTS, BASES, EIGENVALUES) if kept[key].arrays]
    needed = _in_step(kept.children, FACTORS, *lists)
    # A block whose axes are all left out has no factor, and so needs nothing derived.
    if needed:
        needed.append(f"{ROOTS}{OR}{BASES}")
    if BASES in lists:
        needed.append(f"{EIGENVALUES}{OR}{CORRECTED}")
    paths = [OR.join(f"shampoo/{key}" for key in either.split(OR)) for either in needed]
    return paths + _if_on(group["betas/0"], "filtered_grad")


def _dion(state: State, group: Node) -> list[str]:
    """The Dion library keeps what the group's `algorithm` needs."""
    needed = DION_KEYS.get(str(group["algorithm"].value), ())
    return list(needed) if group["mu"] and _has_only(state, needed) else []


def _in_step(state: State, *lists: str) -> list[str]:
    """Return the paths that give all these `lists` an array wherever one of them has one.

    An axis with no factor has an empty item in each, which a format for arrays drops.
    """
    items = [item for name in lists for item in numbered(_at(state, name))]
    places = dict.fromkeys(item.key for item in items if item.arrays)
    return [f"{name}/{place}" for place in places for name in lists]


def _at(state: State, path: str) -> Node:
    """Return the node at `path` in `state`, or an empty one."""
    key, _, rest = path.partition("/")
    return state[key][rest] if key in state else Node()


def _has_only(state: State, keys: Collection[str]) -> bool:
    """Return whether every array of `state` lies under one of `keys`, or is NEUTRAL."""
    return all(key in keys or key in NEUTRAL for key, node in state.items() if node.arrays)


def _has_all(group: Node, *settings: str) -> bool:
    return all(setting in group.children for setting in settings)


def _if_on(setting: Node, key: str) -> list[str]:
    """Return `key` in a list if `setting` is true or is a number other than 0, and else nothing."""
    return [key] if setting.number else []


LIBRARIES: Iterable[Callable[[State, Node], list[str]]] = (
    _pytorch,
    _soap,
    _kl_soap,
    _nvidia_soap,
    _splus,
    _kron,
    _shampoo,
    _distributed_shampoo,
    _dion,
)
