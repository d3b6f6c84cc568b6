"""Finds the step that a training loop recorded among a checkpoint's objects."""

from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import whole_number

# Where training loops keep it, the surest first.
STEP_KEYS = (
    "global_step",
    "global_steps",  # DeepSpeed
    "train_state.step",  # torchtitan
    "train_state/step",
    "step",
    "iteration",
    "common_state/iteration",  # Megatron
    "iter_num",  # nanoGPT
    "iter",
)
# accelerate's `step` in these files counts the batches of one accumulation.
NOT_THE_LOOP = "random_states"


def global_step(tree: Node) -> int | None:
    """Return the step that is saved at the top of the source, or of a file in it."""
    files = [node for node in _tops(tree) if not node.key.startswith(NOT_THE_LOOP)]
    for key in STEP_KEYS:
        for file in files:
            step = whole_number(file[key])
            if step is not None:
                return step
    return None


def _tops(node: Node) -> list[Node]:
    """Return `node`, and the nodes under it at which files start, if it is a folder."""
    tops = [node]
    if node.origin.kind == "folder":
        for child in node:
            if child.children:
                tops += [top for top in _tops(child) if top.file]
    return tops
