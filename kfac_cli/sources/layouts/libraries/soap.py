"""SOAP, the original and pytorch_optimizer's: `state/<i>/{GG,Q}/<axis>` and `exp_avg_sq`.

pytorch_optimizer's KLSOAP and KLShampoo have those keys too, and `inv_roots` beside them.
"""

import re
from collections.abc import Iterator

from kfac_cli.model.laws import Laws
from kfac_cli.model.layer import Axis, Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import numbered, whole_number
from kfac_cli.sources.layouts.optimiser import Parameter, optimisers_with, parameters
from kfac_cli.sources.layouts.reader import LayoutReader

LIBRARY = Library("SOAP", "the GG matrices as stored; Q holds eigenvectors")
KL_LIBRARY = Library("pytorch_optimizer", "the KL methods' GG as stored; Q holds eigenvectors")
# All that the two libraries keep for a parameter. A fork with other arithmetic, such as KL-SOAP,
# has GG and Q too, and keeps more beside them.
STATE_KEYS = {"GG", "Q", "exp_avg", "exp_avg_sq", "step", "precondition_frequency", "shampoo_beta"}
# The settings of both, as either spells them, and what PyTorch and training loops add to a group.
GROUP_KEYS = re.compile(
    r"betas|shampoo_beta|eps|precondition_frequency|max_precond(ition)?_dim|merge_dims"
    r"|precondition_1d|normalize_grad(s|ient)|correct_bias"
    r"|params|param_names|name|step|weight_decay|(\w+_)?lr(_\w+)?|(base|max)_momentum"
)


def find(tree: Node) -> Iterator[Node]:
    """Yield each optimiser in which some parameter has a list `GG` of arrays."""
    return optimisers_with(tree, lambda state: any(node.content for node in numbered(state["GG"])))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    """Return the library, and a layer for each parameter."""
    every = parameters(reader, reader.root)
    layers = []
    for parameter in every:
        state = parameter.state
        axes = [
            Axis(reader.square(factor), eigenvectors=reader.square(state["Q"][factor.key]))
            for factor in numbered(state["GG"])
        ]
        # Adam's second moment is kept in the eigenbasis, so it serves as corrected eigenvalues.
        corrected = reader.take(state["exp_avg_sq"]) if state["GG"] else None
        schedule = _schedule(parameter, len(every))
        layer = parameter.layer(
            state, axes, corrected=corrected, schedule=schedule, laws=_laws(parameter)
        )
        layers.append(layer)
    is_kl = any(parameter.state["inv_roots"] for parameter in every)
    return KL_LIBRARY if is_kl else LIBRARY, layers


def _laws(parameter: Parameter) -> Laws:
    """Return SOAP's laws, or none if a key or a setting suggests a fork.

    Merging axes, or leaving one out, changes no sum of squares. What the libraries normalise is
    the update, and not the gradient.
    """
    state = parameter.state
    group = parameter.group
    beta = state["shampoo_beta"].number
    if beta is None or not group["precondition_1d"]:
        return Laws()
    if not all(node.key in STATE_KEYS for node in state):
        return Laws()
    if not all(GROUP_KEYS.fullmatch(node.key) for node in group):
        return Laws()
    return Laws(equal_traces=True, moment_sums_to_trace=beta == group["betas/1"].number)


def _schedule(parameter: Parameter, parameter_count: int) -> RefreshSchedule:
    """Return the schedule. The original keeps it in the state, pytorch_optimizer in the group."""
    state = parameter.state
    group = parameter.group
    step = whole_number(state["step"])
    if step is None and (calls := whole_number(group["step"])):
        # The first call only sets up the basis, and the original does not count it.
        step = calls - 1
    return RefreshSchedule(
        lags=True,
        step=step,
        period=whole_number(state["precondition_frequency"] or group["precondition_frequency"]),
        decay=state["shampoo_beta"].number,
        iterative=True,
        seeded=bool(state["inv_roots"]),
        shared_by=1 if state["step"] else parameter_count,
    )
