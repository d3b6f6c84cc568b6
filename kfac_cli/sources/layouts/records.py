"""Gathers what a training loop recorded with a checkpoint, from its objects and its JSON files."""

from collections.abc import Iterator

from kfac_cli.model.records import Records
from kfac_cli.model.store import Store
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.nodes import whole_number

# Kept with `scale` by PyTorch's GradScaler, by Megatron's scaler and by Flax's DynamicScale.
SCALER_COUNTERS = "_growth_tracker", "growth_tracker", "fin_steps"


def records_in(store: Store) -> Records:
    """Return the records of the checkpoint that `store` holds."""
    skipped = [whole_number(node["skipped_steps"]) for node in store.tree.holding("skipped_steps")]
    return Records(
        loss_scale=next(_loss_scales(store.tree), None),
        skipped_steps=next(iter(skipped), None),
    )


def _loss_scales(tree: Node) -> Iterator[float]:
    """Yield the scale of each loss scaler. DeepSpeed calls it `cur_scale`."""
    for scaler in tree.holding("cur_scale", *SCALER_COUNTERS):
        scale = (scaler["cur_scale"] or scaler["scale"]).number
        if scale is not None:
            yield scale
