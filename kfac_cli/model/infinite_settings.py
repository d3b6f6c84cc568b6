"""Which of an optimiser's settings may be infinite."""

import re

# These enter the update's arithmetic, so Inf makes the step infinite, NaN or zero. Any other
# setting may be a limit, such as `max_grad_norm`, and a limit of infinity is no limit.
IN_THE_UPDATE = re.compile(
    r"(^|[/.])(lr|initial_lr|learning_rate|weight_decay|eps|epsilon|damping|factor_decay"
    r"|momentum|dampening|alpha|rho|betas|beta\d?|shampoo_beta)(/\d+)?$"
)


def may_be_infinite(path: str) -> bool:
    """Return whether Inf can be meant for the setting at `path`, such as `param_groups/0/lr`."""
    return not IN_THE_UPDATE.search(path)
