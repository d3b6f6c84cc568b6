"""kfac-pytorch: a preconditioner's state dict, with `layers/<module>/{A,G}` and `damping`."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.model.layer import Layer, Library
from kfac_cli.model.schedule import RefreshSchedule
from kfac_cli.model.tree import Node
from kfac_cli.sources.layouts.optimiser import settings
from kfac_cli.sources.layouts.reader import LayoutReader, whole_number
from kfac_cli.text import join, some

# One of these tells the layout from someone's own dict of layers. Any but `steps` may be absent,
# because the library does not save a hyperparameter that is given as a function.
SIBLINGS = "steps", "damping", "factor_decay", "factor_update_steps"


def find(tree: Node) -> Iterator[Node]:
    return (node for node in tree.holding(*SIBLINGS) if any(node["layers"].holding("A", "G")))


def read(reader: LayoutReader) -> tuple[Library, list[Layer]]:
    root, blocks, unset = reader.root, [], list[str]()
    steps, decay = whole_number(root["steps"]), root["factor_decay"].number
    schedule, rates = (
        RefreshSchedule(True, steps, decay=decay, from_identity=True),
        _rates(reader.scope),
    )
    for node in root["layers"].holding("A", "G"):
        module = root["layers"].path_to(node)
        a, g = (reader.square(node[side], name=join(module, side)) for side in "AG")
        absent = [join(module, side) for side in "AG" if node[side] and not node[side].content]
        facts = {
            "schedule": schedule,
            "settings": settings(root) | rates.get(f"{module}.weight", {}),
        }
        blocks.append(reader.layer(module, a, g, absent=tuple(map(reader.name, absent)), **facts))
        unset += absent
    damping, action = reader.root["damping"].number, "factors as stored"
    damping = damping if damping is not None and damping >= 0 else None
    if damping is not None:
        action += f"; it records damping {damping:g}"
    if unset:
        action += f"; not computed yet (None): {some(unset)}"
    return Library("kfac-pytorch", action, DampingMode.EXACT, damping), blocks


def _rates(file: Node) -> dict[str, dict[str, float]]:
    """The settings of each named parameter, in the optimiser that takes the steps."""
    groups = [group for node in file.holding("param_groups") for group in node["param_groups"]]
    return {str(name.value): settings(group) for group in groups for name in group["param_names"]}
